"""Timing on the attached GPU, with no framework."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from itertools import pairwise
from statistics import median
from typing import Any

import tvm_ffi

from carver import _device
from carver._device import call, make
from carver._rounding import ceil_div

_MOST_COPIES = 64
_LEAST_CALLS = 12
_REPLAYS = 7
# After about 35 ms of matrix work an H100 lowers its clock, and the kernels timed next would pay for that.
_LONGEST_BURST_MS, _REST_A_BURST = 25, 2
_NON_BLOCKING = 1  # CUstream_flags
_THREAD_LOCAL = 1  # CUstreamCaptureMode


def copies_of(weight_bytes: int, l2_bytes: int) -> int:
    """Taking turns over copies that are three times the L2 keeps the weights out of it."""
    return min(_MOST_COPIES, 3 * l2_bytes // weight_bytes + 2)


def copy_gb_per_s(size: int) -> float:
    """Return what a copy of `size` bytes reads and writes. It is in no graph, where it would be a third slower."""
    with _device.current(0):
        memory = make("cuMemAlloc_v2", c_size_t(2 * size))
        events = [make("cuEventCreate", 0) for _ in range(2 + 2 * _REPLAYS)]
        for event in events:
            call("cuMemcpyDtoDAsync_v2", c_void_p(memory.value + size), memory, c_size_t(size), None)
            call("cuEventRecord", event, None)
        call("cuCtxSynchronize")
        ms = median(make("cuEventElapsedTime", *pair, kind=c_float).value for pair in pairwise(events))
        for event in events:
            call("cuEventDestroy_v2", event)
        call("cuMemFree_v2", memory)
    return float(2 * size / ms / 1e6)


def graph_us(runs: Sequence[Callable[[], Any]]) -> float:
    """Return the median microseconds a call, over replays of a CUDA graph that takes turns over `runs`."""
    calls = enough_calls(runs)
    with _device.current(0):
        call("cuCtxSynchronize")
        stream, start, end = make("cuStreamCreate", _NON_BLOCKING), make("cuEventCreate", 0), make("cuEventCreate", 0)
        graph = _captured(calls, stream)
        replay = make("cuGraphInstantiateWithFlags", graph, c_uint64(0))

        def replay_ms() -> float:
            call("cuEventRecord", start, stream)
            call("cuGraphLaunch", replay, stream)
            call("cuEventRecord", end, stream)
            call("cuEventSynchronize", end)
            return float(make("cuEventElapsedTime", start, end, kind=c_float).value)

        ms = median_of_a_burst(replay_ms)
        call("cuGraphExecDestroy", replay)
        call("cuGraphDestroy", graph)
        call("cuEventDestroy_v2", start)
        call("cuEventDestroy_v2", end)
        call("cuStreamDestroy_v2", stream)
    return ms * 1e3 / len(calls)


def enough_calls(runs: Sequence[Callable[[], Any]]) -> list[Callable[[], Any]]:
    """Repeat them until a graph's own launch counts for little."""
    return [*runs] * ceil_div(_LEAST_CALLS, len(runs))


def median_of_a_burst(replay_ms: Callable[[], float]) -> float:
    """Return the median milliseconds of a few replays, less the first, and then let the GPU rest."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= _REPLAYS and sum(times) < _LONGEST_BURST_MS):
        times.append(replay_ms())
    time.sleep(_REST_A_BURST * sum(times) / 1e3)
    return median(times[1:])


def _captured(calls: Sequence[Callable[[], Any]], stream: c_void_p) -> c_void_p:
    """A capture that is not ended leaves the thread unable to use the GPU."""
    with ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # Freeing a tensor would invalidate the capture.
        call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
        stack.callback(call, "cuStreamEndCapture", stream, byref(graph := c_void_p()))
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream.value):
            for launch in calls:
                launch()
    return graph
