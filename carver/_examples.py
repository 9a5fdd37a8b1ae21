"""The matmul that the command line's options describe, as a problem and as a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from carver._rounding import ceil_div
from carver._stage import stored_group
from carver.errors import InvalidArgument, Unsupported
from carver.formats import (
    _CODE_TYPES,
    _DENSE_TYPES,
    _TABLE,
    E4M3,
    E5M2,
    E8M0,
    FNUZ,
    FP4,
    HALVES,
    Format,
    Narrow,
    Scales,
    _Storage,
    _storage,
    _type_bits,
)
from carver.problem import Operand, Problem

_OFFSETS = {"uint4b8": 8, "uint8b128": 128}
_FAMILIES = (("int8", "uint8"), (E4M3, E5M2, FP4), FNUZ)  # of the elements that one instruction can pair


@dataclass(frozen=True, kw_only=True)
class Example:
    """C = A @ W.T. W is a buffer B, or codes Q (as many as fit in a uint32, along k) times scales S.

    A format may add zero points Z, a group index G, a table T, and scales AS of the tokens.
    """

    m: int | None
    n: int
    k: int
    a: str
    b: str
    group_size: int = 128  # of codes whose name has none
    batch: int = 1  # These two are only for planning.
    experts: int = 0

    def __post_init__(self) -> None:
        a, b = self.tokens, self.weights
        if a.element in (*_CODE_TYPES, _TABLE) or a.zero or a.indexed:
            raise InvalidArgument(f"A cannot be {self.a}: codes are for B")
        if self.experts and self.batch > 1:
            raise Unsupported(f"a product of {self.experts} experts has no batch, got {self.batch}")
        if a.is_plain and b.is_plain:
            return
        if a.bits <= 8 and self._narrow_weights is None:
            raise Unsupported(
                f"no instruction pairs {a} tokens with {b} weights; make A float16 or bfloat16, or make B the same "
                "kind of number as A, or integers of up to 4 bits with no zero point"
            )
        if self._narrow_weights and (groups := [x.group for x in (a, b) if x.group < self.k and x.group % 16]):
            raise Unsupported(f"with narrow tokens a group is a multiple of 16 elements, got {groups[0]}")

    @cached_property
    def tokens(self) -> _Storage:
        return replace(_storage(self.a), rows=1)  # Each token has scales of its own, also beside blocks of weights.

    @cached_property
    def weights(self) -> _Storage:
        side = _storage(self.b, default=self.group_size)
        return replace(side, indexed=side.indexed and self._is_grouped(side))

    @property
    def out(self) -> str:
        a, b = self.tokens, self.weights
        floats = [side.element for side in (a, b) if "float" in side.element]
        is_float = floats or not (a.is_plain and b.is_plain)
        return next((dtype for dtype in floats if _type_bits(dtype) > 8), "bfloat16" if is_float else "int32")

    @property
    def constants(self) -> tuple[str, ...]:
        b = self.weights
        return ("B",) if b.is_plain else ("Q", "S", *"Z" * b.zero, *"G" * b.indexed, *"T" * (b.element == _TABLE))

    @property
    def _narrow_weights(self) -> str | None:
        """The weights' type to an instruction that reads narrow tokens, if there is one."""
        a, b = self.tokens, self.weights
        family = next((family for family in _FAMILIES if a.element in family), ())
        if b.zero or b.indexed or not family:
            return None
        if b.element in _CODE_TYPES and b.bits <= 4:
            return family[0]
        return b.element if b.element in family else None

    def problem(self) -> Problem:
        """Return what analysis finds in `function`, without TVM."""
        a, b = self.tokens, self.weights
        token_buffers = ("A",) if a.is_plain else ("A", "AS")
        if a.is_plain and b.is_plain:
            tokens, weights = self._plain(a, token_buffers), self._plain(b, self.constants)
        elif element := self._narrow_weights:
            tokens, weights = self._narrow(a, a.element, token_buffers), self._narrow(b, element, self.constants)
        else:
            tokens, weights = self._plain(a, token_buffers), self._decoded(b, a.element, self.constants)
        return Problem(
            batch=self.batch,
            m=self.m,
            n=self.n,
            k=self.k,
            a=tokens,
            b=weights,
            out_dtype=self.out,
            buffers=(*token_buffers, *self.constants),
            experts=self.experts,
        )

    def _plain(self, side: _Storage, buffers: tuple[str, ...]) -> Operand:
        dtype, types = side.element, [x.element for x in (self.tokens, self.weights) if x.is_plain]
        # The 16-bit type that holds both operands, if there is one.
        half = next((x for x in types if x in HALVES), "float16")
        half_fits = self.out != "int32" and all(x == half or _type_bits(x) <= 8 for x in types)
        run, is_narrow = _run_bytes(size := self.k * side.bits // 8), self._narrow_weights is not None
        narrow = Narrow(element=dtype, row_bytes=size * (run == 16), run_bytes=run % 16) if is_narrow else None
        in_runs = run in (4, 8) and (
            is_narrow or ("int" not in dtype and dtype != "float64" and not (half_fits and dtype != half))
        )
        layout: Literal["k_major", "scattered"] = "k_major" if run == 16 else "scattered"
        plain = Operand(dtype=dtype, narrow=narrow, layout=layout, runs_are_rows=in_runs, buffers=buffers)
        plain = replace(plain, _ragged_rows=run != 16 and (dtype in HALVES or is_narrow))
        if half_fits and dtype != half:
            format = Format(bits=8, decoder=_decoder(side), group_values=0)
            return replace(plain, dtype=half, format=format, layout="k_major" if run == 16 else "computed")
        return replace(plain, layout="runs", run_bytes=run) if in_runs and "int" not in dtype else plain

    def _decoded(self, side: _Storage, dtype: str, buffers: tuple[str, ...]) -> Operand:
        """Codes whose values, in `dtype`, include their scales."""
        scaled = self._is_grouped(side)  # One scale for a whole row follows the sum.
        if dtype not in HALVES or side.element in FNUZ or (group := stored_group(side.group * scaled)) < 8:
            return Operand(dtype=dtype, layout="computed", buffers=buffers)
        # A float32 scale is two 16-bit values. So is an e8m0 one, which is too wide for one float16.
        wide = side.scale == "float32" or (side.scale == E8M0 and dtype == "float16")
        factors = scaled * (1 + wide)
        format = Format(
            bits=side.bits,
            decoder=_decoder(side),
            group_size=group,
            group_values=factors + side.zero,
            factors=factors,
            widened=scaled and wide and (side.scale, side.element) != (E8M0, FP4),
            indexed=side.indexed and scaled,
        )
        in_place = side.bits in (4, 8) and self.k >= 8 and self._row_bytes(side) % 16 == 0 and not format.indexed
        used = tuple(name for name in buffers if scaled or name not in ("S", "AS"))
        return Operand(dtype=dtype, format=format, layout="k_major" if in_place else "computed", buffers=used)

    def _narrow(self, side: _Storage, element: str, buffers: tuple[str, ...]) -> Operand:
        """Elements that an instruction can read, and their scales apart."""
        half = "bfloat16" if any(map(self._is_grouped, (self.tokens, self.weights))) else "float16"
        grouped, folded = self._is_grouped(side), side.scale in (E8M0, E4M3)
        operand = self._decoded(side if folded else replace(side, group=0), half, buffers)
        run = _run_bytes(size := self._row_bytes(side))
        narrow = Narrow(
            element=element,
            row_bytes=size * (run == 16 and element == side.element),
            run_bytes=run % 16 * (side.bits == 8),
            nibbles=side.bits <= 4,
        )
        is_ragged = run != 16 and side.bits == 8 and element == side.element
        operand = replace(operand, narrow=narrow, runs_are_rows=bool(narrow.run_bytes), _ragged_rows=is_ragged)
        if not grouped:
            return operand
        scales = Scales(dtype=side.scale or "float32", group_size=side.group, rows=side.rows, folded=folded)
        return replace(operand, scales=scales, buffers=buffers)

    def _is_grouped(self, side: _Storage) -> bool:
        return 0 < side.group < self.k

    def _row_bytes(self, side: _Storage) -> int:
        return self.k if side.element in _DENSE_TYPES else 4 * ceil_div(self.k, 32 // side.bits)

    def function(self) -> Any:
        from tvm import te, tirx

        m, a, b = tirx.Var("m", "int32") if self.m is None else self.m, self.tokens, self.weights
        a_inputs, tokens = self._tensor(a, m, "A", "AS", "X")
        b_inputs, weights = self._tensor(b, self.n, self.constants[0], "S", "W")
        wide = "float64" if "float64" in (a.element, b.element) else "int32" if self.out == "int32" else "float32"
        r, shape = te.reduce_axis((0, self.k), "r"), (m, self.n)
        sums = te.compute(shape, lambda i, j: te.sum(tokens[i, r].astype(wide) * weights[j, r].astype(wide), r), "sums")
        out = te.compute(shape, lambda i, j: sums[i, j].astype(self.out), "C")
        return te.create_prim_func([*a_inputs, *b_inputs, out])

    def _tensor(self, side: _Storage, rows: Any, name: str, scales_name: str, result: str) -> tuple[list[Any], Any]:
        """Return an operand's placeholders, and its values."""
        from tvm import te, tirx

        k, per_word, is_typed = self.k, 32 // side.bits, side.element in _DENSE_TYPES
        width, dtype = (k, side.element) if is_typed else (ceil_div(k, per_word), "uint32")
        codes = te.placeholder((rows, width), dtype, name)
        if side.is_plain:
            return [codes], codes
        group, (scale_type, wide, final) = side.group or k, self._types(side)
        groups = (rows if side.rows == 1 else ceil_div(rows, side.rows), ceil_div(k, group))
        scales = te.placeholder(groups, "uint8" if scale_type == E8M0 else scale_type, scales_name)
        zeros, index = te.placeholder(groups, wide, "Z"), te.placeholder((k,), "int32", "G")
        table = te.placeholder((16,), final, "T")

        def dequantize(j: Any, r: Any) -> Any:
            if is_typed:
                value = codes[j, r]
            else:
                shifted = codes[j, r // per_word] >> (r % per_word * side.bits).astype("uint32")
                code = (shifted & tirx.const(2**side.bits - 1, "uint32")).astype("int32")
                value = table[code] if side.element == _TABLE else _value(side, code, lambda x: x.astype("float32"))
            place = (j // side.rows, index[r] if side.indexed else r // group)
            value = value.astype(wide) - zeros[place] if side.zero else value.astype(wide)
            scale = tirx.exp2(scales[place].astype("float32") - 127) if scale_type == E8M0 else scales[place]
            return (value * scale.astype(wide)).astype(final)

        inputs = [codes, scales, *[zeros] * side.zero, *[index] * side.indexed, *[table] * (side.element == _TABLE)]
        return inputs, te.compute((rows, k), dequantize, result)

    def _types(self, side: _Storage) -> tuple[str, str, str]:
        """Return the types of a quantized operand's scales, of its arithmetic and of its values."""
        final = "float32" if self._narrow_weights else self.tokens.element
        return side.scale or final, "float32" if side.scale else final, final


def _run_bytes(row_bytes: int) -> int:
    """Return the longest aligned runs that rows of this size are made of, or 0."""
    return next((run for run in (16, 8, 4) if row_bytes % run == 0), 0)


def _decoder(side: _Storage) -> str:
    return "integer" if "int" in side.element else "table" if side.element in (*FNUZ, _TABLE) else side.element


def _value(side: _Storage, code: Any, as_float: Callable[[Any], Any]) -> Any:
    """Return what a code stands for. It has only operators, so that NumPy and TIR both run it."""
    sign = 1 << side.bits - 1
    if side.element == FP4:  # Its magnitudes are 0, 1, 2 and 3 halves, and then 2, 3, 4 and 6.
        low, high = 0x3210 >> 4 * (code & 3) & 15, 2 * (0x6432 >> 4 * (code & 3) & 15)
        return as_float(low + (high - low) * (code >> 2 & 1)) * as_float(1 - 2 * (code >> 3)) / 2
    return (code ^ sign) - sign if side.element.startswith("int") else code - _OFFSETS.get(side.element, 0)
