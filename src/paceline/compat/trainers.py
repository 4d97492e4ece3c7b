"""transformers' Trainer, which reads a whole step's batches ahead and weighs their losses itself.

The trainer has to be told where a rank gets a dummy batch, or the same batch as others. The methods
are wrapped on the one trainer that built the `Accelerator`, so that its subclasses' are covered.
"""

import contextlib
import copy
import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from paceline.compat.backends.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.compat.data import loops
from paceline.compat.exact.steps import ExactSteps
from paceline.compat.shim.finder import is_exact
from paceline.compat.shim.unsupported import refusal
from paceline.compat.state import AcceleratorState, rank_without_context
from paceline.compat.utils import operations
from paceline.compat.utils.sharded import model_has_dtensor

# TRL's trainers whose loss gathers only to pool figures. Alone, each would pool one batch.
_POOLING = ("SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer")
_TOKENS = "_total_train_tokens"


def building_trainer(frame: FrameType | None) -> Any:
    """The Trainer whose method has called Paceline to get to this frame, if there is one."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    while frame is not None and frame.f_globals.get("__name__", "").startswith("paceline."):
        frame = frame.f_back
    found = frame.f_locals.get("self") if frame and kind else None
    return found if isinstance(found, kind) else None


def save_all_shards(trainer: Any, state: AcceleratorState) -> None:
    """On a tensor axis. Unless it sees FSDP, a trainer saves the main process's part alone."""
    config = state.parallelism_config
    is_ours = config is not None and config.tp_enabled and not config.dp_shard_enabled
    if is_ours and not model_has_dtensor(trainer.model) and state.fsdp_plugin is None:
        # It shards over a context axis at most.
        state.fsdp_plugin = FullyShardedDataParallelPlugin(2, state_dict_type="FULL_STATE_DICT")


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(around, original)))


class WholeBatches:
    """A trainer expects each rank of a context axis to have a part of the batch and of the loss.

    Here each has all of both, as on a tensor axis, so the trainer is told that instead.

    Attributes:
        config: what its `Accelerator` is to show, which has no `cp_size` or `sp_size`.
    """

    def __init__(self, trainer: Any, state: AcceleratorState) -> None:
        self._trainer, width = trainer, state.num_processes // state.data_size
        # Without `exact`, a tensor axis keeps the trainer's own counts.
        self._repeats = width if is_exact() else state.context_size
        self.config = None
        if state.context_size > 1:
            self.config = config = copy.copy(state.parallelism_config)
            vars(config).update(cp_size=1, sp_size=1, device_mesh=state.device_mesh)
        if self._repeats == 1 or "get_tp_size" in vars(trainer):  # It may build several.
            return
        if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
            raise refusal(
                "train_sampling_strategy='batch_rebalance' with tp_size, cp_size or sp_size",
                "It gives each process other batches. Use 'group_by_length'.",
            )
        _wrap(trainer, "get_tp_size", lambda _: width)
        _wrap(trainer, "_get_num_items_in_batch", self._get_num_items_in_batch)
        _wrap(trainer, "floating_point_ops", self._floating_point_ops)
        _wrap(trainer, "_track_num_input_tokens", self._track_num_input_tokens)
        _wrap(trainer, "_get_dataloader", self._get_dataloader)

    def _get_num_items_in_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer divides by the ranks that share a batch even if it has not summed theirs."""
        count = original(*args, **kwargs)
        if count is None or self._trainer.args.average_tokens_across_devices:
            return count
        return count * self._repeats

    def _floating_point_ops(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) / self._repeats

    def _track_num_input_tokens(self, original: Any, *args: Any, **kwargs: Any) -> None:
        state = self._trainer.state
        earlier = state.num_input_tokens_seen
        original(*args, **kwargs)
        added = state.num_input_tokens_seen - earlier
        state.num_input_tokens_seen = earlier + added // self._repeats

    def _get_dataloader(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Its workers are seeded by rank, and a collator may draw."""
        loader = original(*args, **kwargs)
        if "rank" in (seeding := getattr(loader.worker_init_fn, "keywords", {})):
            seeding["rank"] = rank_without_context()
        return loader


