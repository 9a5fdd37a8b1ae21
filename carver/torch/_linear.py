"""The quantized linear layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from carver.errors import InvalidArgument, Unsupported
from carver.problem import _LARGEST_EXTENT
from carver.torch import _operator
from carver.torch._formats import FLOATS, WeightFormat, expect, resolve
from carver.torch._weight import QuantizedWeight, StateError


class Linear(nn.Module):
    """`input @ W.T + bias`, for a matrix W [out_features, in_features] that is stored as `tensors` in `format`.

    On a GPU it runs carver's kernel. On the CPU it dequantizes W at each call, unless within `carver.torch.emulate`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: str | WeightFormat,
        tensors: Mapping[str, Tensor],
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.float16,
        device: Any = "cpu",
    ) -> None:
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if type(size) is not int or not 0 < size <= _LARGEST_EXTENT:
                raise InvalidArgument(f"{name} must be an integer from 1 to {_LARGEST_EXTENT}, got {size!r}")
        if not isinstance(dtype, torch.dtype):
            raise InvalidArgument(f"dtype must be one of torch's, such as torch.float16, got {dtype!r}")
        if bias is not None:
            if not isinstance(bias, Tensor):
                raise InvalidArgument(f"bias must be a tensor or None, got {bias!r}")
            expect("bias", bias, (out_features,), *FLOATS)
        weight = QuantizedWeight(resolve(format), tensors, out_features, in_features, dtype, bias is not None)
        self._assemble(weight, None if bias is None else nn.Parameter(bias.detach().to(dtype, copy=True), False))
        self.to(device)

    @classmethod
    def _of(cls, weight: QuantizedWeight, bias: nn.Parameter | None) -> "Linear":
        (layer := cls.__new__(cls))._assemble(weight, bias)
        return layer

    def _assemble(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__()
        (self.out_features, self.in_features), self.weight = weight.shape, weight
        self.register_parameter("bias", bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, QuantizedWeight):
            raise Unsupported("a quantized layer cannot take a tensor as its weight; set or tie it before you quantize")
        super().__setattr__(name, value)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """With no hook to run, nn.Module's own way to `forward` would add a quarter to Python's time in a call."""
        if (
            not is_dynamo_compiling()
            and len(arguments) == 1
            and not (named or _global_forward_hooks or _global_forward_pre_hooks)
            and not ((own := self.__dict__)["_forward_hooks"] or own["_forward_pre_hooks"])
            and not ("forward" in own or "_compiled_call_impl" in own or type(self).forward is not Linear.forward)
            and (out := _directly(own, arguments[0])) is not None
        ):
            return out
        return super().__call__(*arguments, **named)

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling() and (out := _directly(self.__dict__, input)) is not None:
            return out
        weight, bias = self.weight, self.bias
        if not isinstance(input, Tensor | torch.fx.Proxy):
            raise InvalidArgument(f"the input must be a torch tensor, got {type(input).__name__}")
        if isinstance(input, Tensor) and (input.is_nested or input.layout != torch.strided):
            raise InvalidArgument("the input is nested or sparse, and must be a dense tensor")
        if isinstance(input, Tensor) and input.dtype != weight.dtype and _autocasts(input):
            input = input.to(weight.dtype)
        return _operator.linear(input, list(weight._buffers.values()), bias, weight._key)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *others: Any) -> None:
        """torch loads the bias first, and it must not change if the weights are then refused."""
        if f"{prefix}weight" in state:
            raise StateError(
                f"{prefix}weight is a float matrix and the layer is quantized; load it before you quantize"
            )
        if self.bias is not None:
            self.weight._read(state, f"{prefix}weight.")
        super()._load_from_state_dict(state, prefix, *others)


def _autocasts(x: Tensor) -> bool:
    return x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _directly(layer: dict[str, Any], x: Any) -> Tensor | None:
    """Pass the dispatcher by, unless something needs to see the operator. A module's attributes are slow to find."""
    weight, bias = layer["_modules"]["weight"].__dict__, layer["_parameters"]["bias"]
    if (
        (launcher := weight["_launcher"]) is None
        or type(x) is not Tensor
        or x.dtype is not launcher.dtype
        or ((x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled())
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _get_tracing_state()
    ):
        return None
    return launcher.run(x, weight["_buffers"].values(), bias)
