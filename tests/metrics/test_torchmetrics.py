import functools
import warnings

import pytest
import torch

import paceline
from paceline import metrics
from paceline.group.group import comm_of
from tests.checkpoint.states import load, save
from tests.harness import distributed, run


def build():
    """One metric for each way in which torchmetrics keeps state."""
    import torchmetrics as tm

    class InOrder(tm.Metric):
        """Keeps an item for each sample, as mean average precision does."""

        def __init__(self):
            super().__init__()
            self.add_state("seen", [], dist_reduce_fx=None)

        def update(self, scores, labels):
            self.seen += [score.expand(1 + int(label)) for score, label in zip(scores, labels)]  # noqa: B905

        def compute(self):
            return torch.cat(self.seen)

    class Pearson(tm.PearsonCorrCoef):
        def update(self, scores, labels):
            super().update(scores, labels.to(scores))

    binary = {"task": "binary"}
    return {
        "summed": tm.Accuracy(**binary),
        "auroc": tm.AUROC(**binary),
        "binned": tm.AUROC(**binary, thresholds=5),
        "curve": tm.ROC(**binary),
        "stacked": Pearson(),
        "ordered": InOrder(),
        "collection": tm.MetricCollection([tm.Precision(**binary), tm.Recall(**binary)]),
        "composed": tm.Precision(**binary) + tm.AveragePrecision(**binary),
        "wrapped": tm.wrappers.MinMaxMetric(tm.F1Score(**binary)),
    }


def batches(count):
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(4 * count - 1, generator=generator)
    labels = (scores + torch.randn(len(scores), generator=generator) / 3 > 0.5).long()
    return list(zip(scores.split(4), labels.split(4), strict=True))


def feed(built, some):
    for batch in some:
        for metric in built.values():
            metric.update(*batch)
    return built


