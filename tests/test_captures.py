"""Nothing may be freed while a CUDA graph is captured, and Python's collector runs at any time."""

import gc
import weakref
from contextlib import nullcontext
from ctypes import c_void_p

import forms
import pytest
from conftest import to_numpy, to_torch
from workloads import FORMS

import carver
from carver import _measure

CASE = forms.matmul(16, forms.dense(64, 128))


def test_a_dropped_kernels_code_stays_until_the_next_compile():
    class Code:
        pass

    kernel = carver.compile(CASE.func, "h100")
    kernel._built = kernel._built._replace(module=lambda: {"main": Code()})
    code, dropped = weakref.ref(kernel._main), weakref.ref(kernel)
    del kernel
    gc.collect()
    assert dropped() is None
    assert code() is not None
    carver.compile(CASE.func, "h100")
    assert code() is None


@pytest.mark.parametrize("fails", [False, True])
def test_the_timer_collects_nothing_in_its_capture_and_always_ends_it(monkeypatch, fails):
    seen = []

    def launch():
        seen.append(("launch", gc.isenabled()))
        if fails:
            raise ZeroDivisionError

    monkeypatch.setattr(_measure, "call", lambda name, *_: seen.append((name, gc.isenabled())))
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        _measure._captured([launch], c_void_p(1))
    assert seen == [("cuStreamBeginCapture_v2", False), ("launch", False), ("cuStreamEndCapture", False)]
    assert gc.isenabled()


@pytest.mark.gpu
def test_a_kernel_that_is_collected_within_a_capture():
    import torch

    kept, dropped = (carver.compile(CASE.func, "auto") for _ in range(2))
    tensors = [to_torch(array) for array in (*CASE.inputs, CASE.poisoned())]
    dropped(*tensors)
    tensors[-1].fill_(torch.nan)
    gc.collect()  # what other tests have left
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del dropped
        gc.collect()
        kept(*tensors)
    graph.replay()
    CASE.check(to_numpy(tensors[-1]))


@pytest.mark.gpu
def test_a_bound_function_that_is_collected_within_a_capture():
    import torch

    case = FORMS["AWQ"](16, 64, 256)
    kernel = carver.compile(case.func, "auto", constants=case.constants)
    tokens, *weights, out = (to_torch(array) for array in (*case.inputs, case.poisoned()))
    kept, dropped = kernel.bind(*weights), kernel.bind(*weights)
    for run in (kept, dropped, dropped):
        run(tokens, out)
    out.fill_(torch.nan)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del dropped, run
        gc.collect()
        kept(tokens, out)
    graph.replay()
    case.check(to_numpy(out))


@pytest.mark.parametrize(
    ("replays_ms", "expected_ms", "rest_ms"),
    [([9, 1, 2, 3, 1, 2, 3, 2], 2, 46), ([12, 10, 8], 9, 60), ([90, 80], 80, 340)],
)
def test_a_burst_ends_before_the_clock_would_fall_and_the_gpu_rests(monkeypatch, replays_ms, expected_ms, rest_ms):
    rests, replays = [], iter([*replays_ms, None])
    monkeypatch.setattr(_measure.time, "sleep", rests.append)
    assert _measure.median_of_a_burst(replays.__next__) == expected_ms
    assert (next(replays), rests) == (None, [rest_ms / 1e3])
