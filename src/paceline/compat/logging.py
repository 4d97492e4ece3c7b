"""A logger that speaks on the main process only, unless told otherwise."""

import logging
from typing import Any

from paceline.compat.data import loops
from paceline.compat.utils import environment
from paceline.group.bootstrap.startup import started_world


class MultiProcessAdapter(logging.LoggerAdapter[logging.Logger]):
    """Calls also take `main_process_only` and `in_order`. Every process makes an ordered one."""

    def __init__(self, logger: logging.Logger, extra: Any = None) -> None:
        super().__init__(logger, extra)
        self._warned: set[str] = set()

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        """Each message starts with its rank, once the process knows it."""
        world = started_world()
        extra = {**(self.extra or {}), **(kwargs.get("extra") or {})}
        return f"[RANK {world.rank}] {msg}" if world else msg, {**kwargs, "extra": extra}

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        in_order = kwargs.pop("in_order", False)
        main_only = kwargs.pop("main_process_only", True) and not in_order
        kwargs.setdefault("stacklevel", 2)  # As in Accelerate, a given one counts this frame too.
        world = started_world()
        rank, size = (world.rank, world.size) if world else (0, 1)
        in_turns = in_order and size > 1
        for turn in range(size) if in_turns else [0 if main_only else rank]:
            if turn == rank:
                super().log(level, msg, *args, **kwargs)
            if in_turns:  # Whatever the level, which may differ between processes.
                loops.together().barrier("logging in order")

    def warning_once(self, *args: Any, **kwargs: Any) -> None:
        if repr(args) not in self._warned:
            self._warned.add(repr(args))
            kwargs["stacklevel"] = kwargs.get("stacklevel", 2) + 1
            self.warning(*args, **kwargs)


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    logger = logging.getLogger(name)
    if level := log_level or environment.text("ACCELERATE_LOG_LEVEL"):
        logger.setLevel(level.upper())
        logger.root.setLevel(level.upper())
    return MultiProcessAdapter(logger, {})


def get_verbosity() -> int:
    return logging.getLogger("accelerate").getEffectiveLevel()


def set_verbosity(verbosity: int | str) -> None:
    """Set the level of the loggers whose names start with `accelerate`, and of no others."""
    level = verbosity.upper() if isinstance(verbosity, str) else verbosity
    logging.getLogger("accelerate").setLevel(level)


def set_verbosity_debug() -> None:
    set_verbosity(logging.DEBUG)


def set_verbosity_info() -> None:
    set_verbosity(logging.INFO)


def set_verbosity_warning() -> None:
    set_verbosity(logging.WARNING)


def set_verbosity_error() -> None:
    set_verbosity(logging.ERROR)


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    """A progress bar that shows once on each machine."""
    from tqdm.auto import tqdm as bar

    if main_process_only and not loops.world().node.is_main:
        kwargs["disable"] = True
    return bar(*args, **kwargs)
