"""Where offloaded weights lie: in memory, in safetensors files, or in an offload folder.

An offload folder has Accelerate's layout: each tensor's raw bytes in `NAME.dat`, and their dtypes
and shapes in `index.json`. An entry of an index may instead name a `safetensors_file`.
"""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from paceline.checkpoint.format.tensor_files import read_starts
from paceline.checkpoint.format.values import dtype_name
from paceline.checkpoint.storage import commit
from paceline.compat.big_models.placement import set_module_tensor_to_device
from paceline.compat.big_models.sizes import as_dtype, lineage
from paceline.tensors.dtypes import DTYPES_BY_CODE
from paceline.tensors.memory import as_bytes

PathLike = str | os.PathLike[str]
Index = dict[str, Any]


class Stored(NamedTuple):
    """Where in a file a tensor lies. `dtype` is None if only the safetensors package knows it."""

    start: int
    dtype: torch.dtype | None
    shape: list[int]


def read_header(path: PathLike) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt") as checked, open(path, "rb") as file:
            parts = {name: (at, checked.get_slice(name)) for name, at in read_starts(file).items()}
            return {
                name: Stored(at, DTYPES_BY_CODE.get(part.get_dtype()), part.get_shape())
                for name, (at, part) in parts.items()
            }
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Fetch or save it again."
        ) from None


def _mapped(path: PathLike, start: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """A view of the file. Its pages leave memory with it, and changes never reach the file."""
    end = start + math.prod(shape) * dtype.itemsize
    if (size := os.path.getsize(path)) < end:
        raise ValueError(f"{path} has {size:,} bytes instead of {end:,}. Offload the model again.")
    if start == end:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.UntypedStorage.from_file(os.fspath(path), False, end)[start:end]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)


def _replace_file(path: Path, contents: bytes | memoryview) -> None:
    """Never in place, since a tensor may still be a view of the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = commit.staging_path(path)
    try:
        staging.write_bytes(contents)
        os.replace(staging, path)
    finally:
        staging.unlink(missing_ok=True)


def weight_path(folder: PathLike, name: str) -> Path:
    if os.sep in name:
        raise ValueError(f"{name} cannot be offloaded to disk: a file's name has no {os.sep}.")
    return Path(folder, f"{name}.dat")


def raw_bytes(weight: Tensor) -> Tensor:
    if type(weight) not in (Tensor, nn.Parameter):
        raise TypeError(
            f"A {type(weight).__name__} cannot be offloaded to disk, as it is more than its "
            'elements. Place its module on "cpu".'
        )
    return as_bytes(weight.detach().cpu().contiguous())


def offload_weight(
    weight: Tensor, weight_name: str, offload_folder: PathLike, index: Index | None = None
) -> Index | None:
    """Write one tensor, and enter it in `index`."""
    _replace_file(weight_path(offload_folder, weight_name), raw_bytes(weight).numpy().data)
    if index is not None:
        index[weight_name] = {"dtype": dtype_name(weight.dtype), "shape": list(weight.shape)}
    return index


def load_offloaded_weight(weight_file: PathLike, weight_info: Mapping[str, Any]) -> Tensor:
    return _mapped(weight_file, 0, as_dtype(weight_info["dtype"]), list(weight_info["shape"]))


def read_offload_index(folder: PathLike | None) -> Index:
    """Empty if there is none."""
    if folder is None or not Path(folder, "index.json").exists():
        return {}
    return dict(json.loads(Path(folder, "index.json").read_text()))


def save_offload_index(index: Index | None, offload_folder: PathLike) -> None:
    """Add these entries to the folder's index."""
    if index:
        whole = read_offload_index(offload_folder) | index
        _replace_file(Path(offload_folder, "index.json"), json.dumps(whole, indent=2).encode())


