"""What has no counterpart that Accelerate can run on a CPU."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.compat.shim import names, unsupported
from tests.integration.compat.launching import differences, on_paceline, start

TWO_MACHINES = """
import torch
from accelerate import Accelerator

accelerator = Accelerator()
rank = accelerator.process_index
model, loader = accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(3)))
seen = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
accelerator.backward(model(torch.tensor([1.0 + rank])))
accelerator.print(rank, seen.tolist(), model.module.weight.grad.item())
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return on_paceline(2, "others.py", tmp_path_factory.mktemp("out"))


def test_two_machines(tmp_path):
    (script := tmp_path / "script.py").write_text(TWO_MACHINES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["-m", "paceline", "accelerate", "launch", "--cpu", "--num_processes", 2]
    command += ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    with ThreadPoolExecutor() as pool:
        done = pool.map(lambda rank: start(*command, "--machine_rank", rank, script), (0, 1))
    assert [one.stdout for one in done] == ["0 [0, 1, 2] 1.5\n", "1 [0, 1, 2] 1.5\n"]


def test_trackers(found):
    assert found[1]["trackers"] == []
    assert found[0]["trackers"] == {
        "tensorboard": [(1, 0.25), (2, 0.5)],
        "mlflow": [0.5, 2.0, "0.5", "FINISHED"],
        "wandb": [0.5, 1],
    }


@pytest.mark.parametrize("run", ["zero 1", "from config", "zero 3", "resumed"])
def test_deepspeed_trains_as_ddp_does(found, run):
    runs = found[0]["deepspeed"]
    assert runs["ddp"]
    assert not differences(runs[run], runs["ddp"], 1e-4)


def test_a_stream_whose_files_divide_unevenly(found):
    assert [process["uneven_files"] for process in found] == [list(range(9))] * 2


def test_an_automatic_device_map_on_one_device(found):
    assert found[0]["automatic_device_map"] == "cpu"


def test_compiling(found):
    assert found[0]["compiled"] > 0


SIGNATURES = """
import inspect, json, accelerate, accelerate.utils
from paceline import compat

def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]

theirs = {name: value for module in (accelerate.utils, accelerate) for name, value in
          vars(module).items() if name[0] != "_" and not inspect.ismodule(value)}
pairs = {name: (value, getattr(compat, name, None)) for name, value in theirs.items()
         if name in compat.__all__ and not name.startswith("is_")}
for kind in ("Accelerator", "PartialState"):
    pairs |= {f"{kind}.{name}": (value, getattr(getattr(compat, kind), name, None))
              for name, value in inspect.getmembers(theirs[kind]) if name[0] != "_"}
print(json.dumps({
    "names": list(theirs),
    "missing": [name for name, (_, ours) in pairs.items() if ours is None],
    "signatures": {name: [parameters(one) for one in pair] for name, pair in pairs.items()
                   if all(map(callable, pair)) and not isinstance(pair[0], enum.EnumMeta)
                   and not name.endswith(("Warning", "Exception"))},
}))
"""


def test_accelerates_names_import_with_their_signatures():
    report = json.loads(start("-c", f"import enum{SIGNATURES}").stdout)
    assert not set(report["names"]) - names.HOMES.keys() - unsupported.NAMES
    assert not report["missing"]
    assert len(report["signatures"]) > 90
    hidden = ["args", "kwargs"]  # Behind one of Accelerate's decorators.
    theirs, ours = report["signatures"].pop("MegatronLMPlugin")  # It takes the rest by keyword.
    assert ours[:2] == theirs[:2] and set(ours) - set(theirs) == {"others"}
    pairs = report["signatures"].items()
    assert not [
        name for name, (theirs, ours) in pairs if theirs not in (ours[: len(theirs)], hidden)
    ]


WITHOUT_THE_PACKAGE = """
import importlib.machinery, importlib.util, sys

class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "accelerate" else super().find_spec(name, *rest)

    @classmethod
    def find_distributions(cls, *context):
        return (one for one in super().find_distributions(*context) if one.name != "accelerate")

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
assert importlib.util.find_spec("accelerate") is None
import paceline.compat
paceline.compat.install()
from accelerate import Accelerator, debug_launcher, notebook_launcher
from transformers import TrainingArguments
print(TrainingArguments(sys.argv[1], use_cpu=True).distributed_state.num_processes, flush=True)

def count(greeting):
    from accelerate import Accelerator
    accelerator = Accelerator()
    accelerator.print(greeting, accelerator.num_processes, accelerator.mixed_precision, flush=True)

notebook_launcher(count, ("notebook",), num_processes=2, mixed_precision="bf16")
debug_launcher(count, ("debug",))
"""


def test_without_the_package_and_from_a_function(tmp_path):
    done = start("-c", WITHOUT_THE_PACKAGE, tmp_path, ACCELERATE_USE_CPU="true")
    assert done.stdout.splitlines()[-3:] == ["1", "notebook 2 bf16", "debug 2 no"]
