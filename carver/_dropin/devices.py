"""Rows of `carver.targets` with the attributes of tilelang's devices."""

import os
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from string import ascii_letters
from typing import Any, ClassVar

from carver import _device, targets
from carver._api import resolve_target
from carver._environment import require_tir
from carver.errors import InvalidArgument, Unavailable, Unsupported, _integer, _nearest
from carver.formats import _DENSE_TYPES, E4M3, E8M0, FNUZ, SMALL_FLOATS, _element_type
from carver.intrinsics.catalogue import CATALOGUE
from carver.targets import Target

_VAGUE = ("auto", "cuda", "hip", "rocm")
_ARCHITECTURE = re.compile(r"sm_\d+[af]?|gfx[0-9a-f]+")
_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (1, 2, 4, 8, 16, 32, 64)]
_ELEMENTS = (*_DENSE_TYPES, *SMALL_FLOATS, *_INTEGERS, E8M0, "bool")
_OWN_GPU = 'describe a GPU of your own in a TOML file, and pass its path: CUDA("my-gpu.toml")'
# tilelang builds for these too. Each has the tiles of a GPU that has a row, less some of its features.
_STAND_INS = {
    "sm_87": ("a100", set()),
    "sm_10[0-3][af]?|sm_110[af]?": ("b200", set()),
    "sm_12[01][af]?": ("rtx5090", set()),
    "gfx90a": ("mi300x", {"fnuz"}),
    "gfx11..|gfx1200": ("rx9070xt", set()),
}


class TileDevice:
    """Planning obeys `smem_cap`, `max_smem_usage` and `compute_max_core`, so lower them to set a budget."""

    platform = "unknown"
    _TYPICAL: ClassVar[str] = "h100"

    def __init__(self, target: Any = None) -> None:
        if target is None:
            raise InvalidArgument(f"a device needs a target such as 'h100'; or {_OWN_GPU}")
        self._given = target
        row = self._described = _row_of(target, self._TYPICAL)
        if not isinstance(self, kind := _kind_of(row)):
            raise InvalidArgument(f"{row.name} ({row.arch}) is no {self.platform} GPU; use {kind.platform} or get_arch")
        self.name, self.compute_capability = row.name, row.arch.removeprefix("gfx")
        self.smem_cap = row.shared_bytes
        self.max_smem_usage = row.shared_bytes + row.reserved_shared_bytes
        self.reg_cap, self.l2_cache_size_bytes = row.registers_per_sm, row.l2_bytes
        self.compute_max_core, self.sm_partition, self.warp_size = row.sms, row.schedulers, row.lanes
        self.transaction_size = [32, 128]
        self.bandwidth = [round(row.memory_gb_per_s), round(row.sms * row.bank_bytes * row.clock_ghz)]  # GB/s

    @cached_property
    def target(self) -> Any:
        """The `tvm.target.Target`, which needs a TVM."""
        if hasattr(self._given, "attrs") and _ARCHITECTURE.search(str(self._given)):
            return self._given
        require_tir()
        from carver._tir import tvm_target

        return tvm_target(self._described.arch, self.warp_size)

    def get_avaliable_tensorintrin_shapes(self) -> list[list[int]]:
        """Return the least m and n of a warp's tile that every `T.gemm` takes."""
        return [[16, 16]]

    def _row(self) -> Target:
        *limits, sms = (_integer(x, getattr(self, x), 1) for x in ("smem_cap", "max_smem_usage", "compute_max_core"))
        # These hints go into kernels that keep their sums in a fragment, where tcgen05 cannot put them.
        features = self._described.features - {"tcgen05"}
        return replace(self._described, shared_bytes=min(limits), sms=sms, features=features)

    def __repr__(self) -> str:
        return f"{self.platform}({self.name!r})"


class CUDA(TileDevice):
    platform = "CUDA"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.sm_version = check_sm_version(self._described.arch)
        self.compute_capability = str(self.sm_version)


class CDNA(TileDevice):
    platform = "CDNA"
    _TYPICAL = "mi300x"

    def __init__(self, target: Any) -> None:
        super().__init__(target)


class RDNA(TileDevice):
    platform = "RDNA"
    _TYPICAL = "rx9070xt"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.mcpu, self.rdna_generation = self._described.arch, int(self.compute_capability[:2])


def get_arch(target: Any = "cuda") -> TileDevice:
    """Return the device for a name, a TVM tag or a TVM target. "cuda", "hip" and "auto" are the attached GPU."""
    if isinstance(target, TileDevice):
        if not hasattr(target, "_described"):
            raise InvalidArgument(f"{type(target).__name__} did not give TileDevice a target; do that, or {_OWN_GPU}")
        return target
    row = _row_of(target, CUDA._TYPICAL)
    arch = _kind_of(row)(row)
    arch._given = target
    return arch


def auto_infer_current_arch() -> TileDevice:
    """Return the attached GPU. With none, return tilelang's default target, or else warn and return an H100."""
    return get_arch("auto")


def _kind_of(row: Target) -> type[TileDevice]:
    return CUDA if row.kind == "cuda" else CDNA if row.lanes == 64 else RDNA


