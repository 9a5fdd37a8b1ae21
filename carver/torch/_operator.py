"""The operator `torch.ops.carver.linear`, which is all that a traced graph sees of a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from carver import _api
from carver.errors import InvalidArgument, Unsupported
from carver.targets import Target
from carver.torch import _launch
from carver.torch._product import dequantize, product_of

_emulated: ContextVar[Target | None] = ContextVar("emulated", default=None)


@contextmanager
def emulate(target: Any = "h100") -> Iterator[None]:
    """Within this, a layer on the CPU emulates the repack and the kernel that it would have on `target`."""
    token = _emulated.set(_api.resolve_target(target))
    try:
        yield
    finally:
        _emulated.reset(token)


def _refuse_forward_mode() -> None:
    """torch would give the operator's result a tangent of zero, and no error."""
    if forward_ad._current_level >= 0:
        raise Unsupported("a quantized layer has no forward-mode derivative, as jvp and jacfwd need; use backward()")


def _run(x: Tensor, weights: list[Tensor], bias: Tensor | None, key: str) -> Tensor:
    _refuse_forward_mode()
    product, device = product_of(key), weights[0].device
    if _launch.is_gpu(x.device):
        if device == x.device and (launcher := _launch.on_gpu.get((key, device))):
            return launcher.run(x, weights, bias)
        _launch.require_half(product)
        _launch.check_input(product, x, device)
        raise InvalidArgument("the layer's tensors were moved one by one; move it as a whole, with .to()")
    _launch.check_input(product, x, device)
    if (target := _emulated.get()) is not None:
        launcher = _launch.in_emulator(product, target, x.numel() // product.k)
        return launcher.run(x, launcher.prepare(weights), bias)
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        sums = x.to(wide) @ dequantize(product, weights).to(wide).T
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()


def _traced(x: Tensor, weights: list[Tensor], bias: Tensor | None, key: str) -> Tensor:
    _refuse_forward_mode()
    _launch.check_input(product := product_of(key), x, weights[0].device)
    return x.new_empty((*x.shape[:-1], product.n))


def _batched(_: Any, axes: tuple[Any, ...], x: Tensor, *others: Any) -> tuple[Tensor, int]:
    if axes[0] is None or any(axis is not None for axis in (*axes[1], axes[2])):
        raise Unsupported("vmap can map a quantized layer's input, and not its weights or bias")
    return linear(x.movedim(axes[0], 0), *others), 0


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key = inputs[3]
    ctx.save_for_backward(*inputs[1])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Quantized weights have none. Only the kernel can read repacked ones, so it multiplies them by the identity."""
    weights, product = list(ctx.saved_tensors), product_of(ctx.key)
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        for_x = grad @ linear(torch.eye(product.k, dtype=grad.dtype, device=grad.device), weights, None, ctx.key).T
    if ctx.needs_input_grad[2]:
        for_bias = grad.reshape(-1, product.n).sum(0)
    return for_x, [None] * len(weights), for_bias, None


_library = torch.library.Library("carver", "DEF")
_library.define(
    "linear(Tensor x, Tensor[] weights, Tensor? bias, str key) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
_library.impl("linear", _run, "CPU")
_library.impl("linear", _run, "CUDA")
torch.library.register_fake("carver::linear", _traced, lib=_library)
torch.library.register_vmap("carver::linear", _batched, lib=_library)
torch.library.register_autograd("carver::linear", _gradients, setup_context=_remember, lib=_library)
linear = torch.ops.carver.linear.default
