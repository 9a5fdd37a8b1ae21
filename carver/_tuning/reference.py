"""What a function must give: its own formulas in NumPy, summed in float64, or for a chain TVM's build for the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from carver import _tir
from carver._compiled import symbols_of
from carver._rounding import ceil_div
from carver._tir import Buffer, Expr, Var, dtype_of, find, is_integer, numpy_dtype
from carver._tuning.cases import Case, Expected
from carver._tuning.inputs import Inputs
from carver.analysis.chains import ChainMatch
from carver.analysis.layout import Axis
from carver.analysis.match import Match
from carver.analysis.operands import Source
from carver.analysis.outputs import Output
from carver.errors import Unsupported
from carver.policy.search import TYPICAL_EXTENT

# These meet every 16 x 16 tile of up to 4096 tokens and 32768 columns.
_ROWS, _COLUMNS, _BATCHES = 256, 2048, 4
_ELEMENTS_AT_ONCE = 1 << 20
_SEEDS = 8
# The bits of a sum that are sure to be kept. fp8 instructions have about 13.
_EXACT_SUM, _EXACT_FP8_SUM = 2.0**22, 2.0**11


class _ChecksNothing(Unsupported):
    pass


def case_of(found: Match | ChainMatch, count: int) -> Case:
    """Return a call with `count` tokens, or elements of a chain, if that is symbolic."""
    make: Any = _of_chain if isinstance(found, ChainMatch) else _of_product
    try:
        for seed in range(_SEEDS - 1):
            with suppress(_ChecksNothing):  # A few short sums may all be zero by chance.
                return make(found, count, seed)
        return make(found, count, _SEEDS - 1)
    except _tir.NotEvaluable as error:
        raise Unsupported(
            f"the tuner checks each candidate with NumPy, which cannot evaluate {error}; tune the function without "
            "it, and compile will use the result for this one too"
        ) from None


def _of_product(match: Match, count: int, seed: int) -> Case:
    extents = {axis.extent: TYPICAL_EXTENT for axis in (match.m, match.n, match.k)} | {match.tokens.extent: count}
    values, stored = [_value(match.a), _value(match.b)], [output.value for output in match.outputs]
    inputs = Inputs(match.func, extents, seed, [*values, *stored])
    batch, m, n, k = (int(inputs.evaluate(axis.extent)) for axis in (match.batch, match.m, match.n, match.k))
    sample = {
        match.batch.index: 0,
        match.m.index: _some(m, 16)[:, None, None],
        match.n.index: _some(n, 16)[:, None],
        match.k.index: _some(k, 256),
        match.total: 1,
    }
    weights = int(match.problem.b.constant or not match.problem.a.constant)
    groups = list(_groups(match, inputs, batch, m))
    for side, value in enumerate(values):
        read = inputs.buffers_of(value)
        for buffer in read[:1]:
            if not is_integer(buffer) or (side != weights and _are_plain_integers(value)):
                inputs.spread(buffer, is_tokens=side != weights)
        inputs.tame(value, sample, *read[:1])
    for value in stored:
        inputs.tame(value, sample)

    columns = _some(n, max(64, _COLUMNS // len(groups)))
    sums, units = zip(*(_sums(match, inputs, index, rows, columns, k) for index, rows in groups), strict=True)
    total = np.concatenate(sums)
    place = {
        match.batch.index: np.concatenate([np.full(len(rows), index) for index, rows in groups])[:, None],
        match.m.index: np.concatenate([rows for _, rows in groups])[:, None],
        match.n.index: columns,
        match.total: total.astype(np.int64) if is_integer(match.total) else total,
    }
    is_fp8 = all(side.narrow and "float" in side.narrow.element for side in (match.problem.a, match.problem.b))
    exact = is_integer(match.total) or abs(total).max() / min(units) < (_EXACT_FP8_SUM if is_fp8 else _EXACT_SUM)
    written = (1 if match.experts else batch) * m * n
    expected = []
    for output in match.outputs:
        offsets, results = np.broadcast_arrays(
            inputs.offsets(output.buffer, output.indices, place), inputs.evaluate(output.value, place)
        )
        epsilon = 0.0 if exact and _only_scales(output, match.total) else _epsilon(output.value, match.total, exact)
        is_whole = written == prod(inputs.arrays[output.buffer].shape)
        expected.append(_expected(inputs, output.buffer, offsets.ravel(), results.ravel(), epsilon, is_whole))
    return _case(inputs, inputs.buffers_of(values[weights]), expected)


def _value(source: Source) -> Expr:
    return source.value.astype("float32") * source.scale if source.scales and not source.scales.folded else source.value


def _are_plain_integers(value: Expr) -> bool:
    return _are_plain_integers(value.value) if isinstance(value, tirx.Cast) else isinstance(value, _tir.Load)


def _some(extent: int, most: int) -> np.ndarray:
    """Return every index, or else the first, the last and one at random from each of `most` equal parts."""
    if extent <= most:
        return np.arange(extent)
    edges = np.arange(most + 1) * extent // most
    return np.unique([0, extent - 1, *np.random.default_rng(0).integers(edges[:-1], edges[1:])])


def _groups(match: Match, inputs: Inputs, batch: int, m: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield batches or experts, each with the rows of it that are compared."""
    rows = _some(m, _ROWS)
    if not (experts := match.experts):
        yield from ((int(index), rows) for index in _some(batch, _BATCHES))
        return
    for buffer in inputs.buffers_of(experts.edge):
        offsets = np.sort(inputs.random.integers(0, m + 1, inputs.arrays[buffer].reach))
        offsets[0], offsets[-1] = 0, m
        inputs.settle(buffer, offsets)
    for segment in range(experts.segments):
        first, end = (inputs.evaluate(experts.edge, {experts.segment: segment + i}) for i in (0, 1))
        if len(own := rows[(first <= rows) & (rows < end)]):
            yield int(inputs.evaluate(experts.expert, {experts.segment: segment})), own


