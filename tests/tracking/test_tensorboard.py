import html
import io
import re

import numpy as np
import PIL.Image
import torch

import paceline
from paceline.tracking import Histogram, Image, Table, TensorBoard, Tracker


def read(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def test_every_kind_of_value_reads_back(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    text = "# <b>a</b> *b*\n```\n![c](c.png) &amp;"
    with Tracker(paceline.init(), TensorBoard(tmp_path)) as tracker:
        tracker.log_hyperparameters({"optim": {"lr": 0.5}})
        tracker.log_hyperparameters({"name": "a", "keep": None})
        tracker.log({"loss": torch.tensor(0.25), "text": text, "x": Image(torch.ones(2, 3))}, 7)

    events = read(tmp_path)
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [(7, 0.25)]
    picture = PIL.Image.open(io.BytesIO(events.Images("x")[0].encoded_image_string))
    assert np.array_equal(picture, np.full((2, 3), 255))
    page = markdown_to_safe_html(events.Tensors("text/text_summary")[0].tensor_proto.string_val[0])
    assert html.unescape(re.fullmatch("<pre><code>(.*)\n</code></pre>", page, re.S)[1]) == text
    (content,) = events.PluginTagToContent("hparams").values()
    found = parse_session_start_info_plugin_data(content).hparams
    assert found["optim.lr"].number_value == 0.5
    assert (found["name"].string_value, found["keep"].string_value) == ("a", "None")


def test_tables_and_histograms_read_back(tmp_path):
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    table = Table({"answer": ["a | *b*\n<i>é</i>", None], "reward": torch.tensor([1, 2])})
    with Tracker(paceline.init(), TensorBoard(tmp_path)) as tracker:
        tracker.log({"rollouts": table, "spread": Histogram([0, 1, 1, 4], bins=2)}, 3)
    events = read(tmp_path)
    page = text_array_to_html(make_ndarray(events.Tensors("rollouts")[0].tensor_proto), True)
    cells = map(html.unescape, re.findall("<code>(.*?)\n?</code>", page, re.S))
    assert list(cells) == ["answer", "reward", "a | *b*\n<i>é</i>", "1", "", "2"]
    spread = events.Histograms("spread")[0].histogram_value
    assert (spread.min, spread.bucket_limit, spread.bucket) == (0, [2, 4], [3, 1])


def test_a_resumed_run_has_each_step_once(tmp_path):
    for value, steps in enumerate([range(5), range(3, 7)]):
        with Tracker(paceline.init(), TensorBoard(tmp_path)) as tracker:
            for step in steps:
                tracker.log({"loss": value}, step)
    found = [(each.step, each.value) for each in read(tmp_path).Scalars("loss")]
    assert found == [(step, step >= 3) for step in range(7)]
