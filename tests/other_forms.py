"""Small products in formats that workloads.py lacks, each as its own users would state it."""

import numpy as np
from forms import Case, field, integers, pack, placeholders, powers_of_two
from tvm import te, tirx

M, N, K = 3, 24, 256
A = integers((M, K), "float16", 0)
CODES = integers((N, K), "int64", 1, 0, 16)
SCALES = powers_of_two((N, K // 32), "float16", 2)
BYTES = np.random.default_rng(5).integers(0, 256, (N, K), np.uint8)
NIBBLES = pack(CODES, "uint8")
WEIGHTS = (CODES - 8) * SCALES.repeat(32, 1).astype(float)
ZERO = tirx.const(0, "float16")


def i32(value):
    return value.astype("int32")


def f16(value):
    return value.astype("float16")


def f32(value):
    return value.astype("float32")


def nibble(words, j, r):
    return field(i32(words[j, r // 2]), r % 2)


def int4(words, scales, j, r):
    return f16(nibble(words, j, r) - 8) * scales[j, r // 32]


def product(term, expected, epilogue=None, **arrays):
    """The sum over r of `term(*tensors, i, j, r)`. The arrays whose names start with A are not constants."""
    tensors, r = placeholders(**arrays), te.reduce_axis((0, K))
    sums = te.compute((M, N), lambda i, j: te.sum(term(*tensors, i, j, r), r))
    out = te.compute((M, N), lambda i, j: epilogue(sums[i, j])) if epilogue else sums
    constants = tuple(name for name in arrays if not name.startswith("A"))
    return Case(te.create_prim_func([*tensors, out]), [*arrays.values()], expected.astype(str(out.dtype)), constants)


def linear(weight, values, **arrays):
    def term(a, *rest):
        *tensors, i, j, r = rest
        return f32(a[i, r]) * f32(weight(*tensors, j, r))

    return product(term, A.astype(float) @ values.T, A=A, **arrays)


def bit_stream(codes, bits, storage="uint8"):
    digits = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    return np.packbits(digits.astype(np.uint8), -1, bitorder="little").view(storage)


def three_bits_with_activation_order():
    groups = np.random.default_rng(8).permutation(K).astype(np.int32) // 32

    def weight(q, s, g, j, r):
        word, place = r * 3 // 32, r * 3 % 32
        low = q[j, word] >> place.astype("uint32")
        both = tirx.if_then_else(place > 29, low | q[j, word + 1] << (32 - place).astype("uint32"), low)
        return f16((i32(both) & 7) - 4) * s[j, g[r]]

    values = ((CODES & 7) - 4) * SCALES[:, groups]
    return linear(weight, values, Q=bit_stream(CODES & 7, 3, "uint32"), S=SCALES, G=groups)


def padded_bit_planes():
    def weight(q, j, r):
        value = sum(f16(field(q[b, j, r // 32], r % 32, 1)) * 2**b for b in range(4))
        return tirx.if_then_else(j < 19, value, ZERO)

    planes = np.stack([pack(CODES[:19] >> b & 1, "int32", 1) for b in range(4)])
    return linear(weight, CODES * (np.arange(N) < 19)[:, None], Q=planes)
