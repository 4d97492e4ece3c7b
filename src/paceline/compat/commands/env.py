"""`env`."""

import argparse
import os
import platform
from importlib import metadata
from typing import Any

import paceline
from paceline.compat.commands.parsers import add_flag, new_parser
from paceline.compat.launch import config_file
from paceline.compat.shim.finder import VERSION


def env_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    parser = new_parser(
        subparsers, "env", "show versions, devices and the config file", env_command
    )
    add_flag(parser, "config_file", metavar="FILE", help="default: Accelerate's own")
    return parser


def env_command(args: argparse.Namespace) -> None:
    import torch

    from paceline.tensors.hardware import describe

    path = args.config_file or config_file.default_path()
    keys = config_file.load_config_from_file(path).to_dict() if path else {}
    kind = torch.accelerator.current_accelerator(check_available=True)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    facts = {
        "Accelerate's API": f"{VERSION}, served by Paceline {paceline.__version__}",
        "Platform": platform.platform(),
        "Python version": platform.python_version(),
        "NumPy version": metadata.version("numpy"),
        "PyTorch version": torch.__version__,
        **dict(describe(kind) if kind else [("accelerator", "none")]),
        "System RAM": f"{memory / 2**30:.2f} GiB",
        "Config file": path or "none",
    }
    for topic, finding in facts.items():
        print(f"- {topic}: {finding}")
    for key, value in keys.items():
        print(f"  - {key}: {value}")
