"""Element types and quantized formats."""

import re
from dataclasses import dataclass
from functools import lru_cache

from carver._files import plain_key
from carver._rounding import ceil_div
from carver.errors import InvalidArgument, _integer, _nearest, _one_of, _settle, _shown, _squeezed, _truth, _unknown

__all__ = ["Format", "Narrow", "Scales"]

E4M3, E5M2, E8M0, FP4 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")  # gfx942's: another bias, no infinity and no -0
HALVES = ("float16", "bfloat16")
SMALL_FLOATS = (E4M3, E5M2, "float6_e2m3fn", "float6_e3m2fn", FP4)
NARROW_TYPES = (*SMALL_FLOATS, *FNUZ, "int8", "uint8")

_LARGEST_EXTENT = 2**31 - 1  # TMA coordinates and the grid are 32-bit
_LARGEST_GROUP = 2**63
_MOST_GROUP_VALUES = 64
_DECODERS = ("integer", "table", FP4, E4M3, E5M2)
_DENSE_TYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", E4M3, E5M2, *FNUZ)
_CODE_TYPES = (*(f"{kind}{bits}" for kind in ("uint", "int") for bits in range(1, 8)), "uint4b8", "uint8b128")
# Formats whose scales are part of their definition: the element, the scales' type and their group.
_NAMED_FORMATS = {
    "mxfp4": (FP4, E8M0, 32),
    "mxfp8": (E4M3, E8M0, 32),
    "nvfp4": (FP4, E4M3, 16),
}
_TABLE = "nf4"
_SPELLINGS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp8", "f8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"), E4M3),
    **dict.fromkeys(("bf8", "e5m2", "fp8_e5m2"), E5M2),
    **dict.fromkeys(("e4m3fnuz", "fp8_fnuz", "fp8_e4m3fnuz"), FNUZ[0]),
    **dict.fromkeys(("e5m2fnuz", "fp8_e5m2fnuz"), FNUZ[1]),
    **{
        f"{short}{bits}": f"{kind}{bits}"
        for short, kind in zip("isu", ("int", "int", "uint"), strict=True)
        for bits in (4, 8)
    },
    **dict.fromkeys(("gptq", "gptq_int4", "w4a16"), "uint4b8"),
    **dict.fromkeys(("awq", "awq_int4"), "uint4_zp"),
    **dict.fromkeys(("fp8_block", "fp8_blockwise", "fp8_block_scaled", "block_fp8", "block_scaled_fp8"), "fp8_block"),
    "bnb_nf4": _TABLE,
    "mxfp8_e4m3": "mxfp8",
}
_SHORT_NAMES = {E4M3: "e4m3", E5M2: "e5m2", FNUZ[0]: "e4m3fnuz", FNUZ[1]: "e5m2fnuz"}
_LISTED = (*_DENSE_TYPES, *_CODE_TYPES, *_NAMED_FORMATS, _TABLE, "fp8_block", "gptq", "awq")
_BASES = {name.replace("_", ""): _SPELLINGS.get(name, name) for name in (*_LISTED, *_SPELLINGS)}
# Every scalar type that TVM names, and the other spellings of those.
_TYPES = (
    *_DENSE_TYPES,
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (16, 32, 64)),
    *SMALL_FLOATS[2:],
    E8M0,
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "bool", *_CODE_TYPES[:-2]),
)
_TYPE_SPELLINGS = {
    **{_squeezed(short): name for short, name in _SPELLINGS.items() if name in _TYPES},
    **{_squeezed(name): name for name in _TYPES},
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (16, 32, 64)},
    **dict.fromkeys(("fp4", "e2m1", "fp4e2m1", "float4"), FP4),
    **dict.fromkeys(("e8m0", "ue8m0", "fp8e8m0"), E8M0),
    **{f"{prefix}{name[7:11]}": name for prefix in ("", "fp6") for name in SMALL_FLOATS[2:4]},
    **{"int": "int32", "uint": "uint32", "ue4m3": E4M3},
}
_SUFFIX = re.compile(r"_((?P<option>zp|actorder|e8m0)|channel|(g|(?P<rows>[1-9]\d{0,9})x)(?P<group>[1-9]\d{0,9}))$")


def _type_name(dtype: object) -> str | None:
    """Return TVM's name for a type that is given in any usual spelling, or as TVM's, torch's or NumPy's."""
    if type(dtype) is str and dtype in _TYPES:
        return dtype
    return _TYPE_SPELLINGS.get(_squeezed(f"{getattr(dtype, '__name__', dtype)}").removeprefix("torch"))


