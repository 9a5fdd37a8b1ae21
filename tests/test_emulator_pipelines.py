"""Whole GEMMs in the emulator: exact when they are right, and reported in any order of warps when they are not."""

from functools import partial

import numpy as np
import pytest
from emulator_kernels import emulate, poisoned, ring_gemm, small_integers, staged_gemm

from carver.emulator import EmulationError

SEEDS = range(3)


def ring(m=64, n=32, k=384, dtype="float16", seed=0, **options):
    a, b = small_integers((m, k), dtype, 1), small_integers((n, k), dtype, 2)
    out = emulate(partial(ring_gemm, **options), seed=seed, A=a, B=b, Out=poisoned((m, n)))
    return out, a.astype(float) @ b.astype(float).T


def staged(dtype="float16", seed=0, **options):
    a, b = small_integers((40, 80), dtype, 1), small_integers((80, 16), dtype, 2)
    out = emulate(partial(staged_gemm, **options), seed=seed, A=a, B=b, Out=poisoned((40, 16)))
    return out, a.astype(float) @ b.astype(float)


@pytest.mark.parametrize(("span", "dtype"), [(32, "float16"), (64, "bfloat16"), (128, "float16"), (128, "bfloat16")])
def test_a_ring_of_tma_and_wgmma_is_exact_on_ragged_shapes(span, dtype):
    np.testing.assert_array_equal(*ring(70, 45, 328, dtype, span=span, stages=3, seed=span))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("no full wait", r"(race: read of|read of unwritten) byte \d+ of shared buffer pool"),
        ("no empty wait", r"thread 128: race: write of byte \d+ of shared buffer pool"),
        ("inverted phase", r"read of unwritten|race: read|deadlock"),
        ("stuck phase", r"race: (read|write) of byte \d+ of shared buffer pool|deadlock"),
        ("stage released early", r"thread 128: race: write of .* pool, read in a wgmma by warpgroup 0"),
        ("too few bytes", r"race: read of .* written in a bulk copy by warp 4"),
        ("too many bytes", r"deadlock:\n.* thread 0 waits for phase 0 of the mbarrier .* 0 of 1 arrivals and 16 bytes"),
        ("no barrier after init", r"race: use of the mbarrier|nothing has initialised it"),
        ("accumulator read early", r"race: read of byte 0 of local buffer accumulator, written in a wgmma"),
        ("fragment overwritten", r"race: write of byte 4 of local buffer fragment, read in a wgmma"),
        ("accumulator not zeroed", r"read of unwritten byte 0 of local buffer accumulator"),
        ("no wgmma fence", r"no wgmma.fence"),
    ],
)
def test_a_fault_in_the_ring_is_reported(fault, report, seed):
    with pytest.raises(EmulationError, match=report):
        ring(fault=fault, seed=seed)


def test_a_wrong_swizzle_gives_wrong_sums():
    out, expected = ring(fault="wrong swizzle")
    assert (out != expected).mean() > 0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("seed", SEEDS)
def test_cp_async_and_mma_are_exact(dtype, seed):
    np.testing.assert_array_equal(*staged(dtype, seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("waits for too few groups", r"race: read of .* pool, written in a cp.async"),
        ("no barrier before reading", r"race: read of|read of unwritten"),
        ("no barrier before overwriting", r"race: (read|write) of byte \d+ of shared buffer pool"),
        ("no zero fill", r"block \(1, 0, 0\), thread (16|32): out-of-bounds read of 16 bytes at .* global buffer A"),
    ],
)
def test_a_fault_in_the_staged_copies_is_reported(fault, report, seed):
    with pytest.raises(EmulationError, match=report):
        staged(fault=fault, seed=seed)
