"""Accelerate's public helpers and its logging."""

import logging
import os
import socket
import unittest
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from paceline import compat
from tests.compat.support import network
from tests.harness import distributed


def test_a_cleared_environment_comes_back(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    before = dict(os.environ)
    with pytest.raises(KeyError), compat.clear_environment():
        os.environ["ADDED"] = "2"
        os.environ["KEPT"]
    assert dict(os.environ) == before


def test_purging_restores_only_accelerates_variables(monkeypatch):
    monkeypatch.setenv("ACCELERATE_OLD", "before")
    monkeypatch.setenv("OTHER", "before")

    def change(*_):
        os.environ.update(ACCELERATE_OLD="after", ACCELERATE_NEW="after", OTHER="after")

    @compat.purge_accelerate_environment
    class Base(unittest.TestCase):
        test_own = change

    class Derived(Base):
        test_added = change

    for run in (compat.purge_accelerate_environment(change), Base().test_own, Derived().test_added):
        run()
        assert (os.environ["ACCELERATE_OLD"], os.environ["OTHER"]) == ("before", "after")
        assert "ACCELERATE_NEW" not in os.environ


def test_variables(caplog):
    with compat.clear_environment():
        os.environ.update(NEGATIVE="-1", ZERO="0", WORD="many")
        assert compat.get_int_from_env(["UNSET", "NEGATIVE", "ZERO"], 5) == 0
        assert compat.get_int_from_env(["UNSET"], 5) == 5
        with pytest.raises(ValueError, match="WORD='many'"):
            compat.get_int_from_env(["WORD"], 5)
        compat.enable_fsdp_ram_efficient_loading()
        assert compat.parse_flag_from_env("ACCELERATE_USE_FSDP")
        assert compat.FullyShardedDataParallelPlugin().cpu_ram_efficient_loading
        compat.disable_fsdp_ram_efficient_loading()
        assert not compat.FullyShardedDataParallelPlugin().cpu_ram_efficient_loading
    assert compat.convert_dict_to_env_variables({"A": "1", "B": "x;secret", "C": ""}) == ["A=1\n"]
    assert "'B'" in caplog.text and "secret" not in caplog.text


def test_plain_values():
    sizes = ["1023 bytes", "1.46 KB", "1.0 GB", "1024.0 PB"]
    assert list(map(compat.convert_bytes, (1023, 1500, 2**30, 2**60))) == sizes
    names = ["ReLU", "ReLU", "ReLU.forward", "torch"]
    assert list(map(compat.get_pretty_name, (nn.ReLU(), nn.ReLU, nn.ReLU.forward, torch))) == names
    source, destination = {"a": {"b": 1}, "c": {"d": 2}}, {"a": {"e": 3}, "c": 4}
    assert compat.merge_dicts(source, destination) is destination
    assert destination == {"a": {"b": 1, "e": 3}, "c": {"d": 2}}
    assert destination["c"] is not source["c"]
    assert compat.recursive_getattr(network(), "0.0.in_features") == 4
    assert compat.are_libraries_initialized("torch", "no_such_module") == ["torch"]
    assert compat.PrecisionType.list() == ["no", "fp8", "fp16", "bf16"]
    assert "bf16" in compat.PrecisionType and "bf15" not in compat.PrecisionType


def test_a_port_is_in_use_once_something_listens():
    with socket.socket() as server:
        server.bind(("127.0.0.1", port := compat.get_free_port()))
        assert not compat.is_port_in_use(port)
        server.listen()
        assert compat.is_port_in_use(port)


@pytest.mark.parametrize(("release", "is_old"), [("5.4.0-35-generic", True), ("5.15.1", False)])
def test_an_old_kernel_is_named(monkeypatch, caplog, release, is_old):
    monkeypatch.setattr("platform.uname", lambda: SimpleNamespace(system="Linux", release=release))
    compat.check_os_kernel()
    assert (release in caplog.text) == is_old


def test_structures():
    data = {"x": torch.ones(3, 2, dtype=torch.int16), "rest": ["text"]}
    assert compat.get_shape(data) == {"x": [3, 2], "rest": ["text"]}
    outline = compat.get_data_structure(data)
    assert outline["x"] == compat.TensorInformation(torch.Size([3, 2]), torch.int16)
    assert compat.get_data_structure(compat.initialize_tensors(outline)) == outline
    sizes = map(compat.ignorant_find_batch_size, (data, [], torch.ones(())))
    assert list(sizes) == [3, None, None]
    assert compat.concatenate([data])["rest"] == ["text"]


def test_padding_repeats_the_last_sample_up_to_the_next_multiple():
    rows = torch.tensor([[1, 2, 3]])
    assert compat.pad_input_tensors([rows], 3, 5, dim=1)[0].tolist() == [[1, 2, 3, 3, 3]]
    assert compat.pad_input_tensors(rows[0], 3, 3).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="does not have batch_size=3"):
        compat.pad_input_tensors(rows, 3, 2)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(2, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x).tanh()


