"""Attention over a split sequence, as in Ulysses: each rank takes some heads, and all tokens."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline._torch.autograd import in_backward
from paceline._torch.compile import eager
from paceline.group.differentiable import swap
from paceline.parallel.context.span import Span, even_sizes

# It gets the query, key and value, each (batch, heads, tokens, width), and the other arguments.
Kernel = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
Attend = Callable[[Kernel, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

_SDPA_OPTIONS = ("attn_mask", "dropout_p", "is_causal")


class Interception:
    """While `attend` is set, it runs in place of torch's attention and of transformers'.

    Neither has a hook, so their entry points are replaced meanwhile.
    """

    def __init__(self) -> None:
        self._attend: Attend | None = None
        self._patches = contextlib.ExitStack()
        self._depth = 0

    def set(self, attend: Attend | None) -> None:
        """In a backward pass, for the activations that it computes again."""
        if attend is None:
            self._patches.close()
        elif self._attend is None:
            self._patch()
        self._attend = attend

    @contextlib.contextmanager
    def using(self, attend: Attend | None) -> Iterator[None]:
        earlier = self._attend if self._depth or in_backward() else None
        self.set(attend)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.set(earlier)

    def _patch(self) -> None:
        self._sdpa: Any = F.scaled_dot_product_attention
        F.scaled_dot_product_attention = self._torchs
        self._patches.callback(setattr, F, "scaled_dot_product_attention", self._sdpa)
        if library := sys.modules.get("transformers.modeling_utils"):
            known = library.ALL_ATTENTION_FUNCTIONS
            self._find = known.get_interface
            known.get_interface = self._interface
            self._patches.callback(delattr, known, "get_interface")

    def _interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(self._transformers, self._find(*args, **kwargs))

    @eager
    def _torchs(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any) -> Tensor:
        def kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
            return self._sdpa(query, key, value, **options)

        options = dict(zip(_SDPA_OPTIONS, rest, strict=False)) | more
        return self._run(kernel, query, key, value, options)

    @eager
    def _transformers(
        self, function: Any, module: Any, query: Tensor, key: Tensor, *rest: Any, **more: Any
    ) -> tuple[Tensor, None]:
        def kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
            groups = query.shape[1] // key.shape[1]
            with (  # Its kernels read these from the module, which has all of the heads.
                _replacing(vars(module), "num_key_value_groups", groups),
                _replacing(module._parameters, "sinks", options.get("s_aux")),
            ):
                mask = options.pop("attention_mask", None)
                return function(module, query, key, value, mask, **options)[0].transpose(1, 2)

        options = dict(zip(("value", "attention_mask"), rest, strict=False)) | more
        output = self._run(kernel, query, key, options.pop("value"), options)
        return output.transpose(1, 2).contiguous(), None

    def _run(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        # A backward pass that failed has left it set.
        attend = self._attend if self._depth or in_backward() else None
        with self.using(None):
            if attend is None:
                return kernel(query, key, value, options)
            return attend(kernel, query, key, value, options)


def attend_split(
    span: Span, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    comm, heads = span.comm, query.shape[1]
    if query.shape[-2] != span.own:  # Another model's, computed again in the same backward pass.
        return kernel(query, key, value, options)
    shares = even_sizes(heads, comm.size)
    if torch.is_autocast_enabled(device := query.device.type):  # The kernel would round them too.
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (
            one.to(dtype) if one.dtype == torch.float32 else one for one in (query, key, value)
        )

    def by_heads(tensor: Tensor) -> Tensor:
        """A group's key and value are repeated only as far as its heads lie on several ranks."""
        count = tensor.shape[1]
        fitting = (one for one in range(count, heads + 1, count) if heads % one == 0)
        wanted = next((one for one in fitting if one % comm.size == 0), heads)
        if wanted > count:
            tensor = tensor.repeat_interleave(wanted // count, 1)
        parts = tensor.split(even_sizes(wanted, comm.size), 1)
        return swap(comm, "attention over a split sequence", parts, 2, span.sizes)

    def own_heads(name: str, option: Any) -> Any:
        """A bias, a mask or a sink may have values for each head."""
        if name in span.wholes or not isinstance(option, Tensor):
            return span.wholes.get(name, option)
        dim = -3 if option.dim() >= 3 else 0 if name == "s_aux" else None
        is_by_head = dim is not None and option.shape[dim] == heads
        return option.split(shares, dim)[comm.rank] if is_by_head else option

    options = {name: own_heads(name, option) for name, option in options.items()}
    output = kernel(by_heads(query), by_heads(key), by_heads(value), options)
    return swap(comm, "attention's output", output.split(span.sizes, 2), 1, shares)


@contextlib.contextmanager
def _replacing(values: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Only where it has that key."""
    earlier = {key: values[key]} if key in values else {}
    values.update(dict.fromkeys(earlier, value))
    try:
        yield
    finally:
        values.update(earlier)
