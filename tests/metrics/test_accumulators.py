import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import paceline
from paceline.metrics import Max, Mean, Min, Sum, compute
from paceline.metrics.exact import TensorSum
from tests.harness import attempt, distributed

KINDS = {"mean": Mean, "sum": Sum, "min": Min, "max": Max}


def fed(updates):
    metrics = {name: kind() for name, kind in KINDS.items()}
    for update in updates:
        for metric in metrics.values():
            metric.update(*update)
    return metrics


def alone(*updates):
    return compute(paceline.init().alone, fed(updates))


@given(
    st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(0, 5)), min_size=1).map(
        lambda pairs: [*pairs, (0.5, 1)]
    )
)
def test_numbers_tensors_and_arrays_agree_with_numpy(pairs):
    values, weights = np.array(pairs).T
    counted = values[weights > 0]
    expected = {
        "mean": np.average(values, weights=weights),
        "sum": values @ weights,
        "min": counted.min(),
        "max": counted.max(),
    }
    tensors = torch.tensor(values), torch.tensor(weights)
    for updates in pairs, [(values, weights)], [tensors], zip(*tensors, strict=True):
        assert alone(*updates) == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.randoms())
def test_sums_are_rounded_once_whatever_the_order_and_the_grouping(values, random):
    total = sum(map(Fraction, values))
    too_large = abs(total) >= 2**1024 - 2**970
    want = (math.inf if total > 0 else -math.inf) if too_large else float(total)
    random.shuffle(values)
    cut, tensor = random.randrange(len(values)), torch.tensor(values, dtype=torch.float64)
    for updates in zip(values), [(tensor,)], [(tensor[cut:],), *zip(values[:cut])]:
        found = alone(*updates)
        assert (found["sum"], found["mean"]) == (want, float(total / len(values)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_sum_of_many_tensors_is_exact(dtype):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(300_000, generator=generator) ** 7 * 1e9).to(dtype)
    total = TensorSum()
    for part in (*values[:900].split(3), values[900:]):
        total.add(part)
    assert total.read() == sum(map(Fraction, values.tolist()))


def test_infinities():
    up, down = torch.tensor([math.inf, 1]), torch.tensor([-math.inf, 1])
    assert alone((up,), (1e308,), (1e308,))["mean"] == math.inf
    assert math.isnan(alone((up,), (down,))["sum"])


@distributed(2, 3)
def test_the_same_bits_on_any_number_of_processes_and_across_a_restart(world, tmp_path):
    values = torch.randn(40, 5, generator=torch.Generator().manual_seed(0)).double() ** 9
    updates = [(row.to(world.device), 0.1 * number) for number, row in enumerate(values)]
    checkpoints = paceline.Checkpoints(world, tmp_path, fed(world.split(updates[:25])))
    checkpoints.save(0)
    checkpoints.wait()
    resumed = fed([])
    paceline.Checkpoints(world.alone, tmp_path, resumed).load()
    for metric, update in itertools.product(resumed.values(), updates[25:]):
        metric.update(*update)
    want = compute(world.alone, fed(updates))
    assert compute(world, fed(world.split(updates))) == want == compute(world.alone, resumed)


def test_a_weight_counts_for_each_element():
    assert alone((torch.tensor([[1, 2]]), 0.5), (6,)) == {
        "mean": 3.75,
        "sum": 7.5,
        "min": 1,
        "max": 6,
    }


@pytest.mark.parametrize("nan", [math.nan, torch.tensor([math.nan])])
def test_a_nan_shows_unless_its_weight_is_zero(nan):
    assert set(alone((nan, 0), (2,)).values()) == {2}
    assert all(map(math.isnan, alone((1,), (nan,), (2,)).values()))


def test_no_values():
    for found in alone(), alone((torch.empty(0),)):
        assert found.pop("sum") == 0
        assert all(map(math.isnan, found.values()))


def test_totals_are_wider_than_the_values():
    assert alone((torch.ones(1001, dtype=torch.bfloat16),))["sum"] == 1001
    assert repr(alone((torch.tensor([2**60]),), (torch.tensor([True]),))["sum"]) == str(2**60 + 1)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (("1",), TypeError, "value is a str"),
        ((1, None), TypeError, "weight is a NoneType"),
        ((1, -1), ValueError, "weight=-1"),
        ((1, math.nan), ValueError, "weight=nan"),
        ((torch.ones(2), torch.ones(2, 1)), ValueError, r"weight has shape \(2, 1\)"),
    ],
)
def test_bad_updates(update, error, message):
    with pytest.raises(error, match=message):
        Mean().update(*update)


def test_bad_arguments_to_compute():
    with pytest.raises(TypeError, match="expected a dict of metrics"):
        compute(paceline.init(), Mean())
    with pytest.raises(TypeError, match=r"metrics\['a'\] is a float"):
        compute(paceline.init(), {"a": 1.0})


@distributed(2, 3)
def test_uneven_shares_repeats_and_reset(world):
    updates = [(torch.tensor([1.0, 2.0], device=world.device), 3), (-4, 2)]
    metrics = fed(world.split(updates))
    for _ in range(2):
        assert compute(world, metrics) == {"mean": 1 / 8, "sum": 1, "min": -4, "max": 2}
    for metric in metrics.values():
        metric.reset()
        metric.update(7)
    assert compute(world, metrics) == {"mean": 7, "sum": 7 * world.size, "min": 7, "max": 7}


@distributed(4, machines=2)
def test_the_three_levels(world):
    metrics = fed([(10**world.rank,)])
    assert compute(world.alone, metrics)["sum"] == 10**world.rank
    assert compute(world.node, metrics)["sum"] == [11, 1100][world.rank // 2]
    assert compute(world, metrics)["sum"] == 1111


def test_different_metrics_raise_on_every_process():
    def differ(world):
        with pytest.raises(ValueError, match=r"Process 0 computes \{'a': 'Mean'\}, but process 1"):
            compute(world, {"a": Sum() if world.rank else Mean()})
        return "raised"

    assert attempt(2, differ) == ["raised"] * 2
