"""The tuner, the store and the cache on a real GPU."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from importlib import util
from pathlib import Path

import numpy as np
import pytest
import tuning_fakes
import tvm
from example_inputs import inputs_of
from operands import Symbolic
from workloads import FORMS

import carver
from carver import _building
from carver._examples import Example
from carver.schedules import program

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not tvm.cuda(0).exist, reason="needs an NVIDIA GPU")]

EXAMPLE = Example(m=16, n=2048, k=4096, a="float16", b="uint4")
TOP = 8


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    """Give the module its own store and cache. A server starts meanwhile, since that takes seconds."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in ("CARVER_STORE", "CARVER_CACHE"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        if util.find_spec("tornado") is None:
            yield None
            return
        address, keys = stack.enter_context(tuning_fakes.tracker())
        options = ["--tracker", address, "--key", "gpu", "--host", "127.0.0.1", "--port", str(tuning_fakes.free_port())]
        command, root = [sys.executable, "-m", "carver", "serve", *options], Path(carver.__file__).parents[1]
        server = stack.enter_context(subprocess.Popen(command, cwd=root, start_new_session=True))
        stack.callback(os.killpg, server.pid, signal.SIGKILL)
        yield address, keys


@pytest.fixture(scope="module")
def tuned(tracker):
    print(result := carver.tune(EXAMPLE.function(), constants=EXAMPLE.constants, top=TOP))
    return result


def forbid_building(monkeypatch):
    monkeypatch.setattr(program, "build", lambda *_: pytest.fail("it ran a template"))
    monkeypatch.setattr(_building, "build", lambda *_: pytest.fail("it compiled"))


def test_every_candidate_is_correct_and_the_card_is_recorded(tuned):
    assert {trial.status for trial in tuned.trials} - {"duplicate"} == {"correct"}
    assert all(trial.registers > 0 for trial in tuned.trials)
    assert ("NVIDIA" in tuned.card, "CUDA" in tuned.driver) == (True, True)


def test_compile_loads_the_winner_from_the_cache_and_it_is_exact(tuned, monkeypatch):
    forbid_building(monkeypatch)
    kernel = carver.compile(EXAMPLE.function(), "auto", constants=EXAMPLE.constants)
    assert kernel.hint == tuned.hint
    a, constants, weights = inputs_of(EXAMPLE, 16, np.random.default_rng(0))
    expected = (a.astype(np.float64) @ weights.T).astype(a.dtype)
    tensors = [tvm.runtime.tensor(array, tvm.cuda(0)) for array in (a, *constants, np.full_like(expected, np.nan))]
    kernel(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), expected)


def test_a_cached_kernel_with_a_symbolic_workspace(tracker, monkeypatch):
    case = FORMS["int8 x int4 per channel"](Symbolic(21), 64, 72)
    hint = next(x for x in carver.hints(case.func, "auto", constants=case.constants, top=64) if x.prepass)
    for _ in ("cold", "warm"):
        tensors = [tvm.runtime.tensor(array, tvm.cuda(0)) for array in (*case.inputs, case.poisoned())]
        carver.compile(case.func, "auto", constants=case.constants, hint=hint)(*tensors)
        case.check(tensors[-1].numpy())
        forbid_building(monkeypatch)


def test_declared_strides(tracker):
    result = carver.tune(FORMS["A-group, declared strides"](16, 128, 256).func, top=2)
    assert {trial.status for trial in result.trials} - {"duplicate"} == {"correct"}


def test_a_server_on_loopback_measures(tracker, tuned):
    if tracker is None:
        pytest.skip("TVM's tracker needs tornado")
    address, keys = tracker
    tuning_fakes.wait_until(keys, 30)
    print(result := carver.tune(EXAMPLE.function(), constants=EXAMPLE.constants, top=TOP, tracker=address, key="gpu"))
    assert [(x.hint, x.status, x.gpu) for x in result.trials] == [(x.hint, x.status, x.gpu) for x in tuned.trials]
    assert np.isfinite(result.winners[0].final_us)
    assert result.other_processes >= tuned.other_processes
