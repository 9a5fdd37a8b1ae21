"""The attached GPU, through CUDA's driver.

The driver is called with ctypes. So the planning install can describe a GPU too, and compute-sanitizer stays quiet:
cuda-bindings probes for entry points that a driver may lack, and each miss is reported as an error.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from carver.errors import Unavailable

_REMEDY = "name a target such as 'h100' to plan or compile without one, and check results with kernel.emulate"
_MAJOR, _MINOR, _SMS = 75, 76, 16  # CUdevice_attribute
_DLPACK_CUDA, _DLPACK_UINT = 2, 1
_RELAXED_CAPTURE = 2  # CUstreamCaptureMode


class Device(NamedTuple):
    product: str
    arch: str
    sms: int


@cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Unavailable(f"no NVIDIA GPU is usable: there is no driver; {_REMEDY}") from None
    if status := library.cuInit(0):
        raise Unavailable(f"no NVIDIA GPU is usable: the driver starts with error {status}; {_REMEDY}")
    return library


def call(name: str, *arguments: Any) -> None:
    """Call the driver. A plain integer is passed as an `int`, so handles and sizes need their ctypes type."""
    if status := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorName(status, byref(text := c_char_p()))
        raise RuntimeError(f"{name} failed with {(text.value or b'error').decode()} ({status})")


def make(name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
    """Call a driver function whose first parameter receives its result."""
    call(name, byref(result := kind()), *arguments)
    return result


@cache
def describe(index: int = 0) -> Device:
    device = make("cuDeviceGet", index, kind=c_int)
    major, minor, sms = (make("cuDeviceGetAttribute", key, device, kind=c_int).value for key in (_MAJOR, _MINOR, _SMS))
    call("cuDeviceGetName", name := ctypes.create_string_buffer(128), len(name), device)
    return Device(name.value.decode(), f"sm_{major}{minor}", sms)


@contextmanager
def current(index: int) -> Iterator[None]:
    """Make a GPU this thread's current one."""
    call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        make("cuCtxPopCurrent_v2")


@cache
def _primary_context(index: int) -> c_void_p:
    return make("cuDevicePrimaryCtxRetain", make("cuDeviceGet", index, kind=c_int))


@contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread free memory while a graph is being captured, which is otherwise an error."""
    call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED_CAPTURE)))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def synchronise(index: int, stream: int) -> None:
    with current(index):
        call("cuStreamSynchronize", c_void_p(stream))


@contextmanager
def scratch(index: int, stream: int, shapes: Sequence[tuple[int, ...]]) -> Iterator[list[Any]]:
    """Yield DLPack capsules of uint32 arrays that live in stream order, so graph capture and other streams are safe."""
    pointers = []
    with current(index):
        try:
            for rows, columns in shapes:
                pointers.append(make("cuMemAllocAsync", c_size_t(4 * rows * columns), c_void_p(stream)))
            pairs = zip(pointers, shapes, strict=True)
            yield [capsule(pointer.value, shape, None, index, (_DLPACK_UINT, 32)) for pointer, shape in pairs]
        finally:
            for pointer in pointers:
                call("cuMemFreeAsync", pointer, c_void_p(stream))


def capsule(
    pointer: int, shape: Sequence[int], strides: Sequence[int] | None, index: int, kind: tuple[int, int]
) -> Any:
    """Return a DLPack capsule that does not own its memory. `kind` is DLPack's code and bits of the element type."""
    import numpy as np  # The planning install has no NumPy, and uses this module only to describe a GPU.

    # NumPy makes and owns the DLPack record and never reads the memory. The record's device follows its pointer.
    steps = strides and tuple(4 * step for step in strides)  # DLPack counts elements, so any type's size will do.
    interface = {"data": (pointer, False), "shape": tuple(shape), "strides": steps, "typestr": "<u4", "version": 3}
    made = np.asarray(SimpleNamespace(__array_interface__=interface)).__dlpack__()
    record_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    record = record_of(made, b"dltensor")
    (ctypes.c_int32 * 2).from_address(record + 8)[:] = [_DLPACK_CUDA, index]
    (ctypes.c_uint8 * 2).from_address(record + 20)[:] = list(kind)
    return made
