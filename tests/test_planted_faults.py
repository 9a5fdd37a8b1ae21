"""Faults planted in the real templates. The emulator must report each, or at least give a wrong result."""

from dataclasses import replace

import forms
import pytest
from narrow_forms import E4M3, scaled
from test_blackwell import SMALL_B200, emulate, hint_for
from test_kernels import STRUCTURES

from carver.emulator import EmulationError
from carver.intrinsics import emit, tcgen05
from carver.schedules import asynchronous, epilogue, scales, tensor_memory, tma
from carver.schedules.barriers import Barriers

# Each template with the order in which it makes its barriers.
KERNELS = {
    "wgmma": ("full", "empty"),
    "tcgen05": ("landed", "full", "empty", "summed", "stored"),
    "tcgen05 pair": ("landed", "full", "empty", "summed", "stored"),
}


def run(kernel):
    if kernel == "wgmma":
        return emulate(forms.matmul(16, forms.quantized(128, 640)), "h100", STRUCTURES["wgmma"], repack=True)
    case = scaled(16, 768, 640, E4M3)
    hint = hint_for(case, 1 + ("pair" in kernel), block_m=16)
    return emulate(case, SMALL_B200, replace(hint, stages=2, threads=256))


def change_wait(monkeypatch, kernel, name, change):
    made, create, wait = [], Barriers.__init__, Barriers.wait

    def record(self, *arguments):
        create(self, *arguments)
        made.append(self)

    def changed(self, slot, parity):
        if KERNELS[kernel][made.index(self)] != name:
            wait(self, slot, parity)
        elif change:
            wait(self, slot, change(parity))

    monkeypatch.setattr(Barriers, "__init__", record)
    monkeypatch.setattr(Barriers, "wait", changed)


@pytest.mark.parametrize("end", [lambda: None, lambda: epilogue.synchronise_cluster(releasing=False)])
def test_a_block_that_exits_before_its_twins_last_arrival(monkeypatch, end):
    """On a GPU that is a rare launch failure, which a relaxed barrier of the cluster does not prevent."""
    write_back = epilogue.write_back
    monkeypatch.setattr(asynchronous._Ring, "drain", lambda self: None)
    monkeypatch.setattr(epilogue, "write_back", lambda *arguments: (write_back(*arguments), end()))
    with pytest.raises(EmulationError, match="exited"):
        emulate(forms.matmul(16, forms.dense(256, 640)), "h100", replace(STRUCTURES["wgmma"], multicast=True))


@pytest.mark.parametrize(("m", "n"), [(5, 128), (16, 40)], ids=["few tokens", "few weights"])
def test_rows_that_no_copy_writes_and_nobody_clears(monkeypatch, m, n):
    case = forms.matmul(m, forms.dense(n, 640))
    emulate(case, "h100", STRUCTURES["wgmma"])
    monkeypatch.setattr(tma, "clear_missing_rows", lambda *arguments: emit.ptx("fence.proxy.async"))
    with pytest.raises(EmulationError, match="unwritten"):
        emulate(case, "h100", STRUCTURES["wgmma"])


def test_a_copy_into_a_slot_whose_loads_no_fence_has_ended(monkeypatch):
    """On an H100 that spoiled many launches of a kernel whose other warps were busy with cp.async."""
    produce = asynchronous._produce

    def without_fences(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(asynchronous, "ptx", lambda name, *rest: "fence" in name or emit.ptx(name, *rest))
            produce(*arguments)

    monkeypatch.setattr(asynchronous, "_produce", without_fences)
    with pytest.raises(EmulationError, match=r"asynchronous write of .* no proxy fence"):
        run("wgmma")


@pytest.mark.parametrize("kernel", KERNELS)
def test_with_nothing_planted_the_kernel_is_exact(kernel):
    assert run(kernel).hint.instruction.startswith(kernel.split()[0])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["full", "empty"])
@pytest.mark.parametrize("change", [None, lambda parity: 1 - parity], ids=["missing", "wrong phase"])
def test_a_wait_of_the_ring(monkeypatch, kernel, name, change):
    change_wait(monkeypatch, kernel, name, change)
    with pytest.raises(EmulationError, match=r"thread|deadlock"):
        run(kernel)


@pytest.mark.parametrize("kernel", ["tcgen05", "tcgen05 pair"])
@pytest.mark.parametrize("name", ["summed", "stored"], ids=["read before the MMA completes", "overwritten while read"])
def test_a_missing_wait_for_tensor_memory(monkeypatch, kernel, name):
    change_wait(monkeypatch, kernel, name, None)
    with pytest.raises(EmulationError, match=r"tensor memory|deadlock"):
        run(kernel)


@pytest.mark.parametrize("kernel", ["tcgen05", "tcgen05 pair"])
def test_tensor_memory_freed_early(monkeypatch, kernel):
    def finish(self):
        with emit.when(self.warp == 5):
            tcgen05.free(self.row.blocks, self.base, self.config.columns)
        self._synchronise()

    monkeypatch.setattr(tensor_memory._Kernel, "finish", finish)
    with pytest.raises(EmulationError, match="tensor memory"):
        run(kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrong_swizzle(monkeypatch, kernel):
    monkeypatch.setitem(tma._SWIZZLES, 128, 0)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        run(kernel)


@pytest.mark.parametrize("kernel", ["tcgen05", "tcgen05 pair"])
@pytest.mark.parametrize("fault", ["row", "block"])
def test_a_wrong_scale_index(monkeypatch, kernel, fault):
    if fault == "row":
        monkeypatch.setattr(scales, "row_of_word", lambda index: index % 128)
    else:
        homes = tensor_memory._Kernel._homes
        stuck = lambda *arguments: (right := homes(*arguments)) | {"b_scales": lambda i, j: right["b_scales"](i, j * 0)}  # noqa: E731
        monkeypatch.setattr(tensor_memory._Kernel, "_homes", stuck)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        run(kernel)
