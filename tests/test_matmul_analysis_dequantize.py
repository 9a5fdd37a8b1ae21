"""Finding the block that dequantizes, by what it computes."""

import forms
import narrow_forms
import pytest
import tvm
from analysis_forms import FULL, GROUPS, blocks_of, gathered_rows, half, indexed_gptq, inlined, names, of, weights
from forms import field
from narrow_forms import E2M1, E4M3, E5M2
from tvm import te, tirx
from tvm.s_tir import Schedule

from carver import matmul_analysis as ma


def scaled_sum(scale_shape, index, dtype=E4M3, combine=lambda total, scale: total * scale):
    a, b, r = te.placeholder((8, 64), dtype), te.placeholder((16, 64), dtype), te.reduce_axis((0, 64))
    scale = te.placeholder(scale_shape, "float32")
    sums = te.compute((8, 16), lambda i, j: te.sum(a[i, r].astype("float32") * b[j, r].astype("float32"), r), "sums")
    scaled = te.compute((8, 16), lambda i, j: combine(sums[i, j], scale[index(i, j)]), "epilogue")
    return te.create_prim_func([a, b, scale, te.compute((8, 16), lambda i, j: half(scaled[i, j]))])


def quantized_tokens():
    m, r = tirx.Var("m", "int64"), te.reduce_axis((0, 64))
    q, s, b = te.placeholder((8, m), "int32"), te.placeholder((m, 2), "float16"), te.placeholder((16, 64), "float16")
    a = te.compute((m, 64), lambda i, k: half(field(q[k // 8, i], k % 8)) * s[i, k // 32], "tokens")
    return te.create_prim_func([q, s, b, te.compute((m, 16), lambda i, j: te.sum(a[i, r] * b[j, r], r))])


def experts():
    q, s = te.placeholder((4, 16, 8), "uint32"), te.placeholder((4, 16, 2), "float16")
    a, starts = te.placeholder((10, 64), "float16"), te.placeholder((5,), "int32")
    w = te.compute((4, 16, 64), lambda e, j, k: half(field(q[e, j, k // 8], k % 8)) * s[e, j, k // 32], "weight")
    e, r = te.reduce_axis((0, 4)), te.reduce_axis((0, 64))

    def term(i, j):
        return tirx.Select(tirx.all(starts[e] <= i, i < starts[e + 1]), a[i, r] * w[e, j, r], tirx.const(0, "float16"))

    return te.create_prim_func([a, q, s, starts, te.compute((10, 16), lambda i, j: te.sum(term(i, j), [e, r]), "sums")])


def sum_of_scaled_sums():
    a, b = te.placeholder((8, 256), E4M3), te.placeholder((128, 256), E4M3)
    sa, sb = te.placeholder((8, 2), "float32"), te.placeholder((1, 2), "float32")
    r, g = te.reduce_axis((0, 128)), te.reduce_axis((0, 2))

    def part(i, j, group):
        return te.sum(a[i, group * 128 + r].astype("float32") * b[j, group * 128 + r].astype("float32"), r)

    parts = te.compute((8, 128, 2), part)
    total = te.compute((8, 128), lambda i, j: te.sum(parts[i, j, g] * sa[i, g] * sb[j // 128, g], g), "total")
    return te.create_prim_func([a, b, sa, sb, total])


def relax_dequantize(dtype):
    specs = {"w": ((16, 64), dtype), "s": ((16,), "float16"), "z": ((16,), "int8" if "int" in dtype else "float16")}
    inputs = [tvm.relax.Var(name, tvm.relax.TensorType(*spec)) for name, spec in specs.items()]
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit(tvm.relax.op.dequantize(*inputs, axis=0, out_dtype="float16")))
    return tvm.relax.transform.LegalizeOps()(builder.get())["dequantize"]


DEQUANTIZES = {
    "q4f16_1": (of(forms.quantized, 16, 128, group=32, offset=7), "weight"),
    "q4f16_0": (of(forms.quantized, 16, 128, group=32, offset=7, transposed=True), "weight"),
    "q3f16_1": (of(forms.quantized, 16, 120, group=40, offset=3, bits=3), "weight"),
    "awq": (of(forms.awq, 16, 128), "scaled"),
    "gptq": (of(forms.gptq, 16, 128), "weight"),
    "gptq with a group index": (indexed_gptq, "weight"),
    **{
        f"bitblas {bits} bits": (of(forms.quantized, 16, 128, storage="int8", bits=min(bits, 4), offset=1), "weight")
        for bits in (1, 2, 4)
    },
    "bitblas 8 bits": (
        lambda: weights(lambda q, s, j, r: half(q[j, r]) * s[j, r // 32], q=((16, 128), "int8"), s=GROUPS),
        "weight",
    ),
    "scale then shift": (of(forms.scale_then_shift, 16, 128), "weight"),
    "lookup": (of(forms.lookup, 16, 128), "weight"),
    "nf4": (
        lambda: weights(
            lambda q, t, s, j, r: s[j, r // 32] * t[field(q[j, r // 2], r % 2).astype("int32")],
            q=((16, 64), "int8"),
            t=((16,), "float16"),
            s=GROUPS,
        ),
        "weight",
    ),
    "two's complement": (of(forms.quantized, 16, 128, twos=True), "weight"),
    "int4 to int8": (
        lambda: weights(
            lambda q, j, r: (q[j, r // 2] << (4 - r % 2 * 4).astype("int8") >> 4).astype("int8"), q=((16, 64), "int8")
        ),
        "weight",
    ),
    "mxfp4": (lambda: narrow_forms.scaled(4, 16, 64, E2M1, producers=True).func, "W"),
    "mxfp8": (lambda: narrow_forms.scaled(4, 16, 64, E4M3, producers=True).func, "W"),
    "nvfp4": (lambda: narrow_forms.scaled(4, 16, 64, E2M1, None, E4M3, 16, producers=True, outer=2).func, "W"),
    "fp8 block scales": (
        lambda: narrow_forms.scaled(4, 16, 256, E4M3, None, "float32", 128, producers=True, typed=True).func,
        "W",
    ),
    "fp8 block scales in the sum": (
        lambda: narrow_forms.scaled(4, 16, 256, E4M3, None, "float32", 128, typed=True).func,
        "sums",
    ),
    "fp8 block scales on partial sums": (sum_of_scaled_sums, "total"),
    "experts in the sum": (lambda: inlined(forms.Case(experts(), [], None)).func, "sums"),
    "int4 in the sum": (lambda: inlined(forms.matmul(4, forms.quantized(16, 256))).func, "sums"),
    "fp8 per tensor": (lambda: scaled_sum((1,), lambda i, j: 0), "epilogue"),
    "fp8 per channel": (lambda: scaled_sum((16,), lambda i, j: j, E5M2), "epilogue"),
    "fp8 per token": (lambda: scaled_sum((8,), lambda i, j: i), "epilogue"),
    "quantized tokens": (quantized_tokens, "tokens"),
    "experts": (experts, "weight"),
    **{f"R.dequantize {t}": (lambda t=t: relax_dequantize(t), "dequantized") for t in ("int8", "uint8", E4M3)},
}


@pytest.mark.parametrize("form", DEQUANTIZES)
def test_every_form_of_dequantize_is_found(form):
    make, name = DEQUANTIZES[form]
    sch = Schedule(make())
    assert names(sch, [ma.get_dequantize_block(sch, blocks_of(sch))]) == [name]


LOOKALIKES = {
    "dense": of(forms.dense, 16, 128),
    "gather of rows": gathered_rows,
    "gather by bytes": lambda: weights(lambda x, at, j, r: x[at[j], r], x=FULL, at=((16,), "uint8")),
    "gather of elements": lambda: weights(
        lambda x, at, j, r: x[at[j, r]], x=((999,), "float16"), at=((16, 128), "uint32")
    ),
    "gather of bytes": lambda: weights(
        lambda x, at, j, r: half(x[at[j], r]), x=((99, 128), "int8"), at=((16,), "uint32")
    ),
    "mask": lambda: weights(lambda x, keep, j, r: x[j, r] * half(keep[j, r]), x=FULL, keep=((16, 128), "uint8")),
    "conversion": lambda: weights(lambda x, j, r: half(x[j, r]), x=((16, 128), "uint8")),
    "wide integers": lambda: weights(lambda x, s, j, r: half(x[j, r]) * s[j, 0], x=((16, 128), "uint32"), s=GROUPS),
    "quantize": lambda: weights(lambda x, s, j, r: (x[j, r] / s[j, r // 32]).astype("int8"), x=FULL, s=GROUPS),
    "scaled halves": lambda: scaled_sum((16,), lambda i, j: j, "float16"),
    "fp8 with a bias": lambda: scaled_sum((16,), lambda i, j: j, combine=lambda total, bias: total + bias),
    "fp8 with a gate": lambda: scaled_sum((8, 16), lambda i, j: (i, j)),
}


@pytest.mark.parametrize("form", LOOKALIKES)
def test_lookalikes_are_no_dequantize(form):
    sch = Schedule(LOOKALIKES[form]())
    assert ma.get_dequantize_block(sch, blocks_of(sch)) is None


def test_a_dequantize_is_found_inside_another_block():
    sch = Schedule(experts())
    outer = sch.blockize(sch.get_loops(sch.get_sblock("weight"))[1])
    assert names(sch, [ma.get_dequantize_block(sch, sch.get_child_blocks(outer))]) == ["weight"]


def test_unrelated_dequantizes_are_found_only_one_at_a_time():
    first, second = forms.gptq(16, 128), forms.lookup(16, 128)
    sch = Schedule(te.create_prim_func([*first.placeholders, *second.placeholders, first.tensor, second.tensor]))
    blocks = blocks_of(sch)
    assert ma.get_dequantize_block(sch, blocks) is None
    assert [ma.get_dequantize_block(sch, [block]) for block in blocks] == list(blocks)
