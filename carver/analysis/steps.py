"""A chain's arrays and steps as they are found, with the formulas that the template needs."""

from math import prod
from typing import Literal

from tvm import tirx

from carver._chain import Array, Step
from carver._tir import (
    Buffer,
    Expr,
    Load,
    Var,
    bare,
    buffer_of,
    cast,
    constant,
    dtype_of,
    find,
    rewrite,
    same,
    substitute,
    uses,
    with_indices,
)
from carver.analysis.layout import analyzer_over

Extents = dict[Var, int]

_MOST_VALUES = 1 << 15  # of one array. No shared memory holds more.
_MOST_STEPS = 256
_MOST_AXES = 8


class NotAChain(Exception):
    """The function has a sum or an array that is too large, not of a constant size, or not in float64."""


class Steps:
    """Formulas are in `element` and `axes`: a point of the result, or a row and a column of the matrix.

    They read an array as `buffer[element, ...]`. Every index is in bounds, so a load may be made before its guard.
    """

    def __init__(self) -> None:
        self.element, self.axes = Var("element", "int32"), [Var(f"axis{i}", "int32") for i in range(_MOST_AXES)]
        self.arrays: list[Array] = []
        self.steps: list[Step] = []
        self.numbers: dict[Buffer, int] = {}  # of the array that a buffer stands for
        self.formulas: dict[int, Expr] = {}  # by result
        self.places: dict[int, Load] = {}  # of an input's or an output's point in its parameter
        self._matrices: list[tuple[tuple[int, int], Expr]] = []

    @staticmethod
    def extent(size: Expr) -> int:
        if not (value := constant(size)):
            raise NotAChain
        return value

    def output(self, place: Load, value: Expr, extents: Extents) -> None:
        shape, place = tuple(extents.values()), substitute(place, self._renaming(extents))
        place = with_indices(place, map(bare, place.indices))
        contiguous = (found := self._slice(place)) is not None and found[1] == shape
        result = self._add(self._name(place), shape, "output", contiguous)
        self.places[result] = place
        self._pointwise(result, self._formula(value, extents))

    def contraction(self, matrix: Expr, field: Expr, var: Var, row: Var | None, extents: Extents) -> Load:
        """Return the sum of `matrix * field` over `var`, as a point of an array."""
        operand, order = self._operand(field, extents)
        axis, size = [x.same_as(var) for x in order].index(True), (1 if row is None else extents[row], extents[var])
        formula = self._formula(matrix, {Var("row", "int32") if row is None else row: size[0], var: size[1]})
        self._matrices.append((size, formula))
        number = next(i for i, (sizes, other) in enumerate(self._matrices) if sizes == size and same(other, formula))
        twins = (s.result for s in self.steps if (s.operand, s.axis, s.matrix) == (operand, axis, number))
        if (result := next(twins, None)) is None:
            shape = self.arrays[operand].shape
            result = self._add("sum", (*shape[:axis], size[0], *shape[axis + 1 :]), "temporary")
            reads, own = frozenset(self._reads(formula)), uses(formula, self.element)
            self.steps.append(
                Step(result=result, reads=reads, operand=operand, axis=axis, matrix=number, own_matrix=own)
            )
            self.formulas[result] = formula
        return self._load(result, [*order[:axis], cast("int32", 0) if row is None else row, *order[axis + 1 :]])

    def _operand(self, field: Expr, extents: Extents) -> tuple[int, list[Var]]:
        """Return the array that holds a field, and the variable of each of its axes."""
        # With the axes in the order of what it reads, neighbouring threads read neighbouring values.
        lists = ([var for var in find(list(load.indices), Var) if var in extents] for load in find(field, Load))
        candidates = [var for own in sorted(lists, key=len, reverse=True) for var in own] + find(field, Var)
        own = {var: extents[var] for var in candidates if var in extents}
        shape, formula = tuple(own.values()), self._formula(field, own)
        if isinstance(formula, Load) and self._is_aligned(formula, shape):
            return self.numbers[buffer_of(formula)], list(own)
        for step in (step for step in self.steps if step.operand is None):
            array = self.arrays[step.result]
            if (array.kind, array.shape) == ("temporary", shape) and same(self.formulas[step.result], formula):
                return step.result, list(own)
        self._pointwise(result := self._add("field", shape, "temporary"), formula)
        return result, list(own)

    def _pointwise(self, result: int, formula: Expr) -> None:
        reads, shape = self._reads(formula), self.arrays[result].shape
        aligned = frozenset(i for i, loads in reads.items() if all(self._is_aligned(load, shape) for load in loads))
        others = len({str(load) for load in find(formula, Load) if buffer_of(load) not in self.numbers})
        self.steps.append(Step(result=result, reads=frozenset(reads), aligned=aligned, other_loads=others))
        self.formulas[result] = formula

    def _reads(self, formula: Expr) -> dict[int, list[Load]]:
        reads: dict[int, list[Load]] = {}
        for load in (load for load in find(formula, Load) if buffer_of(load) in self.numbers):
            reads.setdefault(self.numbers[buffer_of(load)], []).append(load)
        return reads

    def _is_aligned(self, load: Load, shape: tuple[int, ...]) -> bool:
        """Whether it reads an array of this shape at the formula's own point."""
        if buffer_of(load) not in self.numbers or self.arrays[self.numbers[buffer_of(load)]].shape != shape:
            return False
        return all(size == 1 or x.same_as(y) for x, y, size in zip(load.indices[1:], self.axes, shape, strict=False))

    def _renaming(self, extents: Extents) -> dict[Var, Expr]:
        if len(extents) > _MOST_AXES:
            raise NotAChain
        return dict(zip(extents, self.axes, strict=False))

    def _formula(self, value: Expr, extents: Extents) -> Expr:
        """Return a value in terms of `axes`, with what it reads of each element's own values as inputs."""
        analyzer = analyzer_over({x: cast("int32", size) for x, size in zip(self.axes, extents.values(), strict=False)})

        def bounded(index: Expr, size: Expr) -> Expr:
            index = bare(index if find(index, Load) else analyzer.simplify(index))
            if index.same_as(self.element) or analyzer.can_prove(tirx.all(index >= 0, index < size)):
                return index
            return tirx.max(tirx.min(index, size - 1), 0)

        def change(load: Load) -> Load:
            load = with_indices(load, map(bounded, load.indices, buffer_of(load).shape))
            if buffer_of(load) in self.numbers or (found := self._slice(load)) is None or not found[1]:
                return load
            place, shape = found
            number = next((i for i, other in self.places.items() if same(other, place)), None)
            if number is None:
                number = self._add(self._name(place), shape, "input", True)
                self.places[number] = place
            return self._load(number, list(load.indices)[-len(shape) :])

        return rewrite(substitute(value, self._renaming(extents)), Load, change)

    def _slice(self, load: Load) -> tuple[Load, tuple[int, ...]] | None:
        """Return the run of one element's values that a load is in, as a point of it and its shape."""
        buffer, indices = buffer_of(load), list(load.indices)
        fixed = [x.same_as(self.element) or constant(x) is not None for x in indices]
        first = [*fixed, False].index(False)
        shape = tuple(constant(size) or 0 for size in list(buffer.shape)[first:])
        if dtype_of(buffer) != "float64" or buffer.strides or not uses(indices[:first], self.element):
            return None
        if not 0 < prod(shape) <= _MOST_VALUES or len(shape) > _MOST_AXES:
            return None
        prefix = [x if constant(x) is None else cast("int32", int(x)) for x in indices[:first]]
        return tirx.BufferLoad(buffer, prefix + self.axes[: len(shape)]), shape

    def _add(
        self, name: str, shape: tuple[int, ...], kind: Literal["input", "temporary", "output"], contiguous: bool = False
    ) -> int:
        if prod(shape) > _MOST_VALUES or len(self.steps) >= _MOST_STEPS:
            raise NotAChain
        self.numbers[tirx.decl_buffer((1, *shape), "float64", f"array{len(self.arrays)}")] = len(self.arrays)
        self.arrays.append(Array(name=name, shape=shape, kind=kind, contiguous=contiguous))
        return len(self.arrays) - 1

    def _load(self, array: int, indices: list[Expr]) -> Load:
        return tirx.BufferLoad(list(self.numbers)[array], [self.element, *indices])

    @staticmethod
    def _name(place: Load) -> str:
        return buffer_of(place).name + "".join(f"[{int(x)}]" for x in place.indices if constant(x) is not None)
