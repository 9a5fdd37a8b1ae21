"""The ways in which instructions can read the two operands: in one 16-bit type, as narrow elements, or as written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from typing import Literal, NamedTuple

import numpy as np
from tvm import tirx

from carver._tir import Expr, Load, bits_of, dtype_of, is_integer
from carver.analysis import codes, narrow
from carver.analysis.codes import Codes
from carver.analysis.factors import Factors, factorise
from carver.analysis.layout import Matrix, Runs, Side, as_matrix, as_runs, has_windows, without_padding
from carver.analysis.narrow import Elements
from carver.analysis.tables import is_lossless, run_length
from carver.formats import HALVES, Format, Scales
from carver.intrinsics.catalogue import LINE
from carver.problem import Operand

_SHORTEST_GROUP = 16  # the k of a 16-bit instruction, whose sums can be scaled
_ScalesLayout = Literal["k_major", "mn_major", "scattered"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """An operand as a function of the fused batch, m or n, and k."""

    value: Expr
    matrix: Matrix | None = None  # the array itself, or its packed words, if they can be copied as they are
    transposed: bool = False  # the matrix has k down its rows
    runs: Runs | None = None
    ragged: Matrix | None = None  # the array itself, if it is 16-bit rows along k that are not aligned
    windows: bool = False
    codes: Codes | None = None
    elements: Elements | None = None
    scale: Expr | None = None  # float32. The elements leave it out, and so does the value unless `scales.folded`.
    scales: Scales | None = None
    scale_matrix: Matrix | None = None  # of float32, if TMA can copy it
    scales_layout: _ScalesLayout = "k_major"

    def operand(self, buffers: tuple[str, ...]) -> Operand:
        layout: Literal["k_major", "mn_major", "runs", "scattered", "computed"] = "computed"
        if self.matrix:
            layout = "mn_major" if self.transposed else "k_major"
        elif isinstance(without_padding(self.value)[0], Load) and not self.codes:
            layout = "runs" if self.runs else "scattered"
        format, matrix = None, None if self.codes else self.matrix
        pitch = matrix.pitch * matrix.element_bytes if matrix else 0
        is_implied = matrix is None or (pitch % LINE == 0 if self.transposed else matrix.pitch == matrix.columns)
        if (found := self.codes) is not None:
            sizes = {"bits": found.bits, "group_size": found.group_size, "group_values": len(found.group_values)}
            format = Format(
                decoder=found.decoder,
                factors=found.factors,
                widened=found.tail is not None,
                indexed=found.index is not None,
                **sizes,
            )
        return Operand(
            dtype=dtype_of(self.value),
            format=format,
            narrow=self.elements.narrow if self.elements else None,
            scales=self.scales,
            layout=layout,
            run_bytes=self.runs.size if self.runs and layout == "runs" else 0,
            windows=self.windows,
            runs_are_rows=any(x and x.runs and x.runs.matrix for x in (self, self.elements)),
            buffers=buffers,
            _scales_layout=self.scales_layout,
            _ragged_rows=any(x and x.ragged for x in (self, self.elements)),
            _pitch_bytes=0 if is_implied else pitch,
        )


class _View(NamedTuple):
    value: Expr
    folded: bool  # it includes the scale
    outer: Expr | None  # what it leaves to the epilogue


def read_operands(
    values: tuple[Expr, Expr], sides: tuple[Side, Side], sum_dtype: str, *, plainly: bool
) -> tuple[list[Source], Expr | None]:
    """Return both operands, and the float32 factor that they leave for the finished sum.

    The reading decides how weights are repacked, and users store those. So a new way to read an operand is tried only
    where the plain one leads to no repack.
    """
    for finely in (False,) if plainly else (False, True):
        both = [factorise(value, side, finely=finely) for value, side in zip(values, sides, strict=True)]
        if reading := _for_instructions(both, sum_dtype):
            break
    views, elements = reading or ([_View(factors.whole, True, None) for factors in both], [None, None])
    outers = [
        side.fused(view.outer).astype("float32")
        for view, side in zip(views, sides, strict=True)
        if view.outer is not None
    ]
    sources = list(map(partial(_source, gathers=not plainly), both, views, elements))
    return sources, reduce(mul, outers) if outers else None


def _for_instructions(both: list[Factors], sum_dtype: str) -> tuple[list[_View], Sequence[Elements | None]] | None:
    """Return the operands in 16 bits or as narrow elements, or None if they are neither."""
    if sum_dtype.endswith("64"):
        return None
    elements = narrow.recognise(*both, integers_only="int" in sum_dtype)
    if "int" in sum_dtype:
        return ([_View(factors.whole, True, None) for factors in both], elements) if elements else None
    views = _in_16_bits(both, must_factor=bool(elements)) or (elements and list(map(_wide, both)))
    return (views, elements or [None, None]) if views else None


def _in_16_bits(both: list[Factors], *, must_factor: bool) -> list[_View] | None:
    """Return the operands in a 16-bit type that rounds nothing that the user did not, or None if there is none."""
    written = [dtype_of(value) for factors in both for value in (factors.whole, factors.element)]
    # Codes decode more cheaply to float16, but scales need the range of bfloat16.
    others = HALVES[::-1] if any(factors.scale is not None for factors in both) else HALVES
    for dtype in dict.fromkeys(name for name in (*written, *others) if name in HALVES):
        a, b = (_view(factors, dtype, must_factor) for factors in both)
        if a and b:
            return [a, b]
    return None


def _view(factors: Factors, dtype: str, must_factor: bool) -> _View | None:
    element, scale, outer = factors.element.astype(dtype), factors.scale, factors.outer
    rounded = dtype_of(factors.whole) == dtype
    if rounded and outer is None and (scale is None or is_lossless(dtype_of(scale), dtype)):
        return _View(factors.whole, True, None)
    fits = factors.element_fits(dtype)
    if fits and (scale is None or factors.scaled_fits(dtype)):
        return _View(element if scale is None else element * scale.astype(dtype), True, outer)
    if rounded and outer is None and fits and (value := _in_two_steps(factors, dtype)) is not None:
        return _View(value, True, None)
    if rounded and (outer is None or not must_factor):
        return _View(factors.whole, True, None)
    return _View(element, False, outer) if fits and factors.group_size >= _SHORTEST_GROUP else None


def _in_two_steps(factors: Factors, dtype: str) -> Expr | None:
    """Return element * scale, rounded once, by two scales that `dtype` holds. e8m0 is too wide for one float16."""
    elements, scales = factors.element_values, factors.scale_values
    if elements is None or scales is None or factors.scale is None or dtype != "float16":
        return None
    limits, sizes = np.finfo(np.float16), np.abs(elements[np.isfinite(elements) & (elements != 0)])
    # The first scale goes as far as its products stay exact.
    low = float(limits.smallest_normal) / 2.0 ** np.floor(np.log2(sizes.min(initial=1)))
    high = 2.0 ** np.floor(np.log2(float(limits.max) / sizes.max(initial=1)))
    scales = scales[np.isfinite(scales)]
    with np.errstate(all="ignore"):
        first = scales.clip(low, high)
        second = np.minimum(scales / first, float(limits.max))
        ours = elements.astype(dtype)[:, None] * first.astype(dtype) * second.astype(dtype)
        if not np.array_equal(ours, np.outer(elements, scales).astype(dtype), equal_nan=True):
            return None
    scale = factors.scale.astype("float32")
    one = tirx.min(tirx.max(scale, tirx.const(low, "float32")), tirx.const(high, "float32"))
    other = tirx.min(scale / one, tirx.const(float(limits.max), "float32"))
    return factors.element.astype(dtype) * one.astype(dtype) * other.astype(dtype)


def _wide(factors: Factors) -> _View:
    value = factors.element.astype("float32")
    return _View(value if factors.scale is None else value * factors.scale.astype("float32"), True, factors.outer)


def _source(factors: Factors, view: _View, elements: Elements | None, *, gathers: bool) -> Source:
    side, value = factors.side, factors.side.fused(view.value)
    batch, rows, k = side
    scale, scales = None, None
    if factors.scale is not None and (elements or not view.folded):
        scale = side.fused(factors.scale).astype("float32")
        dtype = (elements and elements.scale_dtype) or dtype_of(factors.scale)
        scales = Scales(dtype=dtype, group_size=factors.group_size, rows=run_length(scale, rows, k), folded=view.folded)
    along_k = as_matrix(view.value, batch, rows, k)
    matrix, found = along_k or as_matrix(view.value, batch, k, rows), None
    if matrix is None and dtype_of(value) in HALVES and (found := codes.recognise(value, side, gathers=gathers)):
        along_k = matrix = found.matrix
    scale_matrix, scales_layout = _scale_matrix(factors, scales)
    return Source(
        value=value,
        matrix=matrix,
        transposed=matrix is not along_k,
        runs=None if matrix or is_integer(value) or bits_of(value) == 64 else as_runs(view.value, side),
        ragged=None if matrix or dtype_of(value) not in HALVES else as_matrix(view.value, *side, alignment=2),
        windows=has_windows(view.value, side),
        codes=found,
        elements=elements,
        scale=scale,
        scales=scales,
        scale_matrix=scale_matrix,
        scales_layout=scales_layout,
    )


def _scale_matrix(factors: Factors, scales: Scales | None) -> tuple[Matrix | None, _ScalesLayout]:
    batch, rows, k = factors.side
    if scales is None or not scales._are_words:
        return None, "k_major"
    fills, group = scales._fill_lines(k.size), scales.group_size
    if fills and (matrix := as_matrix(factors.scale, batch, rows, k, per_element=group, per_row=scales.rows)):
        return matrix, "k_major"
    if matrix := as_matrix(factors.scale, batch, k, rows, per_row=group):
        return matrix, "mn_major"
    return None, "scattered" if fills else "k_major"
