"""The files in which Accelerate itself saves a model or an optimizer under FSDP.

For the first model, FULL_STATE_DICT writes the file `pytorch_model_fsdp.bin`. SHARDED_STATE_DICT
writes `pytorch_model_fsdp_0`, a folder of torch.distributed.checkpoint's, or with `use_dcp=False`
a file for each rank, such as `pytorch_model_fsdp_0_rank0.bin`. An optimizer's are named alike.
"""

import importlib
from pathlib import Path
from typing import Any

from torch import nn

from paceline.checkpoint.format.torch_folders import is_torch_folder, join_states, read_folder
from paceline.compat.checkpoint import files, sharded
from paceline.compat.utils.inspection import is_peft_model
from paceline.optim.optimizers import parameters_of
from paceline.tensors.nested import listed

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def read(folder: Path, name: str) -> tuple[Path, Any]:
    """Where it was found, and the tree. `folder` is the sharded layout's, such as `optimizer_0`."""
    if is_torch_folder(folder):
        tree = read_folder(folder)
        return folder, tree[name] if list(tree) == [name] else tree
    whole = folder.with_name(f"{folder.name.removesuffix('_0')}.bin")
    paths = [whole] if whole.is_file() else sorted(folder.parent.glob(f"{folder.name}_rank*.bin"))
    if not paths:
        raise FileNotFoundError(
            f"{folder.parent} holds no {whole.name}, and no whole {folder.name}. Was it saved "
            "under FSDP, with the same models and optimizers?"
        )
    importlib.import_module("torch.distributed.tensor")  # Only then does torch.load take DTensors.
    states = [files.load(path, map_location="cpu", mmap=True) for path in paths]
    return paths[0], join_states(states, paths[0])


def load_model(folder: Path, model: nn.Module) -> None:
    def weights() -> tuple[Path, Any, Any]:
        origin, found = read(folder, "model")
        saved = {_plain(key): value for key, value in found.items()}
        live = model.state_dict(keep_vars=True)
        first: dict[int, Any] = {}
        for key in live:  # torch stores tied weights under each of their keys.
            if _plain(key) in saved:
                saved[_plain(key)] = first.setdefault(id(live[key]), saved[_plain(key)])
        is_adapter = is_peft_model(model) and saved.keys() != set(map(_plain, live))
        return origin, saved, _Adapter(model) if is_adapter else model

    sharded.load_tree("model", weights)


class _Adapter:
    """Of a peft model, Trainer saves only the active adapter, under peft's own keys."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._peft = importlib.import_module("peft")

    def _plan_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        model = self._model
        adapter = self._peft.get_peft_model_state_dict(
            model, adapter_name=model.active_adapter, save_embedding_layers=False
        )
        # peft adds the base model's embeddings if they were resized or have an adapter.
        live = {key: value for key, value in model.state_dict().items() if key in saved} | adapter
        if saved.keys() != live.keys():
            raise ValueError(
                f"The adapter has other keys.\n  Only saved: {listed(sorted(saved.keys() - live))}"
                f"\n  Only in this run: {listed(sorted(live.keys() - saved))}"
            )
        return dict(live)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._peft.set_peft_model_state_dict(self._model, state, self._model.active_adapter)


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, part: Any) -> None:
    """`part` loads a state whose parameters go by their names in `model`."""
    own: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    names = {_plain(key): own[one] for key, one in model.named_parameters(remove_duplicate=False)}
    # A state that came straight from the optimizer numbers them.
    names |= {str(number): own[one] for number, one in enumerate(parameters_of(optimizer))}

    def named(key: Any) -> str:
        return names.get(_plain(str(key)), str(key))

    def moments() -> tuple[Path, Any, Any]:
        origin, saved = read(folder, "optimizer")
        if "param_groups" not in saved:
            raise ValueError(f"{origin} does not hold an optimizer's state.")
        groups = [
            group | {"params": list(dict.fromkeys(map(named, group["params"])))}
            for group in saved["param_groups"]
        ]
        state = {named(key): values for key, values in saved.get("state", {}).items()}
        return origin, {"state": state, "param_groups": groups}, part

    sharded.load_tree("optimizer", moments)


def _plain(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)