class TrainerSteps:
    """Without `exact`, it only keeps the dummy batches of `even_batches=False` out."""

    def __init__(self, trainer: Any, exact: ExactSteps | None) -> None:
        self._trainer = trainer
        self._exact = exact
        self._coming: deque[tuple[loops.Loop, loops.Turn]] = deque()
        self._divisor: float = 1
        self._loss: Any = 0
        _wrap(trainer, "get_batch_samples", self._get_batch_samples)
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer, "floating_point_ops", self._floating_point_ops)
        if exact is None:
            return
        exact.is_driven = True
        _wrap(trainer, "evaluation_loop", self._evaluation_loop)
        _wrap(trainer, "_get_train_sampler", self._get_train_sampler)
        kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
        if any(kind.__name__ in _POOLING for kind in kinds):
            _wrap(trainer, "compute_loss", self._compute_loss)
        if hasattr(trainer.args, "num_generations") and loops.world().is_main:
            warnings.warn(
                f"exact=True: {type(trainer).__name__} generates for a whole step at once on each "
                "process, so what it samples depends on their number. For a loop that does not, "
                "see Paceline's examples/grpo.py.",
                stacklevel=1,
            )

    def _get_batch_samples(
        self, original: Any, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._coming.clear()
        dummies: dict[int, Any] = {}

        def batches() -> Iterator[Any]:
            """A dummy has no labels while the step's tokens are counted."""
            for index, batch in enumerate(epoch_iterator):
                if (loop := loops.current_loop()) is None:
                    yield batch
                    continue
                self._coming.append((loop, loop.turn))
                if loop.is_on_dummy:
                    dummies[index], batch = batch, loops.without_labels(batch)
                loop.use(loops.Turn(loops.BatchLayout(), loop.is_last))
                yield batch

        with self._counting_tokens(across_devices=True), loops.reading_ahead():
            samples, *rest = original(batches(), *args, **kwargs)
        self._divisor = max(1, len(samples) - len(dummies))
        if self._exact is not None and self._coming:
            count = loops.world().size // self._coming[0][0].width
            real = sum(count - len(turn.layout.repeats) for _, turn in self._coming)
            self._divisor = real / count if real % count else real // count
        return [dummies.get(index, batch) for index, batch in enumerate(samples)], *rest

    def _training_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._coming:  # The script calls it by itself.
            return original(*args, **kwargs)
        loop, turn = self._coming.popleft()
        loop.use(turn)
        loop.note_run(is_backward=False)
        self._trainer.current_gradient_accumulation_steps = self._divisor
        with self._counting_tokens(across_devices=True):
            loss: Tensor = original(*args, **kwargs)
        loss = torch.zeros_like(loss) if loop.is_on_dummy else loss
        if self._exact is None:
            return loss
        # The whole step's at its end, so that every process adds up the same.
        self._loss = self._loss + loss
        if self._coming:
            return torch.zeros_like(loss)
        total, self._loss = self._loss, 0
        return loops.world().reduce(total) / loops.world().size

    def _floating_point_ops(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loop = loops.current_loop()
        return 0 if loop is not None and loop.is_on_dummy else original(*args, **kwargs)

    def _evaluation_loop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._counting_tokens(across_devices=False):
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def _counting_tokens(self, across_devices: bool) -> Iterator[None]:
        """One process divides by the tokens of its whole step, or of one evaluated batch."""
        args = self._trainer.args
        earlier = args.average_tokens_across_devices
        args.average_tokens_across_devices = earlier if self._exact is None else across_devices
        try:
            yield
        finally:
            args.average_tokens_across_devices = earlier

    def _get_train_sampler(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        sampler = original(*args, **kwargs)
        if type(sampler).__name__ == "LengthGroupedSampler":  # It groups by one process's step.
            sampler.batch_size *= self._trainer.accelerator.state.data_size
        return sampler

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Each process computes its own batch's figures, and then all note them in order."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        noted, tokens = trainer._metrics, getattr(trainer, _TOKENS, 0)
        trainer._tp_size = 1  # By which it would divide its own batch's tokens, and round.
        trainer._metrics = {mode: type(figures)(list) for mode, figures in noted.items()}
        for name in ("gather", "gather_for_metrics"):
            _wrap(accelerator, name, _own_for_trl)
        try:
            returned = original(*args, **kwargs)
        finally:
            del accelerator.gather, accelerator.gather_for_metrics
            own, trainer._metrics = trainer._metrics, noted
        added = getattr(trainer, _TOKENS, 0) - tokens
        shares = operations.collect("the trainer's figures", (own, added))
        shares = shares[:: loops.world().size // accelerator.state.data_size]
        setattr(trainer, _TOKENS, tokens := tokens + sum(added for _, added in shares))
        for found, _ in shares:
            for mode, figures in found.items():
                for name, values in figures.items():
                    noted[mode][name] += values
                if "num_tokens" in figures:
                    noted[mode]["num_tokens"] = [tokens]
        return returned


def _own_for_trl(gather: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """A subclass's own gathers stay real."""
    is_trls = sys._getframe(1).f_globals.get("__name__", "").startswith("trl.")
    return value if is_trls else gather(value, *args, **kwargs)
