import gc
import os
import re
import subprocess
import zlib
from functools import cache, partial
from importlib import util
from pathlib import Path
from unittest import mock

import ml_dtypes
import pytest
import tvm

import carver
from carver import _building

# An owner of an AMD GPU names it here, to run the `gpu` tests that are for it.
AMD_GPU = os.environ.get("CARVER_AMD_GPU")

# No test may read or write the user's own, and one that plants a fault in a template must get no cached kernel.
os.environ["CARVER_STORE"] = os.environ["CARVER_CACHE"] = "off"

collect_ignore = ["tilelang"]  # These run in tilelang's environment.


def pytest_collection_modifyitems(items):
    if not tvm.cuda(0).exist and not AMD_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of TVM, torch and the tests' parameters.


def to_torch(array, device="cuda"):
    import torch

    if array.dtype.type.__module__ == "ml_dtypes":
        return to_torch(array.view(f"i{array.itemsize}"), device).view(getattr(torch, array.dtype.name))
    host = torch.from_numpy(array)
    if host.is_contiguous():
        return host.to(device)
    return torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device).copy_(host)


def to_numpy(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def for_this_gpu(target):
    """Return a row with another GPU's features and sizes, whose kernels the attached GPU can run."""
    from dataclasses import replace

    from carver._api import resolve_target

    attached, wanted = resolve_target(AMD_GPU or "auto"), resolve_target(target)
    if not wanted.features <= attached.features:
        pytest.skip(f"{attached.name} lacks features of {target}")
    return replace(wanted, arch=attached.arch, shared_bytes=min(wanted.shared_bytes, attached.shared_bytes))


class BuiltWhenRead:
    def __init__(self, build, *arguments):
        self.built = cache(partial(build, *arguments))

    def __getattr__(self, name):
        return getattr(self.built(), name)


def put_off_on_hopper(build, func, target, name):
    return BuiltWhenRead(build, func, target, name) if target.arch == "sm_90a" else build(func, target, name)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def check(request):
    """Compile a case and compare its result with NumPy's, in the emulator and on a GPU.

    `others` are cases of the same function at other values of its symbolic extents.

    The emulator needs no machine code, which takes a third of the time. So for Hopper, whose kernels the `gpu` tests
    run, a fixed quarter of the emulator's tests make it, and those that read it. With `lazily` only the latter do.
    """
    on_gpu = request.param == "gpu"
    builds = on_gpu or zlib.crc32(request.node.name.encode()) % 4 == 0
    build = _building.build if builds else partial(put_off_on_hopper, _building.build)
    put_off = partial(BuiltWhenRead, _building.build)

    def check(case, target="h100", *, repack=True, others=(), lazily=False, **options):
        constants = case.constants if repack else ()
        target = for_this_gpu(target) if on_gpu else target
        with mock.patch.object(_building, "build", put_off if lazily and not on_gpu else build):
            kernel = carver.compile(case.func, target, constants=constants, **options)
        for each in (case, *others):
            out = each.poisoned()
            if on_gpu:
                tensors = [to_torch(array) for array in (*each.inputs, out)]
                kernel(*tensors)
                out = to_numpy(tensors[-1])
            else:
                kernel.emulate(*each.inputs, out)
            each.check(out)
        return kernel

    return check


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Give the tuner a store of its own, and a compiler and a GPU that follow a script."""
    import tuning_fakes

    from carver._tuning import candidates, remote

    monkeypatch.setenv("CARVER_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("TUNING_SCRIPT", str(tmp_path))
    monkeypatch.setattr(candidates, "BUILDER", "tuning_fakes:Builder")
    monkeypatch.setitem(remote.BENCHES, False, "tuning_fakes:Bench")
    return tuning_fakes.Script()


def disassemble(kernel, folder):
    (cubin := folder / "kernel.cubin").write_bytes(kernel.binary)
    tool = next(
        path
        for root in util.find_spec("nvidia").submodule_search_locations
        for path in Path(root).glob("*/bin/nvdisasm")
    )
    return subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=True).stdout


def check_report(kernel):
    report = kernel._built.report
    assert kernel.spills == 0
    assert set(re.findall(r"(\d+) bytes stack frame|; ScratchSize: (\d+)", report or kernel.assembly)) <= {
        ("0", ""),
        ("", "0"),
    }
    assert "serialized" not in report
    assert "ignored" not in report  # setmaxnreg
