"""Operands whose elements an 8-bit or narrower instruction can read."""

from dataclasses import dataclass

import numpy as np

from carver._tir import Expr, Load, bits_of, dtype_of, find, is_integer
from carver.analysis import fields
from carver.analysis.factors import Factors
from carver.analysis.fields import Field
from carver.analysis.layout import Matrix, Runs, Side, as_matrix, as_runs, without_padding
from carver.analysis.tables import holds, tabulate, values_of, without_widening
from carver.formats import E4M3, E5M2, E8M0, FNUZ, FP4, NARROW_TYPES, Narrow, _type_bits

# Types that an instruction can pair. FNUZ and OCP floats never meet: each is then widened to 16 bits.
_FAMILIES = (("int8", "uint8"), (FP4, "float6_e2m3fn", "float6_e3m2fn", E4M3, E5M2), FNUZ)


@dataclass(frozen=True, kw_only=True, eq=False)
class Elements:
    """Functions of the fused batch, row and k."""

    narrow: Narrow
    value: Expr
    side: Side
    matrix: Matrix | None  # their codes, if those follow k with no gaps
    runs: Runs | None
    ragged: Matrix | None  # those codes, if they are bytes in rows that are not aligned
    nibbles: Field | None
    scale_dtype: str | None  # None if there is no scale, or none of a type that instructions take
    scale_code: Expr | None
    scale_matrix: Matrix | None  # those codes, if they are bytes in rows that are aligned to four

    def code_as(self, dtype: str) -> Expr:
        return fields.encode(self.value, dtype, self.side)


def recognise(a: Factors, b: Factors, *, integers_only: bool) -> list[Elements | None] | None:
    """Return the elements of both operands if they are both integers or both floats, else None."""
    if any(factors.element_values is None for factors in (a, b)):
        return None
    stored = [_read(factors.side.fused(factors.element), factors.side, NARROW_TYPES) for factors in (a, b)]
    for kinds in _FAMILIES[: 1 if integers_only else None]:
        # Other values, such as int4's, are converted to a type of 8 bits.
        types = [
            found[0] if found else next((t for t in kinds[-2:] if holds(t, np.asarray(factors.element_values))), None)
            for factors, found in zip((a, b), stored, strict=True)
        ]
        if set(types) <= set(kinds):
            return [_elements(f, str(dtype), found) for f, dtype, found in zip((a, b), types, stored, strict=True)]
    return None


def _elements(factors: Factors, dtype: str, stored: tuple[str, Expr, int] | None) -> Elements:
    side, value = factors.side, factors.side.fused(factors.element)
    per_word = stored[2] if stored else 0
    inner, condition = without_padding(factors.element)
    # Which loads are plain matrices shows only over the user's own iterators.
    word = find(inner, Load)[-1] if per_word and condition is None else None
    matrix = None if word is None else as_matrix(word, *side, per_element=per_word)
    is_byte = word is not None and bits_of(word) == _type_bits(dtype) == 8
    runs = as_runs(factors.element, side) if matrix is None and dtype_of(value) == dtype != FP4 else None
    nibbles = fields.of_known_values(value, side)
    nibbles = nibbles if nibbles and nibbles.bits <= 4 and nibbles.decoder in ("integer", FP4) else None

    scale_dtype, scale_code, scale_matrix = None, None, None
    if factors.scale is not None and (found := _read(side.fused(factors.scale), side, (E8M0, E4M3))):
        scale_dtype, scale_code, per_word = found
        if per_word == 1 and without_padding(factors.scale)[1] is None:
            scale_matrix = as_matrix(find(factors.scale, Load)[-1], *side, per_element=factors.group_size, alignment=4)
    row_bytes = 0 if matrix is None else matrix.pitch * matrix.element_bytes
    return Elements(
        narrow=Narrow(element=dtype, row_bytes=row_bytes, run_bytes=runs.size if runs else 0, nibbles=bool(nibbles)),
        value=value,
        side=side,
        matrix=matrix,
        runs=runs,
        ragged=as_matrix(word, *side, alignment=1) if is_byte and matrix is None else None,
        nibbles=nibbles,
        scale_dtype=scale_dtype,
        scale_code=scale_code,
        scale_matrix=scale_matrix,
    )


def _read(value: Expr, side: Side, types: tuple[str, ...]) -> tuple[str, Expr, int] | None:
    """Return which of `types` a value is, its code, and how many codes fill a word in order (0 if they do not)."""
    value = without_widening(value)
    if dtype_of(value) in types and isinstance(without_padding(value)[0], Load):
        return dtype_of(value), fields.encode(value, dtype_of(value), side), int(bits_of(value) != 6)
    loads = find(value, Load)
    tables = tabulate(value, loads[-1], side) if loads and is_integer(loads[-1]) else None
    if tables is None:
        return None
    dtype = next((dtype for dtype in types if all(_matches(table, dtype) for table in tables.values)), None)
    if dtype is None:
        return None
    word, bits, code = loads[-1], tables.masks[0].bit_count(), fields.stored_code(loads[-1], tables, side)
    if code is None:
        return None if dtype == E8M0 else (dtype, fields.encode(value, dtype, side), 0)
    per_word = bits_of(word) // bits
    in_order = tables.even_steps() == (0, bits, per_word) and per_word * bits == bits_of(word) <= 32
    return dtype, code, per_word * in_order


def _matches(table: np.ndarray, dtype: str) -> bool:
    expected = values_of(dtype)
    # The usual ways to write 2 ** (code - 127) differ at the two ends: zero for 2 ** -127, and infinity for NaN.
    judged = slice(1, -1) if dtype == E8M0 else slice(None)
    return len(table) == len(expected) and np.array_equal(table[judged], expected[judged], equal_nan=True)
