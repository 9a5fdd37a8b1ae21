"""The stored layout of repacked weights. Users keep these arrays, so a version must never change."""

from dataclasses import replace

import forms
import numpy as np
import pytest
from narrow_forms import E2M1, E4M3
from operands import Stored, multiply, plain
from workloads import MXFP8

from carver import emulator, targets
from carver._building import tvm_target
from carver.analysis.match import match
from carver.intrinsics.catalogue import mma_of
from carver.policy import search
from carver.schedules import program, repack


def version_1(codes, scales):
    """The layout that docs/formats.md describes, by reshaping alone."""
    n, k = codes.shape
    # n = (band, half, row); k = (slab, instruction, side, quad, pair). A word's nibbles are (pair, side, half).
    nibbles = codes.reshape(n // 16, 2, 8, k // 64, 4, 2, 4, 2).transpose(0, 3, 2, 6, 4, 7, 5, 1)
    words = forms.pack(nibbles.reshape(n // 16, -1))
    halves = np.ascontiguousarray(scales.reshape(n // 16, 2, 8, -1).transpose(0, 3, 2, 1))
    return [words, halves.view(np.uint32).reshape(n // 16, -1)]


def on_device(plan, arrays):
    results = [np.zeros([int(size) for size in buffer.shape], np.uint32) for buffer in plan.buffers]
    emulator.run(repack.on_device(plan, row := targets._by_name("h100")), tvm_target(row), [*arrays, *results])
    return results


def on_host(plan, arrays):
    return repack.on_host(plan, dict(zip(plan.sources, arrays, strict=True)))


@pytest.mark.parametrize("run", [on_device, on_host])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("n", "k"), [(32, 256), (21, 160)])
@pytest.mark.parametrize("packing", [{}, {"order": forms.INTERLEAVED}, {"twos": True}, {"storage": "int8"}], ids=str)
def test_every_packing_repacks_to_the_same_layout(run, dtype, n, k, packing):
    weights = forms.quantized(n, k, dtype, group=32, **packing)
    scales = weights.arrays[1]
    codes = (weights.values / scales.astype(float).repeat(32, 1) + 8).astype(np.uint8)
    padded = np.pad(codes, [(0, -n % 16), (0, -k % 64)], "edge"), np.pad(scales, [(0, -n % 16), (0, 0)], "edge")
    assert repack.VERSION == 2
    results = run(repack.plan(match(forms.matmul(1, weights).func), mma_of(dtype)), weights.arrays)
    for result, expected in zip(results, version_1(*padded), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def stored(tokens, weights, n, k, target="h100"):
    """Return what the policy's first choice stores for the weights, and the user's own arrays."""
    case = multiply(tokens, weights, 16, n, k, out="float32")
    found, row = match(case.func).with_constants(case.constants), targets._by_name(target)
    plan = program.build(found, search.dispatch(found.problem, row), row).repack
    arrays = dict(zip(case.func.params, case.inputs, strict=False))
    return repack.on_host(plan, arrays), [array for buffer, array in arrays.items() if buffer.name in case.constants]


def in_fragments(codes, bits, per_register, place):
    n, k = codes.shape
    per_word, together = 32 // (bits * per_register), min(4, bits)
    words = np.zeros((n // 16, k // 64 * 32 * bits), np.uint32)
    for lane, register, e in np.ndindex(32, k // (2 * per_register), per_register):
        word, r = divmod(register, per_word)
        column = (word // together * 32 + lane) * together + word % together
        own = codes[8 * (register % 2) + lane // 4 :: 16, per_register * (4 * (register // 2) + lane % 4) + e]
        words[:, column] |= place(own.astype(np.uint32), r, e)
    return words


def e2m1(*signs):
    return lambda code, r, e: (code & 7) << 3 * r + 16 * e | code >> 3 << signs[r] + 16 * e


def unpacked(words, bits):
    return (words.view(np.uint8)[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(len(words), -1)


@pytest.mark.parametrize(
    ("tokens", "weights", "place"),
    [
        ("float16", Stored(bits=2, offset=2), lambda code, r, e: code << 2 * r + 16 * e),
        ("float16", Stored(bits=8, offset=128), lambda code, r, e: code << 8 * (2 * r + e)),
        ("float16", Stored(bits=8, code=E4M3), lambda code, r, e: code << 8 * (2 * r + e)),
        ("float16", Stored(code="table"), lambda code, r, e: code << 4 * (2 * r + e)),
        ("float16", Stored(code=E2M1), e2m1(14, 13, 12, 15)),
        ("bfloat16", Stored(code=E2M1, dtype="bfloat16"), e2m1(14, 12, 15, 13)),
        ("int8", Stored(dtype="int8", scale=None), lambda code, r, e: code << 4 * r + 8 * e),
        (E4M3, Stored(dtype="float32", scale=None), lambda code, r, e: code << 4 * (4 * r + e)),
    ],
    ids=["2-bit", "8-bit", "e4m3", "table", "e2m1 f16", "e2m1 bf16", "for int8", "for e4m3"],
)
def test_the_codes_of_each_decoder(tokens, weights, place):
    (codes, *_), (words, *_) = stored(plain(tokens), weights, 32, 256)
    expected = in_fragments(unpacked(words, weights.bits), weights.bits, 2 if "16" in tokens else 4, place)
    np.testing.assert_array_equal(codes, expected, strict=True)


@pytest.mark.parametrize(("target", "lanes"), [("mi300x", 64), ("mi455x", 32)])
def test_the_codes_for_amd(target, lanes):
    (stored_codes, _), (words, _) = stored(plain("float16"), Stored(), 32, 256, target)
    # n = (band, row); k = (slab, word, group of lanes, register, element). A word's nibbles are (element, register).
    codes = unpacked(words, 4).reshape(2, 16, 4, 128 // lanes, lanes // 16, 4, 2).transpose(0, 2, 4, 1, 3, 6, 5)
    np.testing.assert_array_equal(stored_codes, forms.pack(codes.reshape(2, -1).astype(np.uint8)), strict=True)


def test_a_table_has_the_values_of_each_byte():
    (*_, table), (*_, values) = stored(plain("float16"), Stored(code="table"), 16, 256)
    assert table.view(np.float16).reshape(256, 2).tolist() == [[values[i % 16], values[i // 16]] for i in range(256)]


def test_scales_of_partial_sums_lie_along_n():
    (_, repacked), (_, scales) = stored(plain("bfloat16"), Stored(dtype="float32"), 21, 384)
    np.testing.assert_array_equal(repacked.view(np.float32), np.pad(scales.T, [(0, 0), (0, 11)], "edge"))


def test_rows_are_filled_up_with_zeros():
    (rows,), (weights,) = stored(plain(E4M3), plain(E4M3, transposed=True), 24, 37)
    np.testing.assert_array_equal(rows.view(np.uint8), np.pad(weights.view(np.uint8).T, [(0, 0), (0, 11)]))


def test_scales_for_tcgen05_are_in_chunks():
    (chunks,), (_, scales) = stored(*[replace(MXFP8, dtype="float32")] * 2, 256, 256, "b200")
    # n = (chunk, quarter, row % 32); a row's scales are (chunk, block).
    expected = scales.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(2, -1)
    np.testing.assert_array_equal(chunks.view(np.uint8), expected)