@functools.cache
def reference(count):
    return {name: metric.compute() for name, metric in feed(build(), batches(count)).items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same(found[name], value)
        elif isinstance(value, tuple) or value.ndim:
            torch.testing.assert_close(found[name], value)
        else:
            assert type(found[name]) is float
            assert found[name] == pytest.approx(value.item(), abs=1e-6), name


@pytest.mark.parametrize("count", [2, 7])  # With two batches, the third process sees nothing.
def test_values_are_those_of_one_process(count):
    def measure(world):
        warnings.simplefilter("error")
        built = feed(build(), world.split(batches(count)))
        comm = comm_of(world)
        before = comm.recorder.counts.get(comm.name, 0)
        first = metrics.compute(world, built)
        exchanges = comm.recorder.counts[comm.name] - before
        second = metrics.compute(world, built)
        warnings.resetwarnings()
        return exchanges, first, second

    for exchanges, *results in run(3, measure):
        assert exchanges == 1
        for found in results:
            assert_same(found, reference(count))


def test_computing_leaves_the_metrics_as_they_were():
    def measure(world):
        built = build()
        del built["wrapped"]  # It remembers each value that it has computed.
        metrics.compute(world, feed(built, world.split(batches(7)[:3])))
        own = metrics.compute(world.alone, {"ordered": built["ordered"]})["ordered"]
        assert own[0] == batches(7)[world.rank][0][0] and len(own.unique()) == 4
        return metrics.compute(world, feed(built, world.split(batches(7)[3:])))

    expected = {name: value for name, value in reference(7).items() if name != "wrapped"}
    for found in run(3, measure):
        assert_same(found, expected)


@distributed(3)
def test_a_process_that_saw_nothing_learns_what_updates_would_have_taught_it(world):
    from torchmetrics.image.fid import FrechetInceptionDistance

    class Features(torch.nn.Identity):
        num_features = 2

    samples = torch.randn(2, 2, 5, 2, generator=torch.Generator().manual_seed(0))
    ours, whole = (FrechetInceptionDistance(Features(), sync_on_compute=False) for _ in range(2))
    for metric, some in (ours, world.split(samples)), (whole, samples):
        for real, fake in some:
            metric.update(real, real=True)
            metric.update(fake, real=False)
    assert metrics.compute(world, {"fid": ours})["fid"] == pytest.approx(whole.compute().item())


def test_metrics_resume_on_other_process_counts(tmp_path):
    def stage(world, number, some):
        built, mean, least = build(), metrics.Mean(), metrics.Min()
        del built["ordered"]
        state = built | {"auroc": metrics.Resumable(built["auroc"])}
        state["binned"] = torch.nn.ModuleDict({"inner": torch.nn.ModuleList([built["binned"]])})
        checkpoints = paceline.Checkpoints(world, tmp_path, state | {"mean": mean, "least": least})
        checkpoints.load()
        for scores, _ in world.split(some):
            mean.update(scores)
            least.update(scores)
        feed(built, world.split(some))
        checkpoints.save(number)
        checkpoints.wait()
        del built["curve"]  # Tested above.
        found = metrics.compute(world, built | {"mean": mean, "least": least})
        built["stacked"].reset()
        return found, metrics.compute(world, feed({"stacked": built["stacked"]}, batches(7)[5:6]))

    data = batches(7)
    run(3, stage, 0, data[:3])
    run(2, stage, 1, data[3:4])
    stage(paceline.init(), 2, data[4:5])
    scores = torch.cat([scores for scores, _ in data])
    expected = reference(7) | {"mean": scores.mean(), "least": scores.min()}
    del expected["ordered"], expected["curve"]
    once = feed({"stacked": build()["stacked"]}, data[5:6])["stacked"].compute()
    for found, after_reset in run(3, stage, 3, data[5:]):
        assert_same(found, expected)
        assert_same(after_reset, {"stacked": once})


def test_states_of_another_metric_are_refused():
    built = feed(build(), batches(2))
    with pytest.raises(ValueError, match="BinaryAUROC was given the states of another kind"):
        metrics.Resumable(built["auroc"]).load_state_dict(
            metrics.Resumable(built["summed"]).state_dict()
        )
    assert built["auroc"].compute() == reference(2)["auroc"]
    with pytest.raises(TypeError, match="as they are"):
        metrics.Resumable(metrics.Mean())


def test_a_checkpoint_of_other_metrics_is_refused_before_any_change(tmp_path):
    import torchmetrics as tm

    def matrix(classes):
        return tm.ConfusionMatrix("multiclass", num_classes=classes)

    world, first = paceline.init(), metrics.Sum()
    saved = {"first": first, "least": metrics.Min(), "matrix": matrix(3)}
    saved["matrix"].update(torch.tensor([1]), torch.tensor([2]))
    save(world, tmp_path, **saved)
    first.update(5)
    for name, other, words in [
        ("least", metrics.Max(), "kind 'max', but was given 'min'"),
        ("least", matrix(3), "not saved from a torchmetrics metric"),
        ("matrix", metrics.Mean(), "kind 'sum', but was given 'torchmetrics'"),
        ("matrix", matrix(4), r"shape \(3, 3\), and this \(4, 4\)"),
    ]:
        with pytest.raises(ValueError, match=f"does not fit.*{words}"):
            load(world, tmp_path, first=first, **{name: other})
    assert metrics.compute(world, {"first": first}) == {"first": 5}


@distributed(3)  # The third process sees nothing.
def test_sliding_window_rmse_combines_and_resumes(world, tmp_path):
    from torchmetrics.image import RootMeanSquaredErrorUsingSlidingWindow as Sliding

    images = torch.rand(3, 2, 2, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    whole, old, new = (Sliding(sync_on_compute=False) for _ in range(3))
    feed({"whole": whole}, images[:2])
    save(world, tmp_path, **feed({"it": old}, world.split(images[:2])))
    assert metrics.compute(world, {"it": old})["it"] == pytest.approx(whole.compute().item())
    load(world, tmp_path, it=new)
    feed({"whole": whole}, images[2:])
    found = metrics.compute(world, feed({"it": new}, world.split(images[2:])))
    assert found["it"] == pytest.approx(whole.compute().item())


def test_a_metric_that_sizes_itself_by_the_data_resumes():
    from torchmetrics.segmentation import MeanIoU

    first, second = torch.randint(2, (2, 2, 4, 3, 5, 5), generator=torch.Generator().manual_seed(0))
    whole, resumed = MeanIoU(), MeanIoU()
    whole.update(*first)
    metrics.Resumable(resumed).load_state_dict(metrics.Resumable(whole).state_dict())
    for _ in range(2):
        for metric in whole, resumed:
            metric.update(*second)
        assert resumed.compute() == whole.compute()
        whole.reset(), resumed.reset()


def test_a_runner_saves_its_torchmetrics_attributes(tmp_path):
    from tests.test_runner import Regression, settings

    def runner():
        made = Regression(settings(tmp_path))
        made.scores = build()["collection"]
        made.by_split = torch.nn.ModuleDict({"test": build()["auroc"]})
        return made

    first, second = runner(), runner()
    feed({"collection": first.scores, "auroc": first.by_split.test}, batches(2))
    first.fit(), second.fit()
    found = metrics.compute(
        second.world, {"collection": second.scores, "auroc": second.by_split.test}
    )
    assert_same(found, {name: reference(2)[name] for name in ("collection", "auroc")})
