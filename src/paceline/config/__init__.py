"""Build any dataclass from a file, a mapping or flags, and write it out again."""

from paceline.config.building import load
from paceline.config.flags import parse
from paceline.config.writing import save, to_dict

__all__ = ["load", "parse", "save", "to_dict"]
