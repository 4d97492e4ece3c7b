"""With `save_on_failure`, a steady step still never makes the host wait."""

import paceline
from tests.accelerator.test_host_waits import STEADY, Case, every, waits_in_steady_steps
from tests.harness import distributed


@every
@distributed(2)
def test_a_mark_waits_for_nothing(world, strategy, tmp_path):
    case = Case(has_buffers=True)
    model, optimizer = case.start()
    engine = paceline.Engine(world, model, optimizer, strategy=strategy, clip_norm=1.0)
    steps = paceline.Steps(world, list(case.batches(2 * STEADY.stop)), batches_per_step=2)
    state = {"engine": engine, "steps": steps}
    checkpoints = paceline.Checkpoints(world, tmp_path, state, save_on_failure=True)

    def work(step):
        engine.backward(lambda batch: case.loss(model, batch), step)
        engine.step()

    assert waits_in_steady_steps(steps, work) == []
    assert checkpoints._rescuer._marks[-1].step == STEADY.stop - 2
