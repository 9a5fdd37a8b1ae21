"""A layer's quantized weights. The portable tensors stay on the host, and a GPU has only what its kernel reads."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from carver.errors import InvalidArgument, Unsupported
from carver.torch import _launch, _state
from carver.torch._formats import FLOATS, Builtin, WeightFormat
from carver.torch._product import Product, Stored, dequantize, key_of


class StateError(InvalidArgument, RuntimeError):
    """Callers of `load_state_dict` catch RuntimeError."""


class _NoSuchAttribute(Unsupported, AttributeError):
    """`hasattr` catches AttributeError."""


def _no_tensor(use: str) -> str:
    return (
        f"{use} a quantized layer's weight, which is no tensor; "
        "call the layer, take weight.dequantize(), or leave the layer out with skip=[...]"
    )


def _on_a_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **named: method(copy.copy(self), *arguments, **named)


class QuantizedWeight(nn.Module):
    """Its buffers are the operator's `weights`. Layers that are tied have one of these between them."""

    def __init__(
        self, format: WeightFormat, tensors: Mapping[str, Tensor], n: int, k: int, dtype: torch.dtype, has_bias: bool
    ) -> None:
        super().__init__()
        format._check(tensors, n, k)
        self._family: tuple[Product, ...] = ()  # of the layers that were made with it, which compile together
        product = Product(format=format, n=n, k=k, dtype=dtype, has_bias=has_bias, tensors=_layout(tensors))
        self._place(product, _copies(tensors), torch.device("cpu"))

    @property
    def format(self) -> WeightFormat:
        return self._product.format

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._product.n, self._product.k))

    def dequantize(self) -> Tensor:
        """Return the matrix [out_features, in_features] that the layer multiplies by. The host computes it."""
        return dequantize(self._product, self._stored).to(self.device)

    def extra_repr(self) -> str:
        return f"{self.format.name}, {self.dtype}, {self.device}"

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """torch's own layers also take this as the sign to call a sublayer, and not to read its weights."""
        raise Unsupported(_no_tensor(f"{getattr(function, '__name__', function)} was given"))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name) and name not in ("dtype", "device", "shape"):
            raise _NoSuchAttribute(_no_tensor(f".{name} was asked of"))
        return super().__getattr__(name)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported(_no_tensor("an operator was applied to"))

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __getitem__ = _refuse
    __iter__ = None  # Or Python would iterate with `__getitem__`.

    # Code that is written for a tensor, such as `layer.weight.float()`, must not change the layer.
    to, type, cpu, cuda = map(_on_a_copy, (nn.Module.to, nn.Module.type, nn.Module.cpu, nn.Module.cuda))
    half, bfloat16 = map(_on_a_copy, (nn.Module.half, nn.Module.bfloat16))
    float, double = map(_on_a_copy, (nn.Module.float, nn.Module.double))

    def _place(self, product: Product, stored: list[Tensor], device: torch.device, *, reuse: bool = False) -> None:
        """With `reuse` the GPU's arrays keep their addresses, which captured graphs hold."""
        if product.dtype not in FLOATS:
            raise Unsupported(
                f"a layer's type must be float16 or bfloat16, or on the CPU any wider, got {product.dtype}"
            )
        key, launcher = key_of(product), None
        arrays = stored if device.type == "cpu" else [torch.empty(0, device=device)]
        # A float32 layer may only be passing through, as in model.cuda().half().
        if _launch.is_gpu(device) and product.dtype in _launch.HALVES:
            into = list(self._buffers.values()) if reuse else None
            launcher, arrays = _launch.load_on_gpu(product, stored, device, self._family, into)
        self._product, self._stored, self._key, self._launcher = product, stored, key, launcher
        self.dtype, self.device = product.dtype, device
        # It is one tensor for all tied layers, so that safetensors drops it along with their other tensors.
        self._record = _state.record_of(product.format, product.n, product.k)
        self._buffers.clear()
        for i, array in enumerate(arrays):
            self.register_buffer(f"_array{i}", array, persistent=False)

    def _probe(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Do what `fn` would do to float weights. The stored tensors keep their types, so a cast loses nothing."""
        probe = fn(self._probe())
        if (probe.dtype, probe.device) != (self.dtype, self.device):
            self._place(replace(self._product, dtype=probe.dtype), self._stored, probe.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy repacks for itself. The probe follows `map_location`."""
        return super().__getstate__() | {"_buffers": {}, "_launcher": None, "device": self._probe()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self._product, [tensor.cpu() for tensor in self._stored], state["device"].device)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[prefix + _state.RECORD] = self._record.detach()
        for place, tensor in zip(self._product.tensors, self._stored, strict=True):
            destination[prefix + place.name] = tensor.detach()

    def _read(self, state: Mapping[str, Tensor], prefix: str) -> tuple[Product, dict[str, Tensor]] | None:
        """Return what a state dict has for these weights, if it has any. A built-in format may differ from the old."""
        tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not tensors:
            return None
        n, k = self.shape
        try:
            if _state.RECORD not in tensors:
                raise InvalidArgument(f"{_state.RECORD} is missing")
            format = _state.format_in(tensors.pop(_state.RECORD), n, k, [self.format])
            format._check(tensors, n, k)
            if not isinstance(format, Builtin) and _layout(tensors) != self._product.tensors:
                raise InvalidArgument(f"the tensors must be {self._product.tensors}, got {_layout(tensors)}")
        except InvalidArgument as error:
            raise StateError(f"{prefix.removesuffix('.')}: {error}") from None
        return replace(self._product, format=format, tensors=_layout(tensors)), tensors

    def _load_from_state_dict(
        self,
        state: Mapping[str, Tensor],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing: list[str],
        *_: Any,
    ) -> None:
        if (found := self._read(state, prefix)) is None:
            return missing.extend(prefix + name for name in (_state.RECORD, *(x.name for x in self._product.tensors)))
        product, tensors = found
        assigns = self.device.type == "meta" and metadata.get("assign_to_params_buffers")
        device = next(iter(tensors.values())).device if assigns else self.device
        self._place(product, _copies(tensors), device, reuse=product == self._product and not assigns)


def _layout(tensors: Mapping[str, Tensor]) -> tuple[Stored, ...]:
    return tuple(Stored(name, tuple(tensors[name].shape), tensors[name].dtype) for name in sorted(tensors))


def _copies(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The originals may be changed later, or be a file's pages."""
    return [tensors[x].detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for x in sorted(tensors)]
