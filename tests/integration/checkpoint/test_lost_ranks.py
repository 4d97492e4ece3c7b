"""A rank is killed at each point of a step. The resumed run has the unbroken run's bits."""

import signal

import pytest
import torch

from tests.checkpoint.losing import LOST_IN, STEPS, Script, assert_resumes, dying, lose
from tests.group.jobs import job
from tests.harness import run
from tests.test_runner import Regression, fitted, log, saved, settings

BEFORE = LOST_IN - 1
SAVED = {
    "in a forward pass": (Script(), "loss 0", BEFORE),
    "between backward and step": (Script(), "backward 0", BEFORE),
    "after the update": (Script(), "step 0", LOST_IN),
    "before a poll for a stop": (Script(stops=-1), "step 0", LOST_IN),
    "in the first of two engines": (Script(engines=2), "loss 0", BEFORE),
    "with a gradient of the step before": (Script(accumulates=2), "loss 0", BEFORE),
    "in an evaluation before the update": (Script(evaluates="first"), "predict", BEFORE),
    "in an evaluation after a mark": (Script(evaluates="marked"), "predict", LOST_IN),
    "as a save begins": (Script(saves=(2, LOST_IN)), "save", LOST_IN),
    "as a save is written": (Script(saves=(LOST_IN,)), "write", LOST_IN),
    "with a metric": (Script(has_metric=True), "loss 0", BEFORE),
    "with shards of the data": (Script(has_shards=True), "loss 0", BEFORE),
}
REFUSED = {
    "between two updates": (
        Script(engines=2),
        "loss 1",
        "engine 0['model']['0.weight'] has changed",
    ),
    "in an evaluation after the update": (
        Script(evaluates="last"),
        "predict",
        "checkpoints.mark()",
    ),
    "before its metric has the step": (Script(has_metric=True), "step 0", "its seen['share']"),
    "as another asks to stop": (Script(stops=2), "step 0", "had asked to stop"),
    "with a count that differs": (Script(counts_on_main=True), "loss 0", "differ in the values of"),
    "after a write through .data": (Script(perturbs=True), "loss 0", "['0.weight'] has changed"),
    "with a part of the optimizer": (
        Script("DDP(shard_optimizer=True)"),
        "loss 0",
        "only a part of state/engine 0/optimizers",
    ),
    "with a part of the model": (Script("FSDP()"), "loss 0", "only a part of state/engine 0/model"),
}


@pytest.mark.parametrize("case", SAVED)
def test_the_survivors_save_a_whole_step(tmp_path, case):
    script, point, step = SAVED[case]
    output = lose(tmp_path, script, point)
    assert f"saved step {step} to" in output or (point == "write" and "already" in output), output
    assert_resumes(tmp_path, script, step)


@pytest.mark.parametrize("case", REFUSED)
def test_where_no_step_is_whole_the_last_checkpoint_stays_the_last(tmp_path, case):
    script, point, reason = REFUSED[case]
    script = Script(**vars(script) | {"saves": (1,)})
    output = lose(tmp_path, script, point)
    assert "nothing was saved" in output, output
    assert reason in output, output
    assert ("is on one process alone" in output) == reason.startswith("only a part")
    assert ("the survivors will not save" in output) == script.counts_on_main
    assert_resumes(tmp_path, script, 1)


def test_a_loss_after_the_loop_costs_no_step(tmp_path):
    assert f"saved step {STEPS - 1} to" in lose(tmp_path, Script(), "end", index=STEPS)
    assert_resumes(tmp_path, Script(), STEPS - 1)


@pytest.mark.parametrize(("victims", "step"), [((1,), BEFORE), ((1, 2), BEFORE), ((1, 3), None)])
def test_hybrid_sharding_needs_each_shard_once(tmp_path, victims, step):
    script = Script("FSDP(shard_over=2)")
    output = lose(tmp_path, script, "loss 0", victims, size=4)
    assert ("only a part of" if step is None else f"saved step {step} to") in output, output
    assert "is on one process alone" not in output
    assert_resumes(tmp_path, script, step)


def test_a_loop_that_fetches_ahead_is_not_saved(tmp_path):
    output = lose(tmp_path, Script(prefetches=True), "loss 0")
    assert "nothing was saved" in output, output
    assert "fetches steps ahead" in output
    assert not list((tmp_path / "run").glob("step-*"))


# Rank 2 gets the failure between the step's last collective and its update. Rank 0 finishes it.
HELD_BACK = f"""
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from tests.launching.commands import wait_until
    recorder, updates = paceline.group.comm_of(world).recorder, iter(range({STEPS}))
    def hold_back(*_):
        if (world.rank, next(updates)) == (2, {LOST_IN}):
            (folder / "2.came").touch()
            wait_until(lambda: recorder.failure, 60)
            recorder.check()
    register_optimizer_step_pre_hook(hold_back)
"""


@pytest.mark.parametrize(
    ("has_metric", "news", "step"),
    [(False, "Process 0 saved", LOST_IN), (True, "Process 2 saved", BEFORE)],
)
def test_survivors_at_different_steps_save_the_newest_that_is_known(
    tmp_path, has_metric, news, step
):
    script = Script(has_metric=has_metric, bitwise=False)
    assert f"{news} step {step} to" in lose(tmp_path, script, "step 0", more=HELD_BACK)
    assert_resumes(tmp_path, script, step, processes=3)


def test_a_step_whose_failure_the_script_caught_is_not_saved(tmp_path):
    catching = """
        import contextlib
        backward, step = paceline.Engine.backward, paceline.Engine.step
        class Stale:
            loss = torch.zeros(())
        def forgiving(call):
            def forgiven(*arguments):
                with contextlib.suppress(RuntimeError):
                    return call(*arguments)
                return Stale
            return forgiven
        paceline.Engine.backward, paceline.Engine.step = forgiving(backward), forgiving(step)
    """
    script = Script(evaluates="first", saves=(1,))
    output = lose(tmp_path, script, "loss 0", more=catching)
    assert "notes['average'] has changed" in output, output
    assert_resumes(tmp_path, script, 1)


class Losing(Regression):
    """Rank 1 dies at that point of that step."""

    def __init__(self, settings, point=None, index=None):
        super().__init__(settings, noisy=True)
        self._at = dying(self.world, settings.folder.parent, (1,), point, index)

    def train_step(self, step):
        self._at("training", step.index, self._checkpoints)
        return super().train_step(step)

    def evaluate(self):
        self._at("evaluating", self._steps.state_dict()["index"] - 1, self._checkpoints)
        return super().evaluate()


@pytest.mark.parametrize(
    ("point", "index", "step"), [("training", 4, 3), ("evaluating", 2, 2), ("evaluating", 5, 5)]
)
def test_a_runner_loses_neither_a_step_nor_an_evaluation(tmp_path, point, index, step):
    options = {"epochs": 2, "save_every": 9, "log_every": 9, "best": "loss", "bitwise": True}
    chosen = settings(tmp_path / "run", **options, save_on_failure=True)
    source = f"""
        from {__name__} import Losing, settings
        chosen = settings({str(chosen.folder)!r}, **{options}, save_on_failure=True)
        Losing(chosen, {point!r}, {index}).fit()
    """
    with job(2, tmp_path, source) as (survivor, victim):
        victim.finish(-signal.SIGKILL)
        assert f"saved step {step} to" in survivor.finish(1)
    unbroken = settings(tmp_path / "unbroken", **options)
    expected, found = (run(1, fitted, Losing, one)[0] for one in (unbroken, chosen))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    scores = [[line["eval/loss"] for line in log(one.folder)] for one in (unbroken, chosen)]
    assert scores[0] == scores[1]
    assert saved(chosen.folder / "best") == saved(unbroken.folder / "best")
