"""`ParallelismConfig`: how many processes each axis has."""

from dataclasses import dataclass
from typing import Any

from paceline._torch.distributed import name_flattened
from paceline.compat.utils import environment

_PREFIX = "PARALLELISM_CONFIG_"
_AXES = ("dp_replicate", "dp_shard", "cp", "sp", "tp")  # From the outermost.
_SP_SWITCHES = {
    "sp_seq_length_is_variable": True,
    "sp_allow_recurrent_layers": False,
    "sp_disable_in_eval": True,
}


@dataclass
class TorchTensorParallelConfig:
    """`enable_async_tp` changes nothing, as in Accelerate."""

    enable_async_tp: bool = False


@dataclass
class TorchContextParallelConfig:
    cp_comm_strategy: str | None = None

    def __post_init__(self) -> None:
        given = self.cp_comm_strategy or environment.text(f"{_PREFIX}CP_COMM_STRATEGY")
        self.cp_comm_strategy = given or "allgather"
        if self.cp_comm_strategy not in ("allgather", "alltoall"):
            raise ValueError(f"cp_comm_strategy={given!r}: use 'allgather' or 'alltoall'.")


@dataclass
class DeepSpeedSequenceParallelConfig:
    """It changes nothing: the context axis takes any length, and the model's own attention."""

    sp_seq_length: int | None = None
    sp_seq_length_is_variable: bool | None = None
    sp_attn_implementation: str | None = None
    sp_allow_recurrent_layers: bool | None = None
    sp_disable_in_eval: bool | None = None

    def __post_init__(self) -> None:
        if self.sp_seq_length is None:
            self.sp_seq_length = environment.whole_number(f"{_PREFIX}SP_SEQ_LENGTH")
        if self.sp_attn_implementation is None:
            self.sp_attn_implementation = environment.text(f"{_PREFIX}SP_ATTN_IMPLEMENTATION")
        for name, usual in _SP_SWITCHES.items():
            if getattr(self, name) is None:
                setattr(self, name, environment.flag(_PREFIX + name.upper(), usual))


@dataclass
class ParallelismConfig:
    """Neighbouring ranks share the tensor axis. `cp` and `sp` both name the context axis."""

    dp_replicate_size: int | None = None
    dp_shard_size: int | None = None
    tp_size: int | None = None
    cp_size: int | None = None
    cp_backend: str | None = None
    sp_size: int | None = None
    sp_backend: str | None = None
    tp_handler: Any = None
    cp_handler: Any = None
    sp_handler: Any = None

    device_mesh = None

    def __post_init__(self) -> None:
        for name in (f"{axis}_size" for axis in _AXES):
            size = getattr(self, name)
            if size is None:
                size = environment.whole_number(_PREFIX + name.upper()) or 1
            if size < 1:
                raise ValueError(f"{name}={size}: a size is at least 1.")
            setattr(self, name, size)
        for name, only in ("cp_backend", "torch"), ("sp_backend", "deepspeed"):
            given = getattr(self, name) or environment.text(_PREFIX + name.upper()) or only
            if given != only:
                raise ValueError(f"{name}={given!r}: use {only!r}, or leave it out.")
            setattr(self, name, given)
        if self.tp_enabled and self.tp_handler is None:
            self.tp_handler = TorchTensorParallelConfig()
        if self.cp_enabled and self.cp_handler is None:
            self.cp_handler = TorchContextParallelConfig()
        if self.sp_enabled and self.sp_handler is None:
            self.sp_handler = DeepSpeedSequenceParallelConfig()

    def check(self, processes: int) -> None:
        """Called by the `Accelerator`, since Trainer changes the sizes after building this."""
        if self.cp_enabled and self.sp_enabled:
            raise ValueError(
                f"cp_size={self.cp_size} and sp_size={self.sp_size} both split the sequence. "
                "Keep one."
            )
        if self.total_size != processes:
            axes = ["dp_replicate", "dp_shard", *self.non_dp_dim_names]
            sizes = (f"{axis}_size={getattr(self, f'{axis}_size')}" for axis in axes)
            raise ValueError(
                f"{' times '.join(sizes)} must be the number of processes, which is {processes}."
            )

    def build_device_mesh(self, device_type: str) -> Any:
        """torch's mesh of the axes above 1, or None without any. Every process calls it."""
        from torch.distributed import device_mesh

        if not (names := tuple(self._active(*_AXES))):
            return None
        shape = tuple(getattr(self, f"{name}_size") for name in names)
        mesh = device_mesh.init_device_mesh(device_type, shape, mesh_dim_names=names)
        for joined in ("dp", "dp_shard_cp", "dp_cp"):
            if axes := getattr(self, f"{joined}_dim_names"):
                name_flattened(mesh, axes, joined)
        return mesh

    def get_device_mesh(self, device_type: str | None = None) -> Any:
        """Built at the first call, which every process makes."""
        if self.device_mesh is None:
            if device_type is None:
                raise ValueError("There is no mesh yet. Pass a device_type, such as 'cuda'.")
            self.device_mesh = self.build_device_mesh(device_type)
        return self.device_mesh

    def to_json(self) -> dict[str, Any]:
        state = self.__getstate__().items()
        return {name: getattr(value, "__dict__", value) for name, value in state}

    def __getstate__(self) -> dict[str, Any]:
        """Trainer pickles its arguments, and a mesh belongs to one job."""
        return {name: value for name, value in vars(self).items() if name != "device_mesh"}

    def _active(self, *axes: str) -> list[str]:
        return [axis for axis in axes if getattr(self, f"{axis}_size") > 1]

    @property
    def data_parallel_size(self) -> int:
        return (self.dp_replicate_size or 1) * (self.dp_shard_size or 1)

    @property
    def _context_size(self) -> int:
        return (self.cp_size or 1) * (self.sp_size or 1)

    @property
    def non_data_parallel_size(self) -> int:
        return (self.tp_size or 1) * self._context_size

    @property
    def total_size(self) -> int:
        return self.data_parallel_size * self.non_data_parallel_size

    dp_replicate_enabled = property(lambda self: self.dp_replicate_size > 1)
    dp_shard_enabled = property(lambda self: self.dp_shard_size > 1)
    tp_enabled = property(lambda self: self.tp_size > 1)
    cp_enabled = property(lambda self: self.cp_size > 1)
    sp_enabled = property(lambda self: self.sp_size > 1)
    dp_dim_names = property(lambda self: self._active("dp_replicate", "dp_shard"))
    non_dp_dim_names = property(lambda self: self._active("tp", "cp", "sp"))
    dp_shard_cp_dim_names = property(lambda self: self._active("dp_shard", "cp"))
    dp_cp_dim_names = property(lambda self: self._active("dp_replicate", "dp_shard", "cp"))
    fsdp_dim_names = property(lambda self: [*self._active("dp_replicate"), "dp_shard_cp"])
    active_mesh_dims = property(lambda self: self.dp_dim_names + self.non_dp_dim_names)
