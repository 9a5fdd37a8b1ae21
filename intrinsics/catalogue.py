"""The matrix instructions, as plain data, with the lane maps of their fragments.

An instruction computes C[m, n] += A[m, k] * B[n, k]. Its m and n are its own: the templates give it the weights as A
and the tokens as B.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from carver.errors import InvalidArgument, _nearest, _shown
from carver.formats import E4M3, E5M2, E8M0, FNUZ, FP4, HALVES, SMALL_FLOATS, _type_bits

WARP = 32
WARPGROUP = 4 * WARP
LINE = 128  # bytes in one row of a shared-memory tile, which is the widest swizzle
SLAB = 64  # 16-bit elements in a line
TYPE_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    E4M3: "e4m3",
    E5M2: "e5m2",
    FNUZ[0]: "e4m3fnuz",
    FNUZ[1]: "e5m2fnuz",
    "float64": "f64",
    "float6_e2m3fn": "e2m3",
    "float6_e3m2fn": "e3m2",
    FP4: "e2m1",
    "int8": "s8",
    "uint8": "u8",
}


class Scaling(NamedTuple):
    """Each `block` elements along k of A, and of B, are multiplied by a scale of this type."""

    dtype: str
    block: int

    @property
    def ptx(self) -> str:
        return "ue8m0" if self.dtype == E8M0 else "ue4m3"


@dataclass(frozen=True, kw_only=True)
class Instruction:
    family: str
    feature: str  # that a target needs
    kind: str = ""  # PTX's, for the instructions that have several
    a_dtype: str
    b_dtype: str
    scaling: Scaling | None = None
    m: int
    n: int
    k: int
    threads: int  # that issue it together
    blocks: int = 1  # that share its operands and its result
    b_source: Literal["registers", "shared"]
    accumulator: Literal["registers", "tensor"] = "registers"
    room: int = 0  # bits of an element of A or B, where k does not tell
    # AMD's alone:
    llvm: str = ""  # the intrinsic, after `llvm.amdgcn.`
    run: int = 0  # consecutive k that a lane holds
    cycles: int = 0  # for which it keeps its SIMD's matrix unit
    half_filled: bool = False  # the instruction has twice this k, and half of each lane's operands are zeros

    def __post_init__(self) -> None:
        if self.m * self.n % self.threads or self.bits not in (4, 8, 16, 32, 64):
            raise ValueError(f"{self.name}: its fragments do not divide among {self.threads} threads")

    @cached_property
    def series(self) -> str:
        """The name without n: what the instructions that differ only in their width share."""
        types = [TYPE_NAMES[self.a_dtype]] + [TYPE_NAMES[self.b_dtype]] * (self.bits < 16)
        scales = [f"{self.scaling.ptx}x{self.scaling.block}"] if self.scaling else []
        return "_".join([self.family, f"m{self.m}n{{}}k{self.k}", *types, *scales])

    @cached_property
    def name(self) -> str:
        return self.series.format(self.n)

    @cached_property
    def bits(self) -> int:
        """The room that an element of A or B takes. Below 64 bits, NVIDIA's read 32 bytes along k."""
        return self.room or 256 // self.k

    @cached_property
    def lanes(self) -> int:
        """The threads of a warp, or of a wave."""
        return self.threads if self.llvm else WARP

    @cached_property
    def band(self) -> int:
        """The rows of A that a warp holds."""
        return self.m if self.llvm else min(self.m, 16)

    @cached_property
    def step_k(self) -> int:
        """The least k that the templates multiply at once: on AMD, what a read of 16 bytes a lane brings."""
        return max(self.k, 128 * self.threads // (self.m * self.bits)) if self.llvm else self.k

    @cached_property
    def line_k(self) -> int:
        return 8 * LINE // self.bits

    @cached_property
    def asynchronous(self) -> bool:
        return self.b_source == "shared"

    @cached_property
    def sum_dtype(self) -> str:
        return "int32" if "int" in self.a_dtype else "float64" if self.bits == 64 else "float32"

    @property
    def register_dtype(self) -> str:
        """The type in which a kernel keeps the sums: TVM's PTX takes integers only as unsigned."""
        return self.sum_dtype.replace("int", "uint")

    @cached_property
    def sums_coarsely(self) -> bool:
        """Whether it keeps fewer bits than float32 while it adds, as the fp8 instructions of Ada and Hopper do."""
        return (self.bits, self.sum_dtype) == (8, "float32") and self.family in ("mma", "wgmma") and not self.scaling

    @property
    def opcode(self) -> str:
        if self.llvm:  # Assembly drops the `1k`, and parts the shape from the type.
            name = self.llvm.removesuffix(".1k").replace("scale.", "scale." * bool(self.scaling))
            return "v_" + re.sub(r"(x\d+)(?=b?f)", r"\1_", name).replace(".", "_")
        a, b, shape = TYPE_NAMES[self.a_dtype], TYPE_NAMES[self.b_dtype], f"m{self.m}n{self.n}k{self.k}"
        scaled = f".block_scale.scale_vec::{self.k // self.scaling.block}X" if self.scaling else ""
        if self.family == "tcgen05":
            return f"tcgen05.mma.cta_group::{self.blocks}.kind::{self.kind}{scaled}"
        sums = {"int32": "s32", "float32": "f32", "float64": "f64"}[self.sum_dtype]
        if self.family == "wgmma":
            return f"wgmma.mma_async.sync.aligned.{shape}.{sums}.{a}.{b}"
        if self.scaling:
            return f"mma.sync.aligned.{shape}.row.col.kind::{self.kind}{scaled}.f32.{a}.{b}.f32.{self.scaling.ptx}"
        return f"mma.sync.aligned.{shape}.row.col.{sums}.{a}.{b}.{sums}"

    def dtype(self, operand: str) -> str:
        return {"a": self.a_dtype, "b": self.b_dtype, "c": self.sum_dtype}[operand]

    def shape(self, operand: str) -> tuple[int, int]:
        return {"a": (self.m, self.k), "b": (self.n, self.k), "c": (self.m, self.n)}[operand]

    def slots(self, operand: str) -> int:
        """Return how many elements of an operand in registers each thread holds."""
        rows, columns = self.shape(operand)
        return rows * columns // self.threads

    def registers(self, operand: str) -> int:
        return self.slots(operand) * self.bits // 32

    def element(self, operand: str, thread: Any, slot: Any) -> tuple[Any, Any]:
        """Return the (row, column) of the operand that `thread` holds in `slot`. Indices may be ints or TIR.

        PTX ISA 9.7.14.5.4, .8, .10 and .11 (mma's fragments) and 9.7.15.5.1.1 (wgmma's). All are blocks of 8 rows in
        which a quad of lanes holds one row, a register a lane; for C, two. A and C stack two blocks down before moving
        right, and each further warp is 16 rows lower. In float64 a register has 64 bits, and m8n8k4 (9.7.14.5.2) has
        one block.
        """
        if self.llvm:
            return self._element_on_amd(operand, thread, slot)
        blocks_down, run = 1 if operand == "b" else self.band // 8, 2 if operand == "c" else max(1, 32 // self.bits)
        block = slot // run
        row = thread // WARP * 16 + block % blocks_down * 8 + thread % WARP // 4
        return row, (block // blocks_down * 4 + thread % 4) * run + slot % run

    def _element_on_amd(self, operand: str, lane: Any, slot: Any) -> tuple[Any, Any]:
        """Each m lanes are a group. A lane has one row of A or B, or one column of C, and the groups take turns."""
        run = self.sum_run if operand == "c" else self.run
        along = (slot // run * (self.threads // self.m) + lane // self.m) * run + slot % run
        return (along, lane % self.m) if operand == "c" else (lane % self.m, along)

    @property
    def sum_run(self) -> int:
        """The consecutive rows of C that a lane of AMD's holds."""
        return 8 if self.family == "wmma" else 1 if self.bits == 64 else 4

    def held(self, lane: Any, register: Any, element: Any) -> tuple[Any, Any]:
        """Return the (row, k) of an element of A in a lane's registers, which run on over a warp's instructions.

        AMD's templates give each lane 16 bytes in turn, whatever the instruction's own order. They do the same for B,
        so the products are the same ones, and no result depends on that order.
        """
        per_register = 32 // self.bits
        slot = register % 4 * per_register + element
        if self.llvm:
            return lane % self.m, (register // 4 * (self.threads // self.m) + lane // self.m) * 4 * per_register + slot
        row, k = self.element("a", lane, slot)
        return row, register // 4 * self.k + k

    def bit_of(self, operand: str, i: int) -> int:
        """Return where the i-th element of 16 bytes of A or B starts, if it is narrower than its room.

        tcgen05 wants 16 elements packed and then padded (9.7.16.10.4.4). mma wants each in its own byte, with a
        4-bit one in the middle (9.7.14.5.14).
        """
        width = _type_bits(self.dtype(operand))
        if self.accumulator == "tensor":
            return i * width
        return i * self.bits + 2 * (width == 4 and self.bits == 8)


def _scaled_kinds() -> Iterator[dict[str, Any]]:
    """PTX ISA 9.7.16.10.7.1, table 57, and 9.7.14.3, table 36."""
    for a, b in product(SMALL_FLOATS, repeat=2):
        yield {"kind": "mxf8f6f4", "a_dtype": a, "b_dtype": b, "k": 32, "scaling": Scaling(E8M0, 32)}
    for kind, scaling in (("mxf4", Scaling(E8M0, 32)), ("mxf4nvf4", Scaling(E4M3, 16))):
        yield {"kind": kind, "a_dtype": FP4, "b_dtype": FP4, "k": 64, "scaling": scaling}


def _pairings(*dtypes: str) -> list[dict[str, Any]]:
    return [{"a_dtype": a, "b_dtype": b, "k": 32} for a, b in product(dtypes, repeat=2)]


def _rows() -> Iterator[Instruction]:
    halves: list[dict[str, Any]] = [{"a_dtype": dtype, "b_dtype": dtype, "k": 16} for dtype in HALVES]
    floats, integers = _pairings(E4M3, E5M2), _pairings("int8", "uint8")
    tf32 = {"a_dtype": "float32", "b_dtype": "float32", "k": 8}
    for types in (*halves, tf32, *integers, *floats, *_scaled_kinds()):
        feature = "mma_block_scale" if "scaling" in types else "fp8" if types in floats else "mma"
        yield Instruction(family="mma", feature=feature, m=16, n=8, threads=WARP, b_source="registers", **types)
    doubles: dict[str, Any] = {"a_dtype": "float64", "b_dtype": "float64", "room": 64}
    for feature, m, k in (("dmma", 8, 4), ("wide_dmma", 16, 4), ("wide_dmma", 16, 8), ("wide_dmma", 16, 16)):
        yield Instruction(family="mma", feature=feature, m=m, n=8, k=k, threads=WARP, b_source="registers", **doubles)
    for types, n in product((*halves, tf32, *integers, *floats), range(8, 257, 8)):
        if types not in integers or n < 32 or (n % 16 == 0 and n <= 224):  # PTX ISA 9.7.15.5.2
            yield Instruction(family="wgmma", feature="wgmma", m=64, n=n, threads=4 * WARP, b_source="shared", **types)

    kinds = [
        *({"kind": "f16", **types} for types in halves),
        *({"kind": "f8f6f4", **types} for types in floats),
        *({"kind": "i8", **types} for types in integers),
        *_scaled_kinds(),
        {"kind": "mxf4nvf4", "a_dtype": FP4, "b_dtype": FP4, "k": 64, "scaling": Scaling(E8M0, 16)},
    ]
    # PTX ISA 9.7.16.2.1, table 39. These are the shapes that fill all 128 lanes of each block's tensor memory. None is
    # a `.ws` shape, which block scaling and pairs both lack.
    for types, blocks in product(kinds, (1, 2)):
        step = 16 * blocks if types["kind"] == "i8" else 16
        for n in range(step, 257, step):
            yield Instruction(
                family="tcgen05",
                feature="tcgen05",
                m=128 * blocks,
                n=n,
                threads=1,
                blocks=blocks,
                b_source="shared",
                accumulator="tensor",
                **types,
            )


def _amd_rows() -> Iterator[Instruction]:
    """Cycles are those of AMD's matrix instruction calculator and LLVM. tests/amd_published.py cites the lane maps."""

    def rows(feature: str, m: int, k: int, cycles: int, llvm: str, *dtypes: str, **more: Any) -> Iterator[Instruction]:
        family, threads = llvm.partition(".")[0], 64 if llvm.startswith("mfma") else 32
        for a, b in product(dtypes, repeat=2):
            kinds = ".".join("fp8" if "e4m3" in dtype else "bf8" for dtype in (a, b))
            room = _type_bits(a)
            run = min(k * m // threads, (64 if feature == "rdna4" else 128) // room)
            sizes: dict[str, Any] = {
                "m": m,
                "n": m,
                "k": k,
                "threads": threads,
                "room": room,
                "run": run,
                "cycles": cycles,
            }
            name = llvm.format(shape=f"{m}x{m}x{k * (1 + more.get('half_filled', 0))}", kinds=kinds)
            yield Instruction(
                family=family, feature=feature, a_dtype=a, b_dtype=b, b_source="registers", llvm=name, **sizes, **more
            )

    ocp, microscaled, f8f6f4 = (E4M3, E5M2), Scaling(E8M0, 32), "mfma.scale.f32.{shape}.f8f6f4"
    for m in (16, 32):
        k = 256 // m
        yield from rows("cdna3", m, k, m, "mfma.f32.{shape}f16", "float16")
        yield from rows("cdna3", m, k, m, "mfma.f32.{shape}bf16.1k", "bfloat16")
        yield from rows("cdna3", m, 2 * k, m, "mfma.i32.{shape}.i8", "int8")
        yield from rows("fnuz", m, 2 * k, m, "mfma.f32.{shape}.{kinds}", *FNUZ)
        yield from rows("cdna4", m, 2 * k, m, "mfma.f32.{shape}.{kinds}", *ocp)
        yield from rows("cdna4", m, 2 * k, m, "mfma.f32.{shape}.f16", "float16")
        yield from rows("cdna4", m, 2 * k, m, "mfma.f32.{shape}.bf16", "bfloat16")
        yield from rows("cdna4", m, 4 * k, m, "mfma.i32.{shape}.i8", "int8")
        yield from rows("cdna4", m, 8 * k, 2 * m, f8f6f4, *ocp)
        yield from rows("cdna4", m, 8 * k, m, f8f6f4, FP4, scaling=microscaled)
        # Sources differ on which scale covers half of the 8-bit elements. Those are left as zeros.
        yield from rows("cdna4", m, 4 * k, 2 * m, f8f6f4, *ocp, scaling=microscaled, half_filled=True)
    yield from rows("cdna3", 16, 4, 32, "mfma.f64.{shape}f64", "float64")
    for feature, k, cycles in (("rdna4", 16, 16), ("gfx1250", 32, 8)):
        yield from rows(feature, 16, k, cycles, "wmma.f32.{shape}.f16", "float16")
        yield from rows(feature, 16, k, cycles, "wmma.f32.{shape}.bf16", "bfloat16")
    for feature, k, cycles in (("rdna4", 16, 8), ("gfx1250", 64, 16)):
        yield from rows(feature, 16, k, cycles, "wmma.i32.{shape}.iu8", "int8", "uint8")
    for feature, k, cycles in (("rdna4", 16, 8), ("gfx1250", 64, 8), ("gfx1250", 128, 8)):
        yield from rows(feature, 16, k, cycles, "wmma.f32.{shape}.{kinds}", *ocp)


CATALOGUE = {row.name: row for row in (*_rows(), *_amd_rows())}
SERIES: dict[str, list[Instruction]] = {}
for _row in CATALOGUE.values():
    SERIES.setdefault(_row.series, []).append(_row)


def mma_of(dtype: str) -> Instruction:
    """Return a warp's instruction for weights of this type. Every other one holds 16 rows of them the same way."""
    return next(row for row, *_ in SERIES.values() if row.family == "mma" and row.a_dtype == dtype)


def lookup(name: str) -> Instruction:
    if not isinstance(name, str) or (row := CATALOGUE.get(name) or CATALOGUE.get(name.lower())) is None:
        raise InvalidArgument(
            f"unknown instruction {_shown(name)}.{_nearest(name, CATALOGUE)} See carver.intrinsics.instructions()"
        )
    return row
