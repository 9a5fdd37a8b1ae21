"""What is to be multiplied, with no TIR in it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from carver.errors import InvalidArgument, Unsupported, _flag, _integer, _one_of, _settle, _shown, _truth, _unknown
from carver.formats import _LARGEST_EXTENT as _LARGEST_EXTENT
from carver.formats import Format, Narrow, Scales, _element_type

__all__ = ["Operand", "Problem"]

_MOST_OUTPUTS = 2**36
_MOST_EXPERTS = 4096
_LAYOUTS = ("k_major", "mn_major", "runs", "scattered", "computed")


@dataclass(frozen=True, kw_only=True)
class Operand:
    """One side of the product."""

    dtype: str  # of the values that are multiplied, after any decoding
    format: Format | None = None  # how it decodes to that type
    narrow: Narrow | None = None
    scales: Scales | None = None
    # How the values, or the codes of a format, lie in memory: in 16-byte-aligned rows along k, or along m or n; in
    # aligned runs along k; anywhere; or nowhere, because an expression computes them.
    layout: Literal["k_major", "mn_major", "runs", "scattered", "computed"] = "k_major"
    run_bytes: int = 0
    runs_are_rows: bool = False  # its runs, or those of its `narrow`, make up the rows of one matrix
    windows: bool = False  # its rows share elements, as the windows of a convolution do
    buffers: tuple[str, ...] = ()  # the parameters that it is made from
    constant: bool = False
    # How its scales lie, if they are words: in aligned rows along k where they fill those, along m or n, or otherwise.
    _scales_layout: Literal["k_major", "mn_major", "scattered"] = field(default="k_major", repr=False)
    _ragged_rows: bool = field(default=False, repr=False)  # its values or bytes are unaligned rows along k
    # From one aligned row of values to the next: along k if they have gaps, and along m or n if they begin no line.
    _pitch_bytes: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        for name, kind in (("format", Format), ("narrow", Narrow), ("scales", Scales)):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise InvalidArgument(f"{name} must be a carver.{kind.__name__} or None, got {_shown(value)}")
        for name in ("runs_are_rows", "windows", "constant"):
            _truth(name, getattr(self, name))
        dtype, layout = _element_type("dtype", self.dtype), _one_of("layout", self.layout, _LAYOUTS)
        run_bytes, buffers = _integer("run_bytes", self.run_bytes, 0, 16), _buffer_names("buffers", self.buffers)
        _settle(self, dtype=dtype, layout=layout, run_bytes=run_bytes, buffers=buffers)
        if self.run_bytes not in ((4, 8, 16) if self.layout == "runs" else (0,)):
            raise InvalidArgument(
                f"run_bytes is 4, 8 or 16 for the layout 'runs' and 0 otherwise, got {self.run_bytes}"
            )

    def __str__(self) -> str:
        text = self.narrow.element if self.narrow else f"{self.dtype} from {self.format}" if self.format else self.dtype
        return f"{text} with {self.scales}" if self.scales and (self.narrow or not self.scales.folded) else text


@dataclass(frozen=True, kw_only=True)
class Problem:
    """C[batch, m, n] += A[batch, m, k] * B[batch, n, k]. An extent is None where it is symbolic."""

    batch: int | None = 1
    m: int | None
    n: int | None
    k: int | None
    a: Operand
    b: Operand
    out_dtype: str
    buffers: tuple[str, ...] = ()  # every parameter that is read
    experts: int = 0  # B has this many matrices, and consecutive rows of A use the same one
    tf32: bool = False  # float32 operands may be cut to 10 bits of mantissa
    # The choices of a hint that change how the operands meet an instruction.
    _prepass: bool = field(default=False, repr=False)
    _late_scales: bool = field(default=False, repr=False)
    _copied_scales: bool = field(default=False, repr=False)
    _shifted_tokens: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("batch", "m", "n", "k"):
            if (extent := getattr(self, name)) is not None:
                _settle(self, **{name: _integer(name, extent, 0, _LARGEST_EXTENT)})
        for name, side in (("a", self.a), ("b", self.b)):
            if not isinstance(side, Operand):
                raise InvalidArgument(f"{name} must be a carver.Operand, got {_shown(side)}")
        _flag("tf32", self.tf32)
        out_dtype, buffers = _element_type("out_dtype", self.out_dtype), _buffer_names("buffers", self.buffers)
        _settle(self, out_dtype=out_dtype, buffers=buffers, experts=_integer("experts", self.experts, 0))
        if self.experts > _MOST_EXPERTS:
            raise Unsupported(f"a grouped product has up to {_MOST_EXPERTS} experts, got {_shown(self.experts)}")
        if (outputs := (self.batch or 1) * (self.m or 1) * (self.n or 1)) > _MOST_OUTPUTS:
            raise Unsupported(f"the product has {outputs} elements and the limit is {_MOST_OUTPUTS}; split it")

    @cached_property
    def _derived(self) -> dict[Any, Any]:
        """What planning has worked out about the problem, and would ask again for each hint, at nearly any m and n."""
        return _derived_of(replace(self, m=self.m and min(self.m, 2), n=self.n and 1))

    def _with_constants(self, constants: Iterable[str]) -> "Problem":
        """Mark an operand as constant if every buffer that it is made from is."""
        names = set(constants)
        # A problem that was written by hand may name no buffers. B is then all that `constants` can mean.
        if self.buffers and (strangers := sorted(names - set(self.buffers))):
            raise _unknown("input buffer", strangers[0], self.buffers)
        a = self.a.constant or bool(self.a.buffers and names >= set(self.a.buffers))
        b = self.b.constant or bool(names and names >= set(self.b.buffers))
        return replace(self, a=replace(self.a, constant=a), b=replace(self.b, constant=b))

    def _transposed(self) -> "Problem":
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a)

    def _extents(self, count: int) -> tuple[int, int, int]:
        """Return m, n and k for planning: at least 1, and `count` where they are symbolic."""
        m, n, k = (max(1, count if extent is None else extent) for extent in (self.m, self.n, self.k))
        return m, n, k

    def __str__(self) -> str:
        extents = {"batch": self.batch} if self.batch != 1 else {}
        extents |= {"m": self.m, "n": self.n, "k": self.k}
        extents |= {"experts": self.experts} if self.experts else {}
        shape = " ".join(f"{name}={'any' if extent is None else extent}" for name, extent in extents.items())
        return f"{shape}, A {self.a}, B {self.b}, output {self.out_dtype}"


def _buffer_names(field: str, given: Any) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Iterable) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"{field} must be the names of buffers, got {_shown(given)}")
    return names


@lru_cache(maxsize=256)
def _derived_of(problem: Problem) -> dict[Any, Any]:
    return {}