@distributed(1)
def test_compiled_regions_share_a_graph_and_the_weights(world):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    torch.compiler.reset()
    model, x = Stack(), torch.ones(1, 2, requires_grad=True).clone()
    model.forward = model.forward  # Bound to the plain model, as a prepared one's is.
    compiled = compat.compile_regions(model, backend=backend)
    assert torch.equal(compiled(x), model(x))
    assert len(runs) >= 3 and runs[0] is runs[1] is runs[2]
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    assert compat.has_compiled_regions(compiled) and not compat.has_compiled_regions(model)
    assert compat.extract_model_from_parallel(compiled) is compiled
    assert compat.extract_model_from_parallel(compiled, keep_torch_compile=False) is model

    wrapped = torch.compile(nn.DataParallel(model), backend=backend)
    assert compat.extract_model_from_parallel(wrapped)._orig_mod is model
    assert isinstance(wrapped._orig_mod, nn.DataParallel)


def test_finding_a_models_parts():
    model = Stack()
    names = [name for name, _ in compat.get_module_children_bottom_up(model, return_fqns=True)]
    assert names == ["blocks.0", "blocks.1", "blocks.2", "blocks", "head", ""]
    for modules in ("hea.", [model.head]):
        found = compat.get_parameters_from_modules(modules, model, None)
        assert found == set(model.head.parameters())
    assert compat.get_parameters_from_modules(None, model, "cpu") == set()
    assert compat.get_model_tp_size(model) is None
    model.config = SimpleNamespace(distributed_config={"tp_size": 2})
    assert compat.get_model_tp_size(model) == 2


@distributed(1)
def test_mixed_precision_by_hand(world):
    compat.Accelerator(mixed_precision="bf16")
    layer, x = nn.Linear(2, 2).to(world.device), torch.ones(2, 2, device=world.device)
    with compat.get_mixed_precision_context_manager(native_amp=True):
        assert layer(x).dtype is torch.bfloat16
        assert compat.convert_outputs_to_fp32(layer.forward)(x).dtype is torch.float32
    with compat.get_mixed_precision_context_manager():
        assert layer(x).dtype is torch.float32
    assert compat.get_grad_scaler(init_scale=4.0).scale(x).sum().item() == 16


@distributed(2)
def test_across_processes(world):
    sent = torch.arange(6).view(2, 3)
    copied = compat.copy_tensor_to_devices(sent if world.rank == 1 else None)
    assert copied.device.type == world.device.type and torch.equal(copied.cpu(), sent)
    for unclear in (None, sent):
        with pytest.raises(compat.DistributedOperationException, match="exactly one"):
            compat.copy_tensor_to_devices(unclear)
    with pytest.raises(compat.DistributedOperationException, match="pad_across_processes"):
        compat.gather(torch.ones(1, 1 + world.rank))
    nested = torch.nested.nested_tensor([[1.0], [2.0, 3.0]], layout=torch.jagged)
    with pytest.warns(compat.CannotPadNestedTensorWarning):
        assert compat.pad_across_processes(nested) is nested

    model = network()
    assert not compat.model_has_dtensor(model)
    plugin = compat.FullyShardedDataParallelPlugin(fsdp_version=2)
    assert compat.model_has_dtensor(compat.Accelerator(fsdp_plugin=plugin).prepare(model))


@distributed(2)
def test_every_process_logs_in_order_with_its_extras(world):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logger = compat.MultiProcessAdapter(logging.Logger("ordered"), {"job": "a"})
    logger.logger.addHandler(handler)
    logger.info("here", in_order=True, extra={"stage": "b"})
    found = [(record.getMessage(), record.job, record.stage) for record in records]
    assert found == [(f"[RANK {world.rank}] here", "a", "b")]


def test_verbosity_is_that_of_accelerates_loggers_alone(caplog):
    root = logging.getLogger().level
    with caplog.at_level(logging.NOTSET, logger="accelerate"):
        compat.set_verbosity("debug")
        assert compat.get_logger("accelerate.part").isEnabledFor(logging.DEBUG)
        compat.set_verbosity_error()
        assert (compat.get_verbosity(), logging.getLogger().level) == (logging.ERROR, root)
        with pytest.raises(ValueError, match="LOUD"):
            compat.set_verbosity("loud")