def _row_of(target: Any, typical: str) -> Target:
    if isinstance(target, TileDevice):
        return get_arch(target)._described
    if hasattr(target, "smem_cap") and hasattr(target, "target"):  # a device of tilelang.carver's
        like = _named(f"{getattr(target, 'name', '')} {target.target}") or _row_of(target.target, typical)
        return replace(like, sms=_integer("compute_max_core", target.compute_max_core, 1))
    if isinstance(target, dict) or hasattr(target, "attrs"):
        kind = target.get("kind") if isinstance(target, dict) else target.kind.name
        if kind not in _VAGUE:
            raise Unsupported(f"the target's kind is {kind} and carver plans only for cuda, hip and rocm")
        return _named(str(target)) or _unnamed(kind, typical)
    if not isinstance(target, str) or target.lower().endswith(".toml"):
        return resolve_target(target)
    if (name := target.strip().lower().removesuffix(":0")) in _VAGUE:
        return _unnamed(name, typical)
    if name.partition(" ")[0] in ("llvm", "c", "metal"):
        raise Unsupported(f"the target is {target} and carver plans only for cuda, hip and rocm")
    if (row := _named(name)) or "/" not in name:
        return row or resolve_target(target)
    require_tir()  # Only TVM knows the architectures of its other tags.
    import tvm

    if name not in tvm.target.list_tags():
        raise InvalidArgument(
            f"TVM has no tag {target!r}; give a name such as 'h100' or an architecture such as 'sm_90a'"
        )
    return _row_of(tvm.target.Target(name), typical)


def _named(text: str) -> Target | None:
    """Return the row of the product that the text ends a word with, or else of its architecture."""
    words = re.sub(r"rtx[ -]", "rtx", text.lower())
    product = next((row for row in targets._TARGETS if re.search(rf"\b{row.name}\b", words)), None)
    if (found := _ARCHITECTURE.search(words)) is None:
        return product
    try:
        row = targets._by_name(found[0])
    except Unsupported:
        for pattern, (name, lacking) in _STAND_INS.items():
            if re.fullmatch(pattern, found[0]):
                row = targets._by_name(name)
                return replace(row, name=found[0], arch=found[0], features=row.features - lacking)
        raise
    return product if product and product.arch == row.arch else row


def _unnamed(kind: str, typical: str) -> Target:
    typical = CDNA._TYPICAL if kind in ("hip", "rocm") and typical == CUDA._TYPICAL else typical
    with suppress(Unavailable):
        product, arch, sms = attached(0)
        if kind == "auto" or (kind == "cuda") == arch.startswith("sm_"):
            row = _named(f"{product} {arch}")
            assert row is not None
            return replace(row, sms=sms)
    default = _named(os.environ.get("TILELANG_DEFAULT_TARGET", ""))
    if default and (kind == "auto" or (kind == "cuda") == (default.kind == "cuda")):
        return default
    warnings.warn(f"no GPU is attached for {kind!r}, so carver plans for {typical}; name yours instead", stacklevel=5)
    return targets._by_name(typical)


def attached(index: int) -> tuple[str, str, int]:
    """Return a GPU's product, architecture and SMs. AMD's are known through torch, if the program has imported it."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.version.hip and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(index)
        return gpu.name, gpu.gcnArchName, gpu.multi_processor_count
    return _device.describe(index)


def check_sm_version(arch: str) -> int:
    """Return the number in a name such as "sm_90a", or -1 for any other name."""
    digits = arch.removeprefix("sm_").rstrip(ascii_letters)
    return int(digits) if digits.isdecimal() else -1


def is_cuda_arch(arch: TileDevice) -> bool:
    return isinstance(arch, CUDA)


def is_cdna_arch(arch: TileDevice) -> bool:
    return isinstance(arch, CDNA)


def is_rdna_arch(arch: TileDevice) -> bool:
    return isinstance(arch, RDNA)


def is_volta_arch(arch: TileDevice) -> bool:
    return _version(arch) in range(70, 80)


def is_ampere_arch(arch: TileDevice) -> bool:
    return _version(arch) in range(80, 89)


def is_ada_arch(arch: TileDevice) -> bool:
    return _version(arch) == 89


def is_hopper_arch(arch: TileDevice) -> bool:
    return _version(arch) == 90


def has_mma_support(arch: TileDevice) -> bool:
    return _version(arch) >= 80


def _version(arch: TileDevice) -> int:
    return arch.sm_version if isinstance(arch, CUDA) else -1


def is_tensorcore_supported_precision(in_dtype: Any, accum_dtype: Any, arch: TileDevice) -> bool:
    """Whether a matrix instruction multiplies these types exactly. A sum in float32 also serves a float16 one."""
    row = get_arch(arch)._row()
    element, total = element_type("in_dtype", in_dtype, row), element_type("accum_dtype", accum_dtype, row)
    total = "float32" if element == total == "float16" else total
    return element != "float32" and any(
        (each.a_dtype, each.b_dtype, each.sum_dtype) == (element, element, total) and each.feature in row.features
        for each in CATALOGUE.values()
    )


def element_type(name: str, dtype: Any, row: Target | None = None) -> str:
    """Return the name of a type that is given as text, or as tilelang's, TVM's, torch's or NumPy's."""
    if (found := _element_type(name, dtype)) == "float8_e4m3":  # To tilelang it is whichever e4m3 the GPU has.
        return FNUZ[0] if row and "fnuz" in row.features else E4M3
    if found not in _ELEMENTS:
        raise InvalidArgument(f"{name} must be a type such as 'float16', got {dtype!r}.{_nearest(found, _ELEMENTS)}")
    return found
