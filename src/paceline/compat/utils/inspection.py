"""Questions about a model, and the way from a prepared one back to the plain one."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from paceline._torch.modules import is_persistent


def is_compiled_module(module: Any) -> bool:
    compiled = sys.modules.get("torch._dynamo.eval_frame")
    return isinstance(module, getattr(compiled, "OptimizedModule", ()))


def is_peft_model(model: nn.Module) -> bool:
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    return isinstance(extract_model_from_parallel(model, keep_torch_compile=False), kind)


def get_module_class_from_name(module: nn.Module, name: str) -> type[nn.Module] | None:
    return next((type(part) for part in module.modules() if type(part).__name__ == name), None)


def get_module_children_bottom_up(model: nn.Module, return_fqns: bool = False) -> list[Any]:
    """Every module after its children, so `model` is last. `return_fqns` gives (name, module)."""

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for own_name, child in module.named_children():
            yield from walk(f"{name}.{own_name}" if name else own_name, child)
        yield name, module

    return [(name, module) if return_fqns else module for name, module in walk("", model)]


def named_module_tensors(
    module: nn.Module,
    include_buffers: bool = True,
    recurse: bool = False,
    remove_non_persistent: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    for name, buffer in module.named_buffers(recurse=recurse) if include_buffers else ():
        owner, _, own_name = name.rpartition(".")
        if not remove_non_persistent or is_persistent(module.get_submodule(owner), own_name):
            yield name, buffer


def extract_model_from_parallel(
    model: Any,
    keep_fp32_wrapper: bool = True,
    keep_torch_compile: bool = True,
    recursive: bool = False,
) -> Any:
    """The model inside its wrappers. Without `keep_fp32_wrapper`, it stops autocasting."""
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", nn.DataParallel)
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel, engine)
    while isinstance(model, wrappers):
        model = model.module
    if is_compiled_module(model):
        inner = extract_model_from_parallel(model._orig_mod, keep_fp32_wrapper, False, recursive)
        if not keep_torch_compile:
            return inner
        return model if inner is model._orig_mod else model.dynamo_ctx(inner)
    if not keep_torch_compile and "_orig_mod" in getattr(model, "__dict__", ()):
        # What `compile_regions` made.
        return extract_model_from_parallel(model._orig_mod, keep_fp32_wrapper, False, recursive)
    if recursive:
        for name, child in model.named_children():
            setattr(model, name, extract_model_from_parallel(child, True, True, recursive))
    if not keep_fp32_wrapper and "_original_forward" in getattr(model, "__dict__", ()):
        model.forward = vars(model).pop("_original_forward")
    return model
