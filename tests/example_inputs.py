"""Data for the command line's problems whose tokens have no scales."""

import numpy as np

from carver._examples import _value
from carver._rounding import ceil_div
from carver._tir import numpy_dtype
from carver.formats import _DENSE_TYPES, _TABLE, E8M0


def inputs_of(example, tokens, random):
    """Return A, the constants and W in float64: small integers and powers of two, so that every sum is exact."""

    def small(rows, dtype):
        return random.integers(0 if "uint" in dtype else -2, 3, (rows, example.k), np.int8).astype(numpy_dtype(dtype))

    a, b, table = example.tokens, example.weights, np.arange(16) * 5 % 23 - 11.0
    assert a.is_plain
    if b.element in _DENSE_TYPES:
        values = (stored := small(example.n, b.element)).astype(np.float64)
    else:
        shifts = range(0, 32 - b.bits + 1, b.bits)
        stored = random.integers(0, 2**32, (example.n, ceil_div(example.k, len(shifts))), np.uint32)
        fields = [(stored >> shift & 2**b.bits - 1).astype(np.int16) for shift in shifts]
        codes = np.stack(fields, -1).reshape(example.n, -1)[:, : example.k]
        values = table[codes] if b.element == _TABLE else _value(b, codes, np.float64)
    if b.is_plain:
        return small(tokens, a.element), [stored], values
    group, (scale_type, wide, final) = b.group or example.k, example._types(b)
    powers = random.integers(-3, 0, (ceil_div(example.n, b.rows), ceil_div(example.k, group)))
    zeros = random.integers(0, 3, powers.shape) * b.zero
    index = (random.permutation(example.k) if b.indexed else np.arange(example.k)) // group
    spread = np.ix_(np.arange(example.n) // b.rows, index)
    arrays = {
        "Q": stored,
        "S": (powers + 127).astype(np.uint8) if scale_type == E8M0 else (2.0**powers).astype(numpy_dtype(scale_type)),
        "Z": zeros.astype(numpy_dtype(wide)),
        "G": index.astype(np.int32),
        "T": table.astype(numpy_dtype(final)),
    }
    weights = (values - zeros[spread]) * (2.0**powers)[spread]
    return small(tokens, a.element), [arrays[name] for name in example.constants], weights
