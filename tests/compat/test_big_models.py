"""Device maps, hooks and offloading, with the accelerator as the main device if there is one."""

import copy
import gc
import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from paceline import compat
from paceline.compat.big_models.alignment import is_spread
from tests.harness import distributed

ACCELERATOR = torch.accelerator.current_accelerator(True)
MAIN = "cpu" if ACCELERATOR is None else 0
INPUTS = torch.linspace(-1, 1, 12).view(3, 4)


class Chain(nn.Module):
    def __init__(self, length=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(length))
        self.norm = nn.BatchNorm1d(4)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, inputs, order=None):
        for at in order or range(len(self.layers)):
            inputs = self.layers[at](inputs).tanh()
        return self.norm(inputs)


class Watched(dict):
    """Weights that are made anew at each read, as those on disk are."""

    def __init__(self, weights):
        super().__init__(weights)
        self.read = {name: threading.Event() for name in weights}
        self.broken, self.alive = set(), []

    def __getitem__(self, name):
        if name in self.broken:
            raise OSError(f"cannot read {name}")
        self.alive.append(
            weakref.ref((value := super().__getitem__(name).clone()).untyped_storage())
        )
        self.read[name].set()
        return value


def watched(model):
    weights = Watched(model.state_dict())
    compat.attach_align_device_hook(model, MAIN, offload=True, weights_map=weights)
    compat.add_hook_to_module(model, compat.AlignDevicesHook(io_same_device=True))
    return weights


def empty(make=Chain):
    with compat.init_empty_weights():
        return make()


def is_empty(model):
    return all(parameter.is_meta for parameter in model.parameters())


def test_sizes_as_text():
    found = [compat.convert_file_size_to_int(size) for size in ("1.5kB", "2MiB", "8Mb", "0GB", 7.0)]
    assert found == [1500, 2**21, 10**6, 0, 7]
    assert list(compat.get_max_memory({"cpu": "1KB", 1: 2, 0: 3}).items()) == [
        *((0, 3), (1, 2), ("cpu", 1000))
    ]
    with pytest.raises(ValueError, match="'lots' is not a size"):
        compat.get_max_memory({"cpu": "lots"})
    with pytest.raises(ValueError, match="max_memory names 'cuda:0'"):
        compat.get_max_memory({"cuda:0": 1})


def test_a_map_fills_the_places_in_order_and_keeps_room_for_a_layer():
    model = empty()  # Four layers of 80 bytes, and a norm of 72.
    found = compat.infer_auto_device_map(model, {0: 239, 1: 80, "cpu": 160}, offload_buffers=True)
    places = {"layers.0": 0, "layers.1": 1, "layers.2": "cpu", "layers.3": "disk", "norm": "disk"}
    assert found == places
    assert compat.infer_auto_device_map(model, {0: 392}) == {"": 0}
    model.layers[3].weight = model.layers[0].weight
    found = compat.infer_auto_device_map(model, {0: 176, "cpu": "1KB"}, offload_buffers=True)
    assert [name for name, place in found.items() if place == 0] == ["layers.0", "layers.3"]


def test_balanced_memory_spreads_the_layers():
    model, memory = empty(lambda: Chain(12)), {0: "1MB", 1: "1MB", 2: "1MB"}
    for low_zero, expected in ((False, [4, 5, 3]), (True, [0, 7, 5])):
        limits = compat.get_balanced_memory(model, memory, low_zero=low_zero)
        found = compat.infer_auto_device_map(model, limits, clean_result=False)
        places = [found[f"layers.{at}"] for at in range(12)]
        assert [places.count(index) for index in memory] == expected


