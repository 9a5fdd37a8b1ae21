"""Checking a call's arguments against a function's parameters, before anything is launched."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import tirx

from carver import _tir
from carver._tir import Var
from carver.errors import InvalidArgument

_DEVICES = {"cuda": "CUDA", "rocm": "ROCm"}


class View(NamedTuple):
    """What is checked of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]  # in elements
    address: int
    device: str


class Parameter:
    """A function's parameter, read once, so that checking a call touches no TIR."""

    def __init__(self, var: Var) -> None:
        self.var, self.name, self.is_buffer = var, var.name, tirx.is_buffer_var(var)
        self.dtype = _tir.dtype_of(var)
        self.bits = _tir.bits_of(var)
        self.shape, self.strides = (
            [size.value if isinstance(size, tirx.IntImm) else size for size in sizes]
            for sizes in ((var.shape, var.strides) if self.is_buffer else ((), ()))
        )


def device_view(name: str, argument: Any) -> View:
    if isinstance(argument, np.ndarray):
        raise InvalidArgument(
            f"{name} is a NumPy array and must be on a CUDA or ROCm device; kernel.emulate takes NumPy"
        )
    if not hasattr(argument, "__dlpack__"):
        raise InvalidArgument(f"{name} must be a DLPack tensor, got {type(argument).__name__}")
    try:
        tensor = tvm_ffi.from_dlpack(argument)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} cannot be read through DLPack: {error}") from None
    return View(tuple(tensor.shape), str(tensor.dtype), tuple(tensor.strides), tensor.data_ptr(), str(tensor.device))


def host_view(name: str, argument: Any) -> View:
    if not isinstance(argument, np.ndarray):
        raise InvalidArgument(f"{name} must be a NumPy array, got {type(argument).__name__}")
    strides = tuple(step // argument.itemsize for step in argument.strides)
    return View(argument.shape, str(argument.dtype), strides, argument.ctypes.data, "cpu")


def check_count(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> None:
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise InvalidArgument(f"expected {len(parameters)} arguments ({names}), got {len(arguments)}")


def check_tensors(
    views: Mapping[Parameter, View], scalars: Mapping[Parameter, Any], outputs: Collection[Parameter]
) -> dict[Var, int]:
    """Check types, shapes, strides and overlaps. Return the value of each symbolic extent."""
    symbols: dict[Var, int] = {}
    for parameter, value in scalars.items():
        if not isinstance(value, Integral if _tir.is_integer(parameter.var) else Real):
            raise InvalidArgument(f"{parameter.name} must be a number of type {parameter.dtype}, got {value!r}")
        symbols[parameter.var] = value  # type: ignore[assignment]
    for parameter, view in views.items():
        if view.dtype != parameter.dtype:
            raise InvalidArgument(f"{parameter.name} must have dtype {parameter.dtype}, got {view.dtype}")
        for size, actual in (
            *zip(parameter.shape, view.shape, strict=False),
            *zip(parameter.strides, view.strides, strict=False),
        ):
            if isinstance(size, Var):
                symbols.setdefault(size, actual)
    for parameter, view in views.items():
        shape = tuple(extent(size, symbols) for size in parameter.shape)
        if view.shape != shape:
            raise InvalidArgument(f"{parameter.name} must have shape {shape}, got {view.shape}")
        _check_strides(parameter, view, symbols)
    spans = {p: (view.address, view.address + reach(p, view)) for p, view in views.items()}
    for output in (parameter for parameter in outputs if parameter in spans):
        for other, (start, end) in spans.items():
            if other is not output and max(start, spans[output][0]) < min(end, spans[output][1]):
                raise InvalidArgument(f"the output {output.name} overlaps {other.name}; give it memory of its own")
    return symbols


def _check_strides(parameter: Parameter, view: View, symbols: Mapping[Var, int]) -> None:
    strides = tuple(extent(step, symbols) for step in parameter.strides or compact_strides(view.shape))
    if 0 in view.shape or all(
        size == 1 or 0 <= step == wanted for size, step, wanted in zip(view.shape, view.strides, strides, strict=True)
    ):
        return
    if parameter.strides:
        raise InvalidArgument(f"{parameter.name} must have strides {strides}, none negative, got {view.strides}")
    raise InvalidArgument(f"{parameter.name} must be contiguous, with row-major strides; pass a compact copy")


def compact_strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def reach(parameter: Parameter, view: View) -> int:
    """Return the bytes from a tensor's first element to just past its last."""
    last = sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    return 0 if 0 in view.shape else (last + 1) * parameter.bits // 8


def check_placement(views: Mapping[Parameter, View], kind: str, device: str | None, alignment: int) -> str | None:
    """Check that the tensors are aligned and on one GPU, which is `device` if that is given. Return that GPU."""
    for parameter, view in views.items():
        if not view.device.startswith(f"{kind}:"):
            raise InvalidArgument(f"{parameter.name} must be on a {_DEVICES[kind]} device, and is on {view.device}")
        if view.device != (device := device or view.device):
            raise InvalidArgument(f"{parameter.name} is on device {view.device} and the other tensors are on {device}")
        if view.address % (needed := max(alignment, parameter.bits // 8)):
            raise InvalidArgument(
                f"{parameter.name} must have {needed}-byte alignment, and its address is {view.address:#x}; pass a copy"
            )
    return device


def extent(size: Any, symbols: Mapping[Var, int]) -> int | str:
    """Return the value of an extent, or its text if the arguments do not fix it."""
    if isinstance(size, int):
        return size
    try:
        return symbols[size] if isinstance(size, Var) else int(_tir.evaluate(size, symbols.__getitem__))
    except KeyError:
        return str(size)
