import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import paceline
from paceline.tracking import JSONL, Histogram, Progress, Table, Tracker
from tests.harness import distributed
from tests.reference import Tagger, seeded
from tests.tracking.test_tracker import lines


def test_rows_and_columns_give_one_table_in_strict_json(tmp_path):
    rows = [{"text": "1e3\u2028", "reward": torch.tensor(0.5)}, {"reward": np.float32("nan")}]
    columns = {"text": ("1e3\u2028", None), "reward": torch.tensor([0.5, math.nan])}
    sinks = JSONL(tmp_path / "log.jsonl"), Progress(stream=(shown := io.StringIO()))
    with Tracker(paceline.init(), *sinks) as tracker:
        values = {"rows": Table(iter(rows)), "columns": Table(columns), "none": Table([])}
        tracker.log(values | {"loss": 1, "spread": Histogram(torch.tensor([1, math.inf]))}, 0)
    (line,) = lines(tmp_path / "log.jsonl")
    table = {"columns": ["text", "reward"], "data": [["1e3\u2028", 0.5], [None, "NaN"]]}
    assert line["rows"] == line["columns"] == {"table": table}
    assert line["none"] == {"table": {"columns": [], "data": []}}
    assert line["spread"] == {"histogram": {"edges": [1, 1], "counts": [1], "not_finite": 1}}
    assert shown.getvalue() == "step 1  loss=1\n"


@given(st.lists(st.floats()), st.integers(1, 20))
def test_a_histogram_counts_every_number_once(values, bins):
    found = Histogram(torch.tensor(values, dtype=torch.float64), bins)
    finite = list(filter(math.isfinite, values))
    assert (sum(found.counts), found.not_finite) == (len(finite), len(values) - len(finite))
    assert found.edges == sorted(found.edges) and len(found.edges) == len(found.counts) + 1
    assert (found.edges[0], found.edges[-1]) == (min(finite, default=0), max(finite, default=0))


@distributed(2)
def test_a_histogram_of_a_sharded_weight_is_of_all_of_it(world):
    model, plain = seeded(Tagger), seeded(Tagger)
    paceline.Engine(world, model, strategy=paceline.FSDP())
    assert vars(Histogram(model.embed.weight)) == vars(Histogram(plain.embed.weight))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Table({"a": [1], "b": []}), ValueError, "lengths {'a': 1, 'b': 0}"),
        (lambda: Table({"a": "text"}), TypeError, r"for one row, Table\(\[row\]\)"),
        (lambda: Table([["a"]]), TypeError, "A row is a list"),
        (lambda: Table({1: [1]}), TypeError, "1 cannot name a column"),
        (lambda: Table([{"a": torch.ones(2)}]), TypeError, "'a' holds a Tensor"),
        (lambda: Histogram(["1"]), TypeError, "real numbers alone"),
        (lambda: Histogram(torch.ones(1) * 1j), TypeError, "real numbers alone"),
        (lambda: Histogram([1], bins=0), ValueError, "bins=0"),
    ],
)
def test_bad_input(make, error, words):
    with pytest.raises(error, match=words):
        make()