@pytest.mark.parametrize("buffers", [False, True])
def test_each_way_to_offload_gives_the_plain_result_and_comes_off_again(tmp_path, buffers):
    places = {"": "disk", "layers.0": MAIN, "layers.1": "cpu", "layers.2.bias": MAIN}
    for offload in (
        lambda model: compat.cpu_offload(model, MAIN, buffers),
        lambda model: compat.disk_offload(model, tmp_path, MAIN, buffers),
        lambda model: compat.dispatch_model(model, places, None, None, tmp_path, None, buffers),
    ):
        model = offload(offload(Chain()))  # The second replaces the first.
        assert_close(model(INPUTS), Chain()(INPUTS))
        assert model.layers[3].weight.is_meta
        assert model.norm.running_mean.is_meta == buffers
        assert_close(compat.get_state_dict_offloaded_model(model), Chain().state_dict())
        compat.remove_hook_from_submodules(model)
        assert vars(model).keys() - {"hf_device_map"} == vars(Chain()).keys()
        assert_close(model.to("cpu").state_dict(), Chain().state_dict())


def test_a_checkpoint_is_read_where_it_lies(tmp_path):
    save_file(Chain().state_dict(), file := tmp_path / "model.safetensors")
    model = compat.load_checkpoint_and_dispatch(
        empty(), tmp_path, "auto", {MAIN: 200}, None, tmp_path / "offload", offload_buffers=True
    )
    assert set(model.hf_device_map.values()) == {MAIN, "disk"}
    assert_close(model(INPUTS), Chain()(INPUTS))
    assert list(tmp_path.iterdir()) == [file]
    with compat.align_module_device(model.layers[3], "cpu"), torch.no_grad():
        model.layers[3].weight.zero_()
    assert_close(compat.load_state_dict(file), Chain().state_dict())
    save_file(Chain().state_dict(), file, {"moves every tensor": "further back"})
    with pytest.warns(UserWarning, match="has been rewritten"):
        assert_close(model(INPUTS), Chain()(INPUTS))
    file.write_bytes(file.read_bytes()[:-8])
    with (
        pytest.warns(UserWarning, match="rewritten"),
        pytest.raises(ValueError, match="not a whole"),
    ):
        model(INPUTS)


def test_loading_a_pickle_in_another_dtype_then_dispatching(tmp_path):
    torch.save(Chain().state_dict(), file := tmp_path / "weights.bin")
    model, places = empty(), {"layers": "disk", "norm": MAIN}
    with pytest.raises(ValueError, match="Pass an offload_folder"):
        compat.load_checkpoint_in_model(model, file, places)
    assert is_empty(model)
    compat.load_checkpoint_in_model(model, file, places, tmp_path, "float64")
    compat.dispatch_model(model, places, offload_dir=tmp_path)
    assert_close(model(INPUTS.double()), Chain().double()(INPUTS.double()))
    with pytest.raises(ValueError, match="offloaded already"):
        compat.load_checkpoint_in_model(model, file, places, tmp_path)
    compat.load_checkpoint_in_model(model, file, dtype="float32")
    assert_close(model.cpu().state_dict(), Chain().state_dict())


def test_an_earlier_runs_folder_serves_only_a_model_without_values(tmp_path):
    compat.disk_offload(Chain(seed=1), tmp_path, MAIN)
    with pytest.warns(UserWarning, match="held other values"):
        model = compat.disk_offload(Chain(), tmp_path, MAIN, offload_buffers=True)
    assert_close(model(INPUTS), Chain()(INPUTS))
    assert_close(compat.disk_offload(empty(), tmp_path, MAIN)(INPUTS), Chain()(INPUTS))


def test_a_bad_map_is_refused_and_the_model_stays_whole():
    model = Chain()
    for places, words in [
        ({"layers": "cpu"}, "no place for 'norm.weight'"),
        ({"layers": "disk", "norm": "cpu"}, "Pass an offload_dir"),
        ({"layers": "gpu", "norm": "cpu"}, "'gpu' is not a device"),
    ]:
        with pytest.raises(ValueError, match=words):
            compat.dispatch_model(model, places)
    assert_close(model(INPUTS), Chain()(INPUTS))
    with pytest.raises(ValueError, match="on the meta device, and no state_dict"):
        compat.cpu_offload(empty(), MAIN)
    with pytest.warns(UserWarning, match="nothing named 'layer'"):
        compat.check_device_map(model, {"": 0, "layer": 1})


