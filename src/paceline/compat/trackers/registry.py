"""The names that `log_with` takes."""

import os
import warnings
from typing import Any

from paceline.compat.constants import LoggerType
from paceline.compat.trackers import vendors
from paceline.compat.trackers.base import GeneralTracker
from paceline.compat.trackers.mlflow import MLflowTracker
from paceline.compat.trackers.tensorboard import TensorBoardTracker
from paceline.compat.trackers.wandb import WandBTracker
from paceline.compat.utils.imports import has_package
from paceline.group.late_checks import user_level

# Each is named after the package that it needs.
_BUILT_IN: tuple[type[GeneralTracker], ...] = (
    TensorBoardTracker,
    WandBTracker,
    MLflowTracker,
    vendors.AimTracker,
    vendors.ClearMLTracker,
    vendors.CometMLTracker,
    vendors.DVCLiveTracker,
    vendors.SwanLabTracker,
    vendors.TrackioTracker,
)
LOGGER_TYPE_TO_CLASS = {kind.name: kind for kind in _BUILT_IN}


def get_available_trackers() -> list[LoggerType]:
    """The built-in trackers whose packages are installed."""
    return [LoggerType(kind.name) for kind in _BUILT_IN if has_package(kind.name)]


def register_tracker_class(tracker_class: type[GeneralTracker]) -> None:
    """Let `log_with` take this class's `name`.

    It is built with the project's name, then the logging folder if it needs one.
    """
    if not (isinstance(tracker_class, type) and issubclass(tracker_class, GeneralTracker)):
        raise ValueError(f"{tracker_class!r} cannot be registered. Subclass GeneralTracker.")
    name = getattr(tracker_class, "name", None)
    if not isinstance(name, str) or name in ("", LoggerType.ALL):
        raise ValueError(
            f"{tracker_class.__name__}.name is {name!r}. Set it in the class, to the text by which "
            "log_with is to choose it, other than 'all'."
        )
    if not isinstance(getattr(tracker_class, "requires_logging_directory", None), bool):
        raise ValueError(
            f"{tracker_class.__name__} must set requires_logging_directory in the class, to True "
            "or False."
        )
    if (earlier := LOGGER_TYPE_TO_CLASS.get(name, tracker_class)) is not tracker_class:
        words = f"The tracker {name!r} is now {tracker_class.__name__}, not {earlier.__name__}."
        warnings.warn(words, stacklevel=2)
    LOGGER_TYPE_TO_CLASS[name] = tracker_class


def filter_trackers(log_with: Any, logging_dir: str | os.PathLike[str] | None = None) -> list[Any]:
    """`log_with` as a list of names that can be started, and of the script's own trackers."""
    chosen: list[Any] = []
    for wish in log_with if isinstance(log_with, list | tuple) else [log_with]:
        if isinstance(wish, GeneralTracker):
            chosen.append(wish)
        elif wish is None:
            continue
        elif (name := _known_name(wish)) is LoggerType.ALL:
            chosen.extend(one for one in get_available_trackers() if _has_folder(one, logging_dir))
        elif LOGGER_TYPE_TO_CLASS[name] in _BUILT_IN and not has_package(name):
            warnings.warn(
                f"log_with={str(name)!r} records nothing, since that package is not installed. "
                f"Run: pip install {name}",
                stacklevel=user_level(),
            )
        elif not _has_folder(name, logging_dir):
            raise ValueError(f"log_with={str(name)!r} needs a folder. Pass project_dir.")
        else:
            chosen.append(name)
    return [wish for place, wish in enumerate(chosen) if wish not in chosen[:place]]


def _known_name(wish: Any) -> str:
    names = [LoggerType.ALL.value, *LOGGER_TYPE_TO_CLASS]
    for name in (str(wish), str(wish).lower()):
        if name in names:
            return LoggerType(name) if name in LoggerType else name
    raise ValueError(
        f"log_with={wish!r} is not known. Use one of {', '.join(map(repr, names))}, or pass your "
        "own class to register_tracker_class first."
    )


def _has_folder(name: str, logging_dir: str | os.PathLike[str] | None) -> bool:
    return logging_dir is not None or not LOGGER_TYPE_TO_CLASS[name].requires_logging_directory