def _sums(
    match: Match, inputs: Inputs, batch: int, rows: np.ndarray, columns: np.ndarray, k: int
) -> tuple[np.ndarray, float]:
    """Return the sums, and a power of two of which every product is a multiple."""

    def operand(source: Source, axis: Axis, indices: np.ndarray) -> np.ndarray:
        place = {match.batch.index: batch, axis.index: indices[:, None], match.k.index: np.arange(k)}
        return np.broadcast_to(inputs.evaluate(_value(source), place), (len(indices), k)).astype(np.float64)

    a, parts, unit = operand(match.a, match.m, rows), [], np.inf
    for some in np.array_split(columns, min(len(columns), ceil_div(len(columns) * k, _ELEMENTS_AT_ONCE))):
        with np.errstate(all="ignore"):
            parts.append(a @ (b := operand(match.b, match.n, some)).T)
        unit = min(unit, _unit(b[:4]))
    return np.concatenate(parts, 1), unit * _unit(a[:16])


def _unit(values: np.ndarray) -> float:
    """Return the weight of the lowest bit that is set in any of the values."""
    fractions, exponents = np.frexp(values[np.isfinite(values) & (values != 0)])
    bits = (fractions * 2.0**53).astype(np.int64)
    return float(np.ldexp((bits & -bits).astype(np.float64), exponents - 53).min(initial=1.0))


def _only_scales(output: Output, total: Var) -> bool:
    """Whether the epilogue rounds in the same places however it is compiled. Sums may be fused, and calls differ."""
    inexact = find(output.value, (tirx.Add, tirx.Sub, tirx.Div, _tir.Call))
    return all(is_integer(node) or not _tir.uses(node, total) or _tir.branches(node) for node in inexact)


