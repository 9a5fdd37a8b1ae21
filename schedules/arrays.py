"""The arrays of words that carver makes for itself: repacked weights and workspaces."""

from typing import NamedTuple

from tvm import sym

from carver._rounding import round_up
from carver._staging import SECTOR
from carver._tir import Expr, Var, cast, constant
from carver.analysis.layout import Matrix
from carver.intrinsics import emit
from carver.intrinsics.emit import Index

SECTOR_WORDS = SECTOR // 4  # Rows of whole sectors are never written in part.


class Sum(NamedTuple):
    """The word of an array with one row, as the sum of `term` over each `var` under `extent`."""

    var: Var
    extent: int
    term: Expr


def words_matrix(rows: Index, width: int, batch: Index = 1, *, name: str = "repacked", alignment: int = 1) -> Matrix:
    """Each row begins at a multiple of `alignment` words."""
    height, pitch = batch * rows, round_up(width, alignment)
    shape = (height if isinstance(height, int) else sym.Analyzer().simplify(cast("int64", height)), pitch)
    buffer, batch_pitch = emit.buffer(name, shape, "uint32"), 0 if constant(batch) == 1 else rows * pitch
    return Matrix(buffer=buffer, rows=rows, columns=width, pitch=pitch, batch=batch, batch_pitch=batch_pitch)
