"""GGUF's formats: blocks of 32 weights that each begin with their float16 scale."""

import numpy as np
from forms import Case, field, integers, placeholders, powers_of_two
from other_forms import bit_stream, f16, f32, i32
from tvm import te, tirx

BLOCK = 32


def _codes(n, k):
    return integers((n, k // BLOCK, BLOCK), "uint8", 1, 0, 16)


def _nibbles(codes):
    """The low four bits of codes i and i + 16 share a byte."""
    return codes[..., :16] & 15 | (codes[..., 16:] & 15) << 4


def _nibble(blocks, j, r, first_byte=2):
    return field(i32(blocks[j, r // BLOCK, first_byte + r % 16]), r % BLOCK // 16)


def _product(m, value, values, fields, rounded=True, out="float16", **others):
    """`value(blocks, *others, j, r)` is a weight before its scale, and `values` are all of them."""
    n, k = len(values), values[0].size
    tokens, scales = integers((m, k), "float16", 0), powers_of_two((n, k // BLOCK, 1), "float16", 2)
    constants = {"B": np.concatenate([scales.view(np.uint8), *fields], -1), **others}
    (a, blocks, *rest), r = placeholders(A=tokens, **constants), te.reduce_axis((0, k))

    def weight(j):
        scale = (i32(blocks[j, r // BLOCK, 0]) | i32(blocks[j, r // BLOCK, 1]) << 8).astype("uint16")
        product = f32(tirx.reinterpret("float16", scale)) * f32(value(blocks, *rest, j, r))
        return f32(f16(product)) if rounded else product

    sums = te.compute((m, n), lambda i, j: te.sum(f32(a[i, r]) * weight(j), r))
    c = sums if out == "float32" else te.compute((m, n), lambda i, j: sums[i, j].astype(out), name="C")
    expected = (f32(tokens) @ (f32(values) * scales).reshape(n, k).T).astype(out)
    return Case(te.create_prim_func([a, blocks, *rest, c]), [tokens, *constants.values()], expected, (*constants,))


def q4_0(m, n, k):
    codes = _codes(n, k)
    return _product(m, lambda b, j, r: _nibble(b, j, r) - 8, f32(codes) - 8, [_nibbles(codes)])


def q5_0(m, n, k, **options):
    """The fifth bits lie before the others."""
    codes = np.random.default_rng(5).integers(0, 256, (n, k // BLOCK, BLOCK), np.uint8) & 31

    def value(b, j, r):
        return (_nibble(b, j, r, 6) | field(i32(b[j, r // BLOCK, 2 + r % BLOCK // 8]), r % 8, 1) << 4) - 16

    return _product(m, value, f32(codes) - 16, [bit_stream(codes >> 4, 1), _nibbles(codes)], **options)


def iq4_nl(m, n, k, **options):
    table, codes = integers(16, "int8", 7, -128, 127), _codes(n, k)
    return _product(m, lambda b, t, j, r: t[_nibble(b, j, r)], table[codes], [_nibbles(codes)], T=table, **options)


FORMS = {"GGUF Q4_0": q4_0, "GGUF Q5_0": q5_0, "GGUF IQ4_NL": iq4_nl}
