"""Scales that TMA brings. It copies lines of 16 bytes, so one tile of them may serve several steps."""

import random
from dataclasses import replace

import pytest
from forms import Case
from operands import Symbolic, multiply, plain
from test_kernels import TMA, hint
from test_persistent import SMALL
from tvm import te
from workloads import BF16, E4M3, F32, FORMS

import carver

SCALED = replace(plain(E4M3, scale=F32, place="sum"), dtype=E4M3)
BLOCKS = replace(SCALED, group_rows=128)
BASE = hint("wgmma_m64n48k32_e4m3_e4m3", 48, 128, 128, 288, stages=3, copied_scales=True, **TMA)


def product(m, n, k, a=SCALED, b=BLOCKS):
    return multiply(a, b, m, n, k, out=BF16)


def transposed(chosen):
    return replace(chosen, block_m=chosen.block_n, block_n=chosen.block_m, transposed=True)


@pytest.mark.parametrize("seed", range(12))
def test_any_groups_with_any_ring(check, seed):
    draw = random.Random(seed)
    groups = [draw.choice([32, 64, 128, 128]) for _ in "ab"]
    k = 512 * draw.choice([1, 2, 3]) - draw.choice([0, 0, 16])
    a = replace(SCALED, group=groups[0], scales_transposed=draw.random() < 0.3)
    b = replace(SCALED, group=groups[1], group_rows=draw.choice([1, 4, 32, 128, 128]))
    block_k, stages = draw.choice([(128, 2), (128, 3), (128, 4), (128, 7), (256, 3), (512, 2)])
    split = {"split_k": min(3, k // block_k)}
    options = draw.choice([{"persistent": True}, {"persistent": True, "multicast": True}, split])
    chosen = replace(BASE, block_k=block_k, stages=stages, shared_weights=draw.random() < 0.5, **options)
    check(product(140, 264, k, a, b), SMALL, hint=transposed(chosen) if draw.random() < 0.6 else chosen)


def test_parts_of_k_within_a_block(check):
    check(product(50, 72, 1536), hint=replace(BASE, block_n=64, block_k=256, warps_k=2, split_k=4))


def test_symbolic_tokens(check):
    check(product(Symbolic(130), 136, 512), hint=transposed(BASE), others=[product(Symbolic(1), 136, 512)])


def test_a_batch(check):
    sides = [
        (replace(x, dtype=F32, place="producer"), shape)
        for x, shape in ((SCALED, (3, 20, 512)), (BLOCKS, (3, 136, 512)))
    ]
    tensors = [side.placeholders(name, shape) for name, (side, shape) in zip("AB", sides, strict=True)]
    x, w = (side.formula(own, shape) for own, (side, shape) in zip(tensors, sides, strict=True))
    r = te.reduce_axis((0, 512))
    c = te.compute((3, 20, 136), lambda batch, i, j: te.sum(x(batch, i, r) * w(batch, j, r), r))
    (a_arrays, a), (b_arrays, b) = (side.data(shape, seed) for seed, (side, shape) in enumerate(sides))
    func = te.create_prim_func([*tensors[0].values(), *tensors[1].values(), c])
    case = Case(func, [*a_arrays, *b_arrays], (a @ b.transpose(0, 2, 1)).astype(F32))
    check(case, SMALL, hint=replace(transposed(BASE), persistent=True))


def test_beside_weights_whose_own_scales_are_repacked(check):
    weights = replace(SCALED, code="offset", bits=4, offset=8, storage="uint32", dtype=F32, place="producer")
    check(product(50, 136, 1024, b=weights), hint=BASE)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (product(64, 128, 640), "16-byte-aligned rows"),
        (product(66, 128, 512, a=replace(SCALED, scales_transposed=True)), "16-byte-aligned rows"),
        (product(64, 128, 512, a=replace(SCALED, scale="float16")), "no float32 matrix"),
        (product(64, 128, 384, a=replace(SCALED, group=96), b=plain(E4M3)), "divide 128"),
        (FORMS["fp8 per tensor"](64, 128, 512), "none of the user's own"),
    ],
    ids=["five groups", "66 tokens a column", "halves", "groups of 96", "no groups"],
)
def test_what_tma_cannot_copy_is_refused(case, reason):
    with pytest.raises(carver.Unsupported, match=reason):
        carver.compile(case.func, "h100", hint=BASE)


@pytest.mark.parametrize(("m", "k", "copies"), [(4096, 4096, True), (4096, 11008, False), (16, 4096, False)])
def test_the_policy_copies_for_large_tiles_where_it_can(m, k, copies):
    (first,) = carver.hints(product(m, 4096, k).func, "h100", top=1)
    assert (first.copied_scales, first.shared_weights) == (copies, m > 16)
