"""Run an example's script on the harness's warm processes, which import transformers only once."""

import contextlib
import gc
import io
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.harness import run

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(processes, name, *arguments, dtype=torch.float32):
    """What the main process printed."""

    def script(world):
        argv, printed = [str(EXAMPLES / name), *map(str, arguments)], io.StringIO()
        torch.set_default_dtype(dtype)
        try:
            with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(printed):
                runpy.run_path(argv[0], run_name="__main__")
        finally:
            torch.set_default_dtype(torch.float32)
        gc.collect()
        return printed.getvalue()

    return run(processes, script, timeout=280)[0]


def logged(folder, name):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]
