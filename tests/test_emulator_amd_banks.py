"""The emulator's count of LDS bank conflicts, against patterns worked out by hand."""

import numpy as np
import pytest
from emulator_amd_kernels import WAVES, emulate, lds, load, pure, store
from emulator_kernels import when
from tvm import tirx
from tvm.tirx.script import builder as T

SIZE = 16384


def reads_of(gpu, body):
    def emit(lane, out):
        shared = lds(SIZE)
        with T.serial(SIZE // 16 // WAVES[gpu]) as step:
            store(shared[(step * WAVES[gpu] + lane) * 16], tirx.Broadcast(T.uint32(0), 4))
        body(lane, shared, out)

    reads = []
    emulate(emit, gpu, np.zeros((WAVES[gpu], 16), np.uint8), lds_reads=reads)
    return reads


def read(lane, element, out, size):
    store(out[lane, 0], load(element, "uint16", size // 2))


@pytest.mark.parametrize(
    ("gpu", "size", "pitch", "extra"),
    [
        *[(gpu, size, size, 0) for gpu in WAVES for size in (4, 16)],
        ("gfx942", 4, 0, 0),  # a broadcast
        ("gfx942", 4, 128, 2 * 31),  # 2 phases of 32 lanes, all in one bank
        ("gfx942", 8, 16, 4 * 1),
        ("gfx942", 16, 128, 8 * 7),
        ("gfx942", 16, 144, 0),
        ("gfx950", 4, 128, 31),  # 64 lanes in two banks
        ("gfx950", 8, 256, 2 * 31),
        ("gfx950", 16, 128, 4 * 7),
        ("gfx1201", 8, 128, 2 * 15),
        ("gfx1201", 16, 64, 4 * 3),
        ("gfx1250", 16, 256, 2 * 15),
    ],
)
def test_strided_reads_conflict(gpu, size, pitch, extra):
    reads = reads_of(gpu, lambda lane, shared, out: read(lane, shared[lane * pitch], out, size))
    assert [(read.lane_bytes, read.extra_cycles) for read in reads] == [(size, extra)]


@pytest.mark.parametrize(
    ("gpu", "pair", "extra"),
    [
        ("gfx942", (0, 23), 1),
        ("gfx942", (0, 4), 0),
        ("gfx942", (44, 57), 1),
        ("gfx950", (3, 12), 1),
        ("gfx950", (36, 63), 1),
        ("gfx950", (0, 8), 0),
        ("gfx950", (0, 32), 0),
        ("gfx1201", (0, 7), 1),
        ("gfx1201", (0, 20), 0),
    ],
)
def test_two_lanes_in_one_bank_conflict_only_if_they_are_served_together(gpu, pair, extra):
    def body(lane, shared, out):
        with when((lane == pair[0]) | (lane == pair[1])):
            read(lane, shared[lane * 256], out, 16)

    assert [read.extra_cycles for read in reads_of(gpu, body)] == [extra]


def test_reads_after_the_last_matrix_instruction_are_the_epilogue():
    def body(lane, shared, out):
        for pitch in (8, 16):
            halves, zeros = load(shared[lane * pitch], "float16", 4), tirx.Broadcast(T.float32(0), 4)
            store(out[lane, 0], pure("float32x4", "amdgcn.mfma.f32.16x16x16f16", halves, halves, zeros, 0, 0, 0))
        T.buffer_store(out, shared[lane * 8], [lane, 0])

    reads = [(read.lane_bytes, read.extra_cycles, read.in_main_loop) for read in reads_of("gfx942", body)]
    assert reads == [(8, 0, True), (8, 4, True), (1, 2, False)]