def _element_type(field: str, dtype: object) -> str:
    if (name := _type_name(dtype)) is None:
        guess = _nearest(dtype, _TYPES) or _nearest(dtype, _TYPE_SPELLINGS)
        raise InvalidArgument(f"{field} must be a type such as 'float16', got {_shown(dtype)}.{guess}")
    return name


@dataclass(frozen=True, kw_only=True)
class Format:
    """Codes that are decoded in registers, then one multiplication or addition for each per-group value.

    The offset and the packing are left out: they cost nothing, so they do not change which tile is best.
    """

    bits: int
    decoder: str = "integer"  # or "table", or a float type that holds the value of every code
    group_size: int = 128  # consecutive k that share their scale and zero point
    group_values: int = 1  # 16-bit values that a group has: 1 for a scale, 2 with a zero point
    factors: int = 1  # how many of those, at most, end the decoding by multiplying it
    widened: bool = False  # the arithmetic ends in 32 bits, an element at a time, and not on 16-bit pairs
    indexed: bool = False  # an array says which group each k is in, and the repack sorts k by it

    def __post_init__(self) -> None:
        as_type = _type_name(self.decoder)
        decoder = as_type if as_type in _DECODERS[2:] else _one_of("decoder", self.decoder, _DECODERS)
        group_values = _integer("group_values", self.group_values, 0, _MOST_GROUP_VALUES)
        _truth("widened", self.widened)
        _truth("indexed", self.indexed)
        _settle(
            self,
            decoder=decoder,
            bits=_integer(f"the bits of {decoder} codes", self.bits, 1, 4 if decoder == FP4 else 8),
            group_size=_integer("group_size", self.group_size, 8, _LARGEST_GROUP),
            group_values=group_values,
            factors=min(_integer("factors", self.factors, 0), group_values),
        )
        if self.group_size % 8:
            raise InvalidArgument(f"a group is a positive multiple of 8 elements, got {self.group_size}")

    @property
    def _stored_bits(self) -> int:
        """The room that a repacked code takes."""
        if self.decoder in ("integer", "table"):
            return 8 if self.bits > 4 else 4 if self.bits > 2 or self.decoder == "table" else 2
        return _type_bits(self.decoder)

    def __str__(self) -> str:
        kind = {"integer": "integers", "table": "indices into a table"}.get(self.decoder, "floats")
        groups = f" in {'indexed ' * self.indexed}groups of {self.group_size}"
        return f"{self.bits}-bit {kind}" + groups * bool(self.group_values)


@dataclass(frozen=True, kw_only=True)
class Narrow:
    """What an operand is, without its scales, to an instruction whose elements have 8 bits or fewer."""

    element: str
    row_bytes: int = 0  # from one row to the next, if elements of that type follow k with no gaps in aligned rows
    run_bytes: int = 0  # failing that, the size of the aligned runs in which they do
    nibbles: bool = False  # it has at most 16 values, which are known

    def __post_init__(self) -> None:
        if (element := _type_name(self.element)) not in NARROW_TYPES:
            raise _unknown("element type", self.element, NARROW_TYPES)
        _truth("nibbles", self.nibbles)
        row_bytes, run_bytes = _integer("row_bytes", self.row_bytes, 0), _integer("run_bytes", self.run_bytes, 0, 16)
        _settle(self, element=element, row_bytes=row_bytes, run_bytes=run_bytes)

    def _fits(self, dtype: str) -> bool:
        return dtype == self.element or (dtype == E4M3 and _type_bits(self.element) < 8)


@dataclass(frozen=True, kw_only=True)
class Scales:
    """A factor of an operand that a group of k shares, and that an instruction or the partial sums can take."""

    dtype: str
    group_size: int
    rows: int = 1  # consecutive rows that share it too
    folded: bool = False  # the operand's values, in its own type, already include it

    def __post_init__(self) -> None:
        _truth("folded", self.folded)
        sizes = {name: _integer(name, getattr(self, name), 1, _LARGEST_GROUP) for name in ("group_size", "rows")}
        _settle(self, dtype=_element_type("the dtype of scales", self.dtype), **sizes)

    def _fill_lines(self, k: int | None) -> bool:
        """Whether a row of them is whole lines of 16 bytes."""
        return self._are_words and bool(k) and ceil_div(k or 0, self.group_size) % 4 == 0

    @property
    def _are_words(self) -> bool:
        """Whether each is one float32 of the user's. The analysis finds groups that divide 128, and repeats others."""
        return self.dtype == "float32" and 128 % self.group_size == 128 % self.rows == 0

    def __str__(self) -> str:
        return f"a {self.dtype} scale for each {f'{self.rows} x ' * (self.rows > 1)}{self.group_size}"


