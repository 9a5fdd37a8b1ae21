"""Finding a chain of small contractions: its batch axis, and what each element's outputs are."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf, prod

from tvm import tirx

from carver._chain import Array, Chain
from carver._tir import (
    Analyzer,
    Buffer,
    Expr,
    Load,
    Var,
    bare,
    bits_of,
    buffer_of,
    buffers_of,
    constant,
    dtype_of,
    find,
    parameters_of,
    substitute,
    uses,
)
from carver.analysis.contractions import LONGEST_AXIS, Sums
from carver.analysis.definitions import Definitions, definitions_of
from carver.analysis.limits import may_hold_a_sum
from carver.analysis.steps import NotAChain, Steps
from carver.problem import Operand

LIMITS = (
    f"which has only float64 sums of at most {LONGEST_AXIS} terms along an axis, "
    "constant sizes but for one batch axis, and no element that reads another's results"
)
_MOST_COMPONENTS = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainMatch:
    func: tirx.PrimFunc
    problem: Chain
    count: Expr  # of the elements
    steps: Steps
    outputs: tuple[Buffer, ...]


def in_float64(func: tirx.PrimFunc) -> bool:
    return any(dtype_of(store.buffer) == "float64" for store in find(func.body, tirx.BufferStore))


def match_chain(func: tirx.PrimFunc) -> ChainMatch | None:
    """Return `func` as a chain of float64 contractions, or None if it is anything else."""
    if not may_hold_a_sum(func) or not in_float64(func) or (definitions := definitions_of(func)) is None:
        return None
    outputs = [parameter for parameter in parameters_of(func) if parameter in definitions]
    summed = {constant(block.extents[var]) for block, _ in definitions.values() for var in block.reduced}
    for batch in sorted(_batch_axes(definitions, outputs), key=partial(_element_count_first, summed)):
        with suppress(NotAChain):
            return _chain(func, definitions, outputs, batch)
    return None


def _batch_axes(definitions: Definitions, outputs: list[Buffer]) -> Iterator[dict[Buffer, int]]:
    """Yield each way to give the buffers a batch axis, along which no element reads another's values."""
    analyzer = Analyzer()
    for count in dict.fromkeys(outputs[0].shape if outputs else ()):
        choices = [[i for i, size in enumerate(out.shape) if analyzer.can_prove(size == count)] for out in outputs]
        for rank in range(max(map(len, choices)) * all(choices)):
            start = {out: axes[min(rank, len(axes) - 1)] for out, axes in zip(outputs, choices, strict=True)}
            if batch := _traced(definitions, start):
                yield batch


def _traced(definitions: Definitions, outputs: dict[Buffer, int]) -> dict[Buffer, int] | None:
    """Follow the outputs' axes back to the parameters. What all elements share has none, and is left out."""
    axes: dict[Buffer, int | None] = dict(outputs)
    for buffer, (block, value) in reversed(list(definitions.items())):
        if buffer not in axes:
            continue
        assert block.store is not None
        index = None if (axis := axes[buffer]) is None else block.store.indices[axis]
        for load in find(value, Load):
            places = [i for i, x in enumerate(load.indices) if isinstance(index, Var) and uses(x, index)]
            if len(places) != 1 or not bare(load.indices[places[0]]).same_as(index):
                if places and buffer_of(load) in definitions:
                    return None
                places = []  # A parameter may be gathered from.
            if axes.setdefault(buffer_of(load), place := next(iter(places), None)) != place:
                return None
    return {buffer: axis for buffer, axis in axes.items() if axis is not None}


def _element_count_first(summed: set[int | None], batch: dict[Buffer, int]) -> tuple[float, ...]:
    """A component axis is independent too, and so is an axis of points that no matrix is applied along.

    The elements are the axis that indexes most data, then one whose length is not that of a sum, then the longest.
    """
    buffer, axis = next(iter(batch.items()))
    data = sum(prod(constant(size) or 1 for size in each.shape) for each in batch)
    count = constant(buffer.shape[axis])
    return (-inf,) if count is None else (-data, count in summed, -count)


def _chain(
    func: tirx.PrimFunc, definitions: Definitions, outputs: list[Buffer], batch: dict[Buffer, int]
) -> ChainMatch:
    steps = Steps()
    sums = Sums({buffer: found for buffer, found in definitions.items() if found[0].reduced}, steps)
    for output in outputs:
        block, value = definitions[output]
        assert block.store is not None
        place, element = tirx.BufferLoad(output, block.store.indices), block.store.indices[batch[output]]
        extents = {var: steps.extent(block.extents[var]) for var in block.at(place.indices) if not var.same_as(element)}
        components = _components(extents)
        for numbers in product(*(range(extents[var]) for var in components)):
            fixed = dict(zip(components, numbers, strict=True))
            fixed |= {element: steps.element} if isinstance(element, Var) else {}
            own, formula = substitute([place, place if block.reduced else value], fixed)
            free = {var: extent for var, extent in extents.items() if var not in fixed}
            steps.output(own, sums.expanded(formula), free)
    if not sums.has_matrix:
        raise NotAChain

    def sizes(result: Array, operand: Array, axis: int) -> tuple[int, int, int]:
        return result.size // result.shape[axis], result.shape[axis], operand.shape[axis]

    arrays = steps.arrays
    m, n, k = max(
        (sizes(arrays[s.result], arrays[s.operand], s.axis) for s in steps.steps if s.operand is not None), key=prod
    )
    count, parameters = outputs[0].shape[batch[outputs[0]]], [p for p in parameters_of(func) if p in batch]
    inputs = buffers_of([value for _, value in definitions.values()]) - set(definitions)
    problem = Chain(
        batch=constant(count),
        m=m,
        n=n,
        k=k,
        a=Operand(dtype="float64"),
        b=Operand(dtype="float64"),
        out_dtype=dtype_of(outputs[-1]),
        buffers=tuple(parameter.name for parameter in parameters_of(func) if parameter in inputs),
        arrays=tuple(steps.arrays),
        steps=tuple(steps.steps),
        element_bytes=sum(
            prod(constant(size) or 1 for i, size in enumerate(p.shape) if i != batch[p]) * bits_of(p) // 8
            for p in parameters
        ),
    )
    return ChainMatch(func=func, problem=problem, count=count, steps=steps, outputs=tuple(outputs))


def _components(extents: dict[Var, int]) -> list[Var]:
    """Return the short axes to unroll, so that one thread has a point's components and reads its factors once."""
    longest = max(extents.values(), default=0)
    found = [
        var
        for position, (var, extent) in enumerate(extents.items())
        if extent <= min(3, longest - 1) or (extent <= 6 and position < len(extents) - 3)
    ]
    return found if prod(extents[var] for var in found) <= _MOST_COMPONENTS else []