def test_a_dispatched_model_changes_its_dtype_but_does_not_move(tmp_path):
    model = compat.dispatch_model(Chain(), {"layers": "disk", "norm": MAIN}, offload_dir=tmp_path)
    with pytest.raises(RuntimeError, match="`to` cannot move it"):
        model.to("cpu")
    assert_close(model.to(torch.float64)(INPUTS.double()), Chain().double()(INPUTS.double()))


@pytest.mark.parametrize("first", ["disk", "cpu", MAIN])
def test_tied_weights_stay_tied(tmp_path, first):
    def tied():
        model = Chain()
        model.layers[3].weight = model.layers[0].weight
        return model

    weights = tied().state_dict()
    del weights["layers.0.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    places = {"": "disk", "layers.0": first, "norm": MAIN}
    for model in (
        compat.load_checkpoint_and_dispatch(empty(tied), tmp_path, places),
        compat.dispatch_model(tied(), places, offload_dir=tmp_path),
    ):
        assert_close(model(INPUTS), tied()(INPUTS))
        assert model.layers[3].weight is model.layers[0].weight
        saved = compat.get_state_dict_offloaded_model(model)
        assert saved["layers.0.weight"].data_ptr() == saved["layers.3.weight"].data_ptr()
    compat.remove_hook_from_submodules(model)
    assert model.layers[3].weight is model.layers[0].weight
    assert not is_empty(model)


class Reaching(nn.Module):
    """It uses its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 2)
        self.scales = nn.ParameterList([torch.rand(4)])

    def forward(self, inputs):
        assert self.table.weight.shape == (4, 4)
        inputs = torch.addmm(self.table.bias, inputs, self.table.weight.T) * self.scales[0]
        return self.attention(inputs, inputs, inputs)[0]


def test_weights_that_are_read_without_a_call(tmp_path):
    model = compat.disk_offload(Reaching(), tmp_path, MAIN)
    assert_close(model(INPUTS), Reaching()(INPUTS))
    assert is_empty(model)
    assert type(model.table.weight) is nn.Parameter


def test_the_next_layer_is_fetched_while_this_one_runs_and_no_more():
    weights, most = watched(model := Chain(12)), []

    def running(layer, following):
        def forward(inputs):
            assert weights.read[f"layers.{following}.bias"].wait(20)
            most.append(sum(one() is not None for one in weights.alive))
            return nn.Linear.forward(layer, inputs)

        layer._old_forward = forward

    for at in range(11):
        running(model.layers[at], at + 1)
    with torch.no_grad():
        assert_close(model(INPUTS), Chain(12)(INPUTS))
    assert max(most) <= 4  # Two layers, each with a weight and a bias.
    assert len(weights.alive) == len(list(model.parameters()))
    assert all(one() is None for one in weights.alive)
    assert not [one for one in threading.enumerate() if "prefetch" in one.name]


def test_any_order_of_calls_and_weights_that_change_between_passes():
    plain, weights = Chain(), watched(model := Chain())
    for order in ([3, 2, 1, 0], [3, 2, 1, 0], [0, 0, 0, 2], [1], [2, 1, 2, 1, 3], None):
        assert_close(model(INPUTS, order), plain(INPUTS, order))
        weights.update(plain.state_dict())
        for layer in plain.layers:
            layer.weight.data += 0.1


def test_an_error_belongs_to_the_call_that_needs_the_weight():
    weights = watched(model := Chain())
    weights.broken.add("layers.1.bias")
    assert_close(model(INPUTS, [0, 2]), Chain()(INPUTS, [0, 2]))
    with pytest.raises(OSError, match=r"cannot read layers\.1\.bias"):
        model(INPUTS)
    with pytest.raises(RuntimeError):
        model(torch.ones(3, 5))
    assert is_empty(model)
    weights.broken.clear()
    assert_close(model(INPUTS), Chain()(INPUTS))


def test_copies_and_pickles_are_models_of_their_own(tmp_path):
    model = compat.dispatch_model(Chain(), {"layers": "disk", "norm": MAIN}, offload_dir=tmp_path)
    expected = model(INPUTS).detach()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.norm.running_mean += 1
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
    for twin in twins:
        assert_close(twin(INPUTS), expected)
        assert is_empty(twin.layers)


def test_threads_share_a_model(tmp_path):
    model, expected = compat.disk_offload(Chain(), tmp_path, "cpu"), Chain()(INPUTS)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(model, [INPUTS] * 40):
            assert_close(found, expected)
    assert is_empty(model)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_inside_a_pass_can_run_the_model(tmp_path):
    model, expected = compat.disk_offload(Chain(), tmp_path, "cpu"), Chain()(INPUTS)

    def in_child():
        torch.set_num_threads(1)  # As a loader's worker does: OpenMP's threads are not forked.
        assert_close(model(INPUTS), expected)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)

    def fork(*_):
        handle.remove()
        child.start()

    handle = model.layers[1].register_forward_hook(fork)
    model(INPUTS)
    child.join(30)
    assert child.exitcode == 0


def test_gradients_pass_through_and_a_lost_one_warns():
    inputs = [INPUTS.clone().requires_grad_() for _ in range(2)]
    with pytest.warns(UserWarning, match="such weights do not train"):
        compat.cpu_offload(Chain(), MAIN)(inputs[0]).square().sum().backward()
    Chain()(inputs[1]).square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)


def test_is_spread_tells_what_must_not_be_moved():
    assert is_spread(compat.cpu_offload(Chain(), MAIN))
    assert is_spread(compat.cpu_offload_with_hook(Chain(), MAIN)[0])
    assert not is_spread(compat.dispatch_model(Chain(), {"": MAIN}, force_hooks=True))


def test_one_model_makes_room_for_the_next():
    first, handle = compat.cpu_offload_with_hook(Chain(), MAIN)
    second, last = compat.cpu_offload_with_hook(Chain(seed=1), MAIN, handle)
    assert_close(second(first(INPUTS)).cpu(), Chain(seed=1)(Chain()(INPUTS)))
    assert first.norm.weight.is_cpu
    assert second.norm.weight.is_cpu == (ACCELERATOR is None)
    last.offload()
    assert second.norm.weight.is_cpu


def test_hooks_run_in_order_and_layers_are_cast():
    class Adding(compat.ModelHook):
        def pre_forward(self, module, inputs):
            return (inputs + 1,), {}

    model, rounded = Chain(), Chain()
    rounded.layers[1:].half().float()
    compat.attach_layerwise_casting_hooks(model, torch.float16, torch.float32, r"layers\.0")
    compat.add_hook_to_module(model, Adding())
    compat.add_hook_to_module(model, Adding(), append=True)
    compat.cpu_offload(model, MAIN)
    assert_close(model(INPUTS), rounded(INPUTS + 2))
    assert [layer.weight.dtype for layer in model.layers[:2]] == [torch.float32, torch.float16]


@distributed(1)
def test_an_offloaded_model_is_prepared_and_saved(world, tmp_path):
    accelerator = compat.Accelerator()
    model = accelerator.prepare(compat.disk_offload(Chain(), tmp_path / "offload", MAIN))
    assert_close(model(INPUTS), Chain()(INPUTS))
    assert_close(accelerator.get_state_dict(model), Chain().state_dict())
    accelerator.save_model(model, tmp_path / "saved", max_shard_size=100)
    assert is_empty(model)
    accelerator.save_state(tmp_path / "state")
    with pytest.raises(ValueError, match="cannot fill an offloaded model"):
        accelerator.load_state(tmp_path / "state")
    for folder in ("saved", "state"):
        loaded = compat.load_checkpoint_and_dispatch(empty(), tmp_path / folder)
        assert_close(loaded.state_dict(), Chain().state_dict())


@distributed(2)
def test_an_offloaded_model_runs_on_several_processes_but_does_not_train(world):
    model = compat.cpu_offload(Chain(), world.device)
    with pytest.raises(ValueError, match="cannot be trained on several processes"):
        compat.Accelerator().prepare(model)
    model = compat.Accelerator().prepare_model(model, evaluation_mode=True)
    assert_close(model(INPUTS), Chain()(INPUTS))
