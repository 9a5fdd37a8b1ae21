"""Inputs for any function: small integers and powers of two, wherever its formulas let them be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from math import prod
from typing import Any

import numpy as np
from tvm import tirx

from carver import _tir
from carver._arguments import compact_strides
from carver._compiled import symbols_of
from carver._tir import Buffer, Expr, Load, Var, buffer_of, dtype_of, find, is_buffer, is_integer, numpy_dtype
from carver._tuning.cases import Array

_PERIOD = 65521  # A prime, so that no two tiles hold the same data.
_WIDEST_RANGE = 2.0**10
_MOST_TRIES = 256
# What the bytes of an integer buffer may have to be, since they can stand for 8-bit floats.
_SIGNED_FP8, _POSITIVE_FP8, _E8M0 = (0x00, 0x38, 0x40, 0xB8, 0xC0), (0x38, 0x40), (126, 127)


class Inputs:
    """A value for each parameter of a function. `extents` fixes its symbolic ones: the others are 1."""

    def __init__(
        self, func: tirx.PrimFunc, extents: Mapping[Expr, int], seed: int, formulas: Sequence[Expr] = ()
    ) -> None:
        self.random, self.parameters = np.random.default_rng(seed), list(func.params)
        scalars = [parameter for parameter in self.parameters if not is_buffer(parameter)]
        self.numbers: dict[Var, Any] = dict.fromkeys([*symbols_of(self.parameters), *scalars], 1)
        for extent, wanted in extents.items():
            self._solve(extent, wanted)
        self.arrays = {buffer: self._plain(buffer) for buffer in filter(is_buffer, self.parameters)}
        self._settled: set[Buffer] = set()
        for load in find([func.body, *formulas], Load):
            self._settle_indices(load)

    def evaluate(self, expr: Expr, values: Mapping[Var, Any] | None = None) -> np.ndarray:
        known = {**self.numbers, **(values or {})}

        def leaf(node: Expr) -> Any:
            if not isinstance(node, Load):
                return known[node]
            # Both sides of a condition are evaluated, and the side not taken may be out of bounds.
            pattern = self.arrays[buffer_of(node)].pattern
            return pattern.take(self.offsets(buffer_of(node), node.indices, known) % len(pattern))

        return _tir.evaluate(expr, leaf)

    def offsets(self, buffer: Buffer, indices: Sequence[Expr], values: Mapping[Var, Any]) -> np.ndarray:
        steps = zip(indices, self.arrays[buffer].strides, strict=True)
        return np.asarray(sum(self.evaluate(index, values).astype(np.int64) * step for index, step in steps))

    def settle(self, buffer: Buffer, values: Any) -> None:
        self.arrays[buffer] = replace(self.arrays[buffer], pattern=np.asarray(values).astype(_type(buffer)))
        self._settled.add(buffer)

    def buffers_of(self, formula: Any) -> list[Buffer]:
        """Return the parameters that a formula reads, largest first."""
        read = dict.fromkeys(buffer_of(load) for load in find(formula, Load))
        return sorted((x for x in read if x in self.arrays), key=lambda buffer: -self.arrays[buffer].reach)

    def spread(self, buffer: Buffer, *, is_tokens: bool) -> None:
        """Give the values of an operand both signs, which a scale may not have."""
        if buffer in self._settled:
            return
        is_signed = not dtype_of(buffer).startswith(("uint", "bool", "float8_e8m0"))
        self.settle(buffer, self.random.integers(-2 if is_signed else 1, 3, _PERIOD))
        if is_tokens and is_signed:
            real = self.random.standard_normal(_PERIOD) * (24 if is_integer(buffer) else 1)
            self.arrays[buffer] = replace(self.arrays[buffer], timed_pattern=real.astype(_type(buffer)))

    def tame(self, formula: Expr, sample: Mapping[Var, Any], codes: Buffer | None = None) -> None:
        """Fill a formula's integer buffers as freely as keeps its values finite and of like size."""
        free = [x for x in self.buffers_of(formula) if is_integer(x) and x not in self._settled]
        options = [list(self._fillings(buffer, buffer.same_as(codes))) for buffer in free]
        for patterns in islice(product(*options), _MOST_TRIES):
            for buffer, pattern in zip(free, patterns, strict=True):
                self.settle(buffer, pattern)
            sizes = abs(self.evaluate(formula, sample).astype(np.float64))
            sizes = sizes[sizes != 0]
            if sizes.size and sizes.max() <= _WIDEST_RANGE * min(1, sizes.min()) and sizes.max() * _WIDEST_RANGE >= 1:
                return
        for buffer, fillings in zip(free, options, strict=True):  # Nothing tames it, so cover the most codes.
            self.settle(buffer, fillings[0 if buffer.same_as(codes) else -1])

    def _fillings(self, buffer: Buffer, holds_codes: bool) -> Iterator[np.ndarray]:
        dtype = _type(buffer)
        for choices in (range(256), _SIGNED_FP8) if holds_codes else (range(256), _E8M0, _POSITIVE_FP8):
            yield self.random.choice(choices, _PERIOD * dtype.itemsize).astype(np.uint8).view(dtype)
        yield self.random.integers(1, 3, _PERIOD)

    def _solve(self, extent: Expr, wanted: int) -> None:
        """Raise the last variable of an extent until the extent is at least what is wanted."""
        for var in find(extent, Var)[-1:]:
            counts = np.arange(1, 64 * wanted)
            reached = _tir.evaluate(extent, {**self.numbers, var: counts}.__getitem__)
            self.numbers[var] = int(counts[np.argmax(reached >= wanted)])

    def _plain(self, buffer: Buffer) -> Array:
        shape = [int(self.evaluate(size)) for size in buffer.shape]
        for step, compact in zip(buffer.strides, compact_strides(shape), strict=False):
            if isinstance(step, Var) and self.numbers[step] == 1:
                self.numbers[step] = compact
        strides = [int(self.evaluate(step)) for step in buffer.strides] or compact_strides(shape)
        pattern = self.random.integers(0 if dtype_of(buffer) == "bool" else 1, 3, _PERIOD).astype(_type(buffer))
        return Array(shape=shape, strides=strides, pattern=pattern)

    def _settle_indices(self, load: Load) -> None:
        """Keep what is used as an index within bounds, and make the entries of a small table differ."""
        table = buffer_of(load)
        for index, size in zip(load.indices, table.shape, strict=True):
            if not (inner := self.buffers_of(index)):
                continue
            while isinstance(index, tirx.Cast):
                index = index.value
            if isinstance(index, Load):
                self.settle(buffer_of(index), self.random.integers(0, int(self.evaluate(size)), _PERIOD))
            elif not find(index, (tirx.FloorMod, tirx.Mod, *_tir.SHIFTS_AND_MASKS)):
                for buffer in set(inner) - self._settled:
                    self.settle(buffer, [0])
            if table in self.arrays and len(load.indices) == 1 and not is_integer(table):
                self.settle(table, (np.arange(prod(self.arrays[table].shape)) * 5 % 17 - 8) / 2)


def _type(buffer: Buffer) -> np.dtype:
    return numpy_dtype(dtype_of(buffer))