@dataclass(frozen=True, kw_only=True)
class _Storage:
    """How an operand is stored, as the command line and a model's config can name it."""

    element: str  # a type, a kind of codes, e2m1, or indices into a table
    group: int = 0  # elements along k that share a scale. With 0, any scale multiplies the finished sum.
    rows: int = 1  # that share it too
    scale: str | None = None  # its type, if that is not the activations'
    zero: bool = False  # each group has a zero point
    indexed: bool = False  # an array says which group each k is in

    @property
    def bits(self) -> int:
        return _type_bits(self.element)

    @property
    def is_plain(self) -> bool:
        return self.element in _DENSE_TYPES and not (self.group or self.zero)

    def __str__(self) -> str:
        """Return the name that `_storage` reads back."""
        for name, row in _NAMED_FORMATS.items():
            if (self.element, self.scale, self.group, self.rows) == (*row, 1):
                return name
        sizes = f"_{self.rows}x{self.group}" if self.rows > 1 else f"_g{self.group}" if self.group else "_channel"
        options = "_zp" * self.zero + "_actorder" * self.indexed + "_e8m0" * (self.scale == E8M0)
        return _SHORT_NAMES.get(self.element, self.element) + (options + sizes) * (not self.is_plain)


@lru_cache(maxsize=256)
def _storage(text: str, group: int | None = None, *, default: int | None = None) -> _Storage:
    """Read a type or a format in any usual spelling. A group of -1 is a whole row.

    Codes whose name has no group get `group`, or else `default`. Only `group` has to agree with a name that has one.
    """
    base, options, rows, own = _without_suffixes(text)
    if (element := _BASES.get(base.replace("_", ""))) is None:
        if base in ("fp4", "e2m1", FP4):
            raise InvalidArgument(f"{text} does not say which scales it has; choose mxfp4 or nvfp4")
        guess = _nearest(base, _LISTED) or _nearest(base, _SPELLINGS)
        raise InvalidArgument(f"unknown type {_shown(text)}.{guess} Choose from: {', '.join(_LISTED)}")
    if element in _NAMED_FORMATS:
        element, scale, size = _NAMED_FORMATS[element]
        if options or rows not in (None, 1) or {own, group} - {None, size}:
            raise InvalidArgument(f"{base} has one scale for each {size} elements, and takes no other group or option")
        return _Storage(element=element, group=size, scale=scale)
    if own and group and own != group:
        raise InvalidArgument(f"{text} names its own group, and a group of {group} is given too; keep one")
    if element == "fp8_block":
        element, own = E4M3, own or group or 128
        rows = rows or own
    elif element == "uint4_zp":
        element, options = "uint4", options | {"zp"}

    needs_group = element in (*_CODE_TYPES, _TABLE) or bool(options)
    size = max(0, own or needs_group * (group or default or (64 if element == _TABLE else 128)))
    if (
        (options - {"e8m0"} and "int" not in element)
        or (("e8m0" in options or (rows or 1) != 1) and not (element in _SHORT_NAMES and size))
        or (size and _type_bits(element) > 8)
    ):
        raise InvalidArgument(f"{text}: zp and actorder are for integers, blocks and e8m0 for fp8, and groups for both")
    return _Storage(
        element=element,
        group=size,
        rows=rows or 1,
        scale=E8M0 if "e8m0" in options else None if "int" in element or not size else "float32",
        zero="zp" in options,
        indexed="actorder" in options and size > 0,
    )


def _without_suffixes(text: str) -> tuple[str, set[str], int | None, int | None]:
    """Return a name's stem, its options, and the rows and the k of its group."""
    base, options, rows, group = plain_key(text).removeprefix("torch_"), set(), None, None
    while found := _SUFFIX.search(base):
        base = base[: found.start()]
        if found["option"]:
            options.add(found["option"])
        elif group is not None:
            raise InvalidArgument(f"{_shown(text)} names two groups; keep one")
        else:
            rows, group = int(found["rows"]) if found["rows"] else None, int(found["group"] or -1)
    return base, options, rows, group


@lru_cache(maxsize=128)
def _type_bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8  # bool