def offload_state_dict(save_dir: PathLike, state_dict: Mapping[str, Tensor]) -> None:
    index: Index = {}
    Path(save_dir).mkdir(parents=True, exist_ok=True)
    for name, weight in state_dict.items():
        offload_weight(weight, name, save_dir, index)
    save_offload_index(index, save_dir)


def load_offloaded_weights(model: nn.Module, index: Index | None, offload_folder: PathLike) -> None:
    """Put the weights that `index` lists back into the model, on the CPU."""
    for name, entry in (index or {}).items():
        value = load_offloaded_weight(weight_path(offload_folder, name), entry).clone()
        set_module_tensor_to_device(model, name, "cpu", value)


def extract_submodules_state_dict(
    state_dict: Mapping[str, Any], submodule_names: list[str]
) -> dict[str, Any]:
    wanted = set(submodule_names)
    return {name: value for name, value in state_dict.items() if wanted & set(lineage(name))}


class PrefixedDataset(Mapping[str, Any]):
    """The entries of `dataset` whose keys start with `prefix`, under the rest of those keys."""

    def __init__(self, dataset: Mapping[str, Any], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> Any:
        return self.dataset[self.prefix + key]

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key[len(self.prefix) :] for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """Weights by name: those of `state_dict`, then those that `index` finds on disk.

    It holds no open file, so it can be copied, pickled and used after a fork.
    """

    def __init__(
        self,
        state_dict: Mapping[str, Tensor] | None = None,
        save_folder: PathLike | None = None,
        index: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise ValueError(
                "OffloadedWeightsLoader needs a state_dict, a save_folder or an index."
            )
        if index is None and save_folder is not None:
            index = json.loads(Path(save_folder, "index.json").read_text())
        self.state_dict = {} if state_dict is None else state_dict
        self.save_folder, self.index, self.device = save_folder, index or {}, device
        self._directory = os.getcwd()  # Relative paths must survive a change of it.
        self._headers: dict[str, dict[str, Stored]] = {}
        paths = {self._path(name) for name in self.index}
        self._versions = {path: _version(path) for path in paths if os.path.exists(path)}

    @property
    def all_keys(self) -> list[str]:
        return list(self)

    def __iter__(self) -> Iterator[str]:
        # peft takes the first key to be in the index.
        return iter(dict.fromkeys([*self.index, *self.state_dict]))

    def __len__(self) -> int:
        return len({*self.index, *self.state_dict})

    def __contains__(self, key: object) -> bool:
        return key in self.state_dict or key in self.index

    def __getitem__(self, key: str) -> Tensor:
        if key in self.state_dict:
            return self.state_dict[key]
        entry, path = self.index[key], self._path(key)
        self._notice_change(path)
        if entry.get("safetensors_file") is None:
            tensor = load_offloaded_weight(path, entry)
        else:
            tensor = self._from_safetensors(path, entry.get("weight_name", key))
        return tensor.to(device=self.device, dtype=as_dtype(entry.get("dtype")))

    def _path(self, key: str) -> str:
        entry = self.index[key]
        path = entry.get("safetensors_file")
        if path is None:
            path = weight_path(self.save_folder or "", entry.get("weight_name", key))
        return os.path.join(self._directory, path)

    def _notice_change(self, path: str) -> None:
        version = _version(path)
        if self._versions.setdefault(path, version) != version:
            self._versions[path] = version
            self._headers.pop(path, None)
            warnings.warn(
                f"{path} has been rewritten since the model was offloaded to it, and the model "
                "now runs on the new contents. Give each model files of its own.",
                stacklevel=2,
            )

    def _from_safetensors(self, path: str, name: str) -> Tensor:
        if (header := self._headers.get(path)) is None:
            header = self._headers[path] = read_header(path)
        if name not in header:
            raise ValueError(f"{path} should hold {name}, but does not. Load the model again.")
        start, dtype, shape = header[name]
        if dtype is not None:
            return _mapped(path, start, dtype, shape)
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _version(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns
