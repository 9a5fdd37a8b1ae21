"""The ready kernels on small integers and power-of-two scales, against float64."""

import pytest
import torch
from tile_forms import E4M3, E8M0, FORMS, FP4, TUTORIAL, problem

import carver
import carver.tilelang

pytestmark = pytest.mark.gpu

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def integers(low, high, *shape):
    return torch.randint(low, high, shape, device="cuda")


def spread(values, rows, k, row_share, group):
    return values.double().repeat_interleave(row_share, 0).repeat_interleave(group, 1)[:rows, :k]


def pack(codes, bits):
    per_byte = 8 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[1] % per_byte)).unflatten(1, (-1, per_byte))
    return (fields << bits * torch.arange(per_byte, device="cuda")).sum(2).to(torch.uint8)


def elements(operand, rows, k):
    """Return the tensor of an operand that needs no decoding, its scales if any, and their product."""
    values, scales = integers(-2, 3, rows, k), operand.scales
    if operand.dtype == FP4:
        tensor = pack(2 * values.abs() + 8 * (values < 0), 4).view(torch.float4_e2m1fn_x2)
    else:
        tensor = values.to(getattr(torch, operand.dtype))
    if scales is None:
        return tensor, [], values.double()
    powers = integers(-2, 1, -(-rows // scales.rows), -(-k // scales.group_size))
    stored = (powers + 127).to(torch.uint8) if scales.dtype == E8M0 else (2.0**powers).to(getattr(torch, scales.dtype))
    stored = stored.view(torch.uint8) if operand.dtype == FP4 else stored
    return tensor, [stored], values * spread(2.0**powers, rows, k, scales.rows, scales.group_size)


def codes_of(operand, n, k, offset=0, signed=False):
    format, dtype, table = operand.format, getattr(torch, operand.dtype), []
    codes = integers(0, 2**format.bits, n, k)
    if format.decoder == "integer":
        values = codes - 2**format.bits * (signed & (codes >= 2 ** (format.bits - 1))) - offset
    elif format.decoder == E4M3:
        values = integers(-14, 15, n, k) / 4
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8).long()
    else:
        listed = torch.tensor([*E2M1, *(-value for value in E2M1)], device="cuda")
        table = [listed.flip(0).to(dtype)] * (format.decoder == "table")
        values = (table[0] if table else listed)[codes]
    groups = -(-k // format.group_size)
    scales, zeros = 2.0 ** integers(-3, 0, n, groups), integers(0, 16, n, groups)
    values = values - spread(zeros, n, k, 1, format.group_size) * (format.group_values == 2)
    values = values * spread(scales, n, k, 1, format.group_size) if format.group_values else values
    return (
        pack(codes, 1 << (format.bits - 1).bit_length()),
        [scales.to(dtype), zeros.to(dtype)][: format.group_values] + table,
        values,
    )


def check(form, m, n, k, config=None, *, symbolic=False, **codes):
    torch.manual_seed(0)
    a, b, out_dtype = FORMS[form]
    try:
        kernel = carver.tilelang.compile(problem(form, None if symbolic else m, n, k), "auto", config, **codes)
    except carver.Unsupported as refusal:
        if "no matrix instruction" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    tokens, a_scales, a_values = elements(a, m, k)
    weights, b_scales, b_values = codes_of(b, n, k, **codes) if b.format else elements(b, n, k)
    # A row on either side shows a write out of bounds.
    padded = torch.full((m + 16, n), 77, device="cuda", dtype=getattr(torch, out_dtype))
    expected = padded.clone()
    expected[8:-8] = a_values @ b_values.T
    kernel(tokens, weights, *a_scales, *b_scales, out=padded[8:-8])
    assert torch.equal(padded, expected)
    assert torch.equal(kernel(tokens, weights, *a_scales, *b_scales), expected[8:-8])


@pytest.mark.parametrize("shape", [(17, 200, 2080), (1009, 1000, 1056)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_exact_on_ragged_extents(form, shape):
    check(form, *shape)


@pytest.mark.parametrize(
    ("form", "m", "n", "k"),
    [
        ("fp16", 1, 1001, 1001),
        ("bf16", 300, 5025, 1000),
        ("fp16", 64, 64, 24),
        ("int8", 33, 77, 18),
        ("w4", 1, 1001, 1001),
        ("w4 zeros", 100, 77, 1000),
        ("fp8 blocks", 130, 257, 200),
    ],
)
def test_rows_need_no_alignment(form, m, n, k):
    check(form, m, n, k)


@pytest.mark.parametrize(("form", "codes"), [("w4", {"offset": 8}), ("w4", {"signed": True}), ("w8", {"signed": True})])
def test_codes_have_an_offset_or_a_sign(form, codes):
    check(form, 16, 4096, 4096, **codes)


@pytest.mark.parametrize("form", ["fp16", "w4", "fp8 blocks"])
def test_the_token_count_may_be_symbolic(form):
    check(form, 100, 1000, 1024, symbolic=True)


@pytest.mark.parametrize("form", ["fp16", "int8", "w4"])
def test_a_part_of_k_may_lie_wholly_past_its_end(form):
    check(
        form,
        20,
        300,
        1056,
        {"block_M": 32, "block_N": 64, "block_K": 128, "num_stages": 2, "threads": 128, "split_k": 8},
    )


@pytest.mark.parametrize("place", range(1, 5))
@pytest.mark.parametrize(("form", "m"), [("fp16", 370), ("w4", 16), ("w4", 1009), ("fp8 blocks", 370)])
def test_the_later_configs_are_exact_too(form, m, place):
    check(form, m, 12280, 1024, carver.tilelang.configs(problem(form, m, 12280, 1024), "auto")[2 * place - 1])


@pytest.mark.parametrize(("form", "tile"), [("w4", (16, 128, 128, 3, 128)), ("fp16", (192, 192, 64, 4, 384))])
def test_one_warpgroup_may_hold_two_tiles_of_weights_and_a_block_three_warpgroups(form, tile):
    check(
        form, 200, 1000, 1056, dict(zip(("block_M", "block_N", "block_K", "num_stages", "threads"), tile, strict=True))
    )


@pytest.mark.parametrize(
    ("m", "n", "k"), [(16, 4096, 14336), (16, 14336, 4096), (128, 4096, 4096), (1024, 4096, 4096)], ids=str
)
@pytest.mark.parametrize("form", ["fp16", "w4", "w4 zeros", "w8", "fp8 blocks"])
def test_every_launch_is_exact(form, m, n, k):
    """A slot that is refilled before its last loads are over spoils only some launches."""
    torch.manual_seed(0)
    a, b, _ = FORMS[form]
    kernel = carver.tilelang.compile(problem(form, m, n, k), "auto")
    tokens, a_scales, _ = elements(a, m, k)
    weights, b_scales, _ = codes_of(b, n, k) if b.format else elements(b, n, k)
    first, wrong = kernel(tokens, weights, *a_scales, *b_scales), 0
    flush = torch.zeros(1 << 27, dtype=torch.uint8, device="cuda")
    for _ in range(500):
        flush.zero_()  # The loads then miss the L2, and wait longest.
        wrong += (kernel(tokens, weights, *a_scales, *b_scales) != first).any()
    assert wrong == 0


def test_the_tutorial_runs(capsys):
    TUTORIAL["run"]()
    assert capsys.readouterr().out.count(": exact") == 3
