"""torch's private names stand in `paceline._torch`, apart from a few that never change."""

import ast
import functools
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.utils.data import RandomSampler

import paceline
from paceline import _torch
from paceline.launching.agent import Agent

SOURCE = Path(paceline.__file__).parent


def stable_names():
    """Each with something of torch's that must have it."""
    model = nn.Linear(1, 1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD(model.parameters()))
    return {
        **dict.fromkeys(["_parameters", "_buffers", "_modules"], model),
        **dict.fromkeys(
            ["_foreach_copy_", "_foreach_mul", "_foreach_mul_", "_foreach_norm"], torch
        ),
        "_orig_mod": torch.compile(model, backend="eager"),
        "_step_count": scheduler,
        "_num_samples": RandomSampler(range(2)),
        "_initialize_workers": SimpleElasticAgent,
    }


@functools.cache
def private_names_of_torch():
    sources = (path.read_text("utf-8") for path in Path(torch.__file__).parent.rglob("*.pyi"))
    names = {word for text in sources for word in text.replace("(", " ").split()}
    model = nn.Linear(1, 1)
    owners = [torch, torch._C, torch.autograd, torch.Tensor, torch.distributed.ProcessGroup, model]
    owners += [torch.distributed.distributed_c10d, torch.optim.SGD(model.parameters())]
    owners += [torch.amp.GradScaler("cpu"), torch.utils.data.DataLoader([]), torch.cuda]
    return names.union(*map(dir, owners), stable_names())


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (f"{node.module}.{one.name}" for one in node.names if "._" in f".{one.name}")
            yield from [node.module] * ("._" in node.module)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            is_private = node.attr.startswith("_") and not node.attr.startswith("__")
            is_torchs = node.attr in private_names_of_torch() or "fsdp" in node.attr
            if is_private and (is_torchs or ast.unparse(node).startswith(("torch.", "dist."))):
                yield node.attr


def test_the_search_finds_private_names():
    code = "from torch._C import x\nfrom torch.nn import _y\nt._version, m._get_fsdp_state, own._z"
    assert set(private_uses(code)) == {"torch._C", "torch.nn._y", "_version", "_get_fsdp_state"}


def test_no_other_part_uses_a_risky_one():
    # Names of Python's and of Paceline's own that torch happens to have too.
    allowed = {*stable_names(), "_fields", "_make", "_replace", "_backend", "_exit", "_reset_state"}
    found = {
        (str(path.relative_to(SOURCE)), name)
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "_torch"
        for name in private_uses(path.read_text("utf-8"))
        if name not in allowed
    }
    assert not found


def test_torch_still_has_the_stable_ones():
    assert [name for name, owner in stable_names().items() if not hasattr(owner, name)] == []


def test_the_launchers_agent_overrides_torchs_methods():
    methods = {"_start_workers", "_monitor_workers", "_stop_workers", "_restart_workers"}
    methods |= {"_shutdown", "_exit_barrier", "_construct_event"}
    assert set(vars(Agent)) & set(vars(SimpleElasticAgent)) >= methods
    assert "_assign_worker_ranks" in vars(SimpleElasticAgent)


@pytest.mark.parametrize(
    ("version", "count"), [("2.11.0+cu130", 0), ("2.14.9", 0), ("2.15.0a0+git1", 1), ("3.0.0", 1)]
)
def test_only_a_newer_torch_is_warned_of(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        _torch.warn_if_untested()
    assert [version in str(one.message) for one in caught] == [True] * count


def test_init_warns_once_and_on_the_main_process():
    def start():
        _torch.NEWEST_TESTED = "1.0"
        with warnings.catch_warnings(record=True, action="always") as caught:
            paceline.init(device="cpu"), paceline.init()
        return [one.filename for one in caught if "was tested with" in str(one.message)]

    assert paceline.launch(start, processes=2) == [[__file__], []]


def test_the_newest_tested_is_the_one_that_is_pinned():
    pins = (Path(__file__).parents[2] / "constraints-latest.txt").read_text()
    assert f"torch=={_torch.NEWEST_TESTED}." in pins


def test_only_the_device_layer_asks_for_a_kind_of_accelerator():
    # compat answers Accelerate's own questions, and Megatron is written for CUDA.
    exempt = ("tensors/device.py", "tensors/hardware.py", "group/devices.py")
    exempt += ("compat/", "parallel/megatron/")
    asking = re.compile(
        r"""torch\.(cuda|xpu|mps)|\.is_(cuda|xpu|mps)|[=!]= "(cuda|xpu|mps)"|Stream\("""
    )
    found = {
        str(path.relative_to(SOURCE))
        for path in SOURCE.rglob("*.py")
        if asking.search(path.read_text("utf-8"))
    }
    assert "tensors/hardware.py" in found
    assert [name for name in found if not name.startswith(exempt)] == []