def _epsilon(value: Expr, total: Var, sum_is_exact: bool) -> float:
    """Return the step of the coarsest type that the sum passes through."""
    types = {dtype_of(node) for node in find(value, Expr) if not _tir.is_buffer(node) and _tir.uses(node, total)}
    steps = [float(ml_dtypes.finfo(numpy_dtype(name)).eps) for name in types if "float" in name]
    return max(2.0**-40 if dtype_of(total) == "float64" else 2.0**-16 if sum_is_exact else 2.0**-10, *steps, 0)


def _expected(
    inputs: Inputs, buffer: Buffer, offsets: np.ndarray, values: np.ndarray, epsilon: float, is_whole: bool
) -> Expected:
    sizes, is_float = abs(values.astype(np.float64)), "float" in dtype_of(buffer)
    # Next to an overflow, a rounding may decide whether there is one.
    kept = sizes <= (float(ml_dtypes.finfo(values.dtype).max) / (1 + 4 * epsilon) if is_float else np.inf)
    if not sizes[kept].any():
        raise _ChecksNothing(
            f"on the tuner's inputs {buffer.name!r} holds only zeros, infinities and NaNs, which check nothing; tune "
            "the function without its epilogue, and compile will use the result for this one too"
        )
    typical = float(np.median(sizes[kept & (sizes > 0)]))
    return Expected(
        position=list(map(buffer.same_as, inputs.parameters)).index(True),
        offsets=offsets[kept],
        values=values[kept],
        relative=2 * epsilon,
        absolute=max(4 * epsilon * typical, float(epsilon > 0 and not is_float)),
        # Only a type with infinities cannot overflow to NaN.
        numbers=prod(inputs.arrays[buffer].shape)
        * (is_whole and is_float and values.itemsize > 1 and bool(kept.all())),
    )


def _of_chain(match: ChainMatch, count: int, seed: int) -> Case:
    inputs = Inputs(match.func, {match.count: count}, seed)
    read = [buffer for buffer in inputs.arrays if buffer not in set(match.outputs)]
    for buffer in read:
        inputs.spread(buffer, is_tokens=True)
    if strided := [x.name for x, array in inputs.arrays.items() if not array.is_compact]:
        raise Unsupported(f"the tuner checks only chains with compact buffers, and {strided[0]!r} has strides")
    tensors = {x: tvm.runtime.tensor(array.memory().reshape(array.shape)) for x, array in inputs.arrays.items()}
    on_cpu = tvm.compile(match.func.with_attr("global_symbol", "main"), "llvm")
    on_cpu(*({**inputs.numbers, **tensors}[parameter] for parameter in inputs.parameters))
    types = {dtype_of(store.buffer) for store in find(match.func.body, tirx.BufferStore)}
    epsilon = 2.0**10 * max(float(ml_dtypes.finfo(numpy_dtype(name)).eps) for name in types if "float" in name)
    expected = []
    for buffer in match.outputs:
        offsets = _some(len(values := tensors[buffer].numpy().ravel()), _ROWS * _COLUMNS)
        expected.append(_expected(inputs, buffer, offsets, values[offsets], min(epsilon, 2.0**-7), True))
    return _case(inputs, read, expected)


def _case(inputs: Inputs, weights: Sequence[Buffer], expected: list[Expected]) -> Case:
    arrays = inputs.arrays | {buffer: replace(inputs.arrays[buffer], is_weight=True) for buffer in weights}
    for buffer in (inputs.parameters[output.position] for output in expected):
        poison = np.array([np.nan if "float" in dtype_of(buffer) else -77]).astype(arrays[buffer].pattern.dtype)
        arrays[buffer] = replace(arrays[buffer], pattern=poison.repeat(1 << 12))
    return Case(
        arguments=[{**inputs.numbers, **arrays}[parameter] for parameter in inputs.parameters],
        symbols=[inputs.numbers[symbol] for symbol in symbols_of(inputs.parameters)],
        expected=expected,
    )
