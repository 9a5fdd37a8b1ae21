"""GPUs as rows of numbers and features."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from carver import _gpu_file
from carver._constants import Constants
from carver.errors import InvalidArgument, Unsupported, _unknown

__all__ = ["Target"]

_KIB = 1024
_MIB = 1024 * _KIB
_FITTED = Constants()


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the policy and the templates know of a GPU. Nothing tests its name."""

    name: str
    arch: str
    kind: str = "cuda"  # of TVM's target
    features: frozenset[str]
    sms: int
    clock_ghz: float  # at which the datasheet gives the tensor cores' rate
    matrix_macs_per_clock: int  # per SM, 16-bit operands and a 32-bit sum
    mma_share: float = 1.0  # of that rate that mma.sync reaches
    double_macs_per_clock: int = 2  # per SM, in float64 on NVIDIA's tensor cores
    memory_gb_per_s: float  # what a large copy reaches
    l2_bytes: int
    l2_bytes_per_clock: int  # per SM, at most
    shared_bytes: int  # the most that one block can have
    threads_per_sm: int = 2048
    registers_per_sm: int = 65536
    most_registers: int = 255  # of a thread
    most_threads: int = 1024  # of a block
    lanes: int = 32  # of a warp
    schedulers: int = 4  # of an SM, each with its own share of the registers
    bank_bytes: int = 128  # of all the banks of shared memory together
    reserved_shared_bytes: int = _KIB  # that the driver takes for each resident block
    chiplets: int = 1  # with an L2 each, to which blocks are dealt in turn
    tensor_columns: int = 0  # of tensor memory in an SM
    cluster_blocks: int = 1  # the largest portable cluster
    # A cluster of three or more blocks must fit in one of these sets of SMs. The other SMs take only pairs.
    cluster_domains: tuple[int, ...] = ()
    constants: Constants = _FITTED


_AMPERE = frozenset({"mma", "dmma"})
_ADA = _AMPERE | {"fp8"}
_HOPPER = _ADA | {"tma", "dependent_launch", "wgmma", "wide_dmma"}

_ARCHITECTURE_SPECIFIC = {"wgmma", "tcgen05", "mma_block_scale"}

_A100 = Target(
    name="a100",
    arch="sm_80",
    features=_AMPERE,
    sms=108,
    clock_ghz=1.41,
    matrix_macs_per_clock=1024,
    double_macs_per_clock=64,
    memory_gb_per_s=1750,
    l2_bytes=40 * _MIB,
    l2_bytes_per_clock=47,
    shared_bytes=163 * _KIB,
)
_RTX4090 = Target(
    name="rtx4090",
    arch="sm_89",
    features=_ADA,
    sms=128,
    clock_ghz=2.52,
    matrix_macs_per_clock=256,
    memory_gb_per_s=920,
    l2_bytes=72 * _MIB,
    l2_bytes_per_clock=24,
    shared_bytes=99 * _KIB,
    threads_per_sm=1536,
)
_H100 = Target(
    name="h100",
    arch="sm_90a",
    features=_HOPPER,
    sms=132,
    clock_ghz=1.83,
    matrix_macs_per_clock=2048,
    mma_share=0.62,
    double_macs_per_clock=128,
    memory_gb_per_s=3000,
    l2_bytes=50 * _MIB,
    l2_bytes_per_clock=64,
    shared_bytes=227 * _KIB,
    cluster_blocks=8,
    cluster_domains=(16,) * 7 + (8,),  # Cards differ. This fits where two of them needed a second wave.
)

# With no GPU attached, TVM compiles AMD's kernels for blocks of at most 256 threads.
_MI300X = Target(
    name="mi300x",
    arch="gfx942",
    kind="rocm",
    features=frozenset({"cdna3", "fnuz"}),
    sms=304,
    clock_ghz=2.1,
    matrix_macs_per_clock=1024,
    memory_gb_per_s=4300,
    l2_bytes=32 * _MIB,
    l2_bytes_per_clock=54,
    shared_bytes=64 * _KIB,
    registers_per_sm=4 * 512 * 64,
    most_registers=512,
    most_threads=256,
    lanes=64,
    reserved_shared_bytes=0,
    chiplets=8,
)
_RX9070XT = replace(
    _MI300X,
    name="rx9070xt",
    arch="gfx1201",
    features=frozenset({"rdna4", "split_barrier"}),
    sms=64,
    clock_ghz=2.97,
    matrix_macs_per_clock=512,
    memory_gb_per_s=590,
    l2_bytes=8 * _MIB,
    l2_bytes_per_clock=32,
    threads_per_sm=1024,
    registers_per_sm=2 * 1536 * 32,
    most_registers=256,
    lanes=32,
    schedulers=2,
    chiplets=1,
)

# The first row of an architecture stands for it.
_TARGETS = (
    _A100,
    replace(
        _RTX4090,
        name="rtx3090",
        arch="sm_86",
        features=_AMPERE,
        sms=82,
        clock_ghz=1.70,
        memory_gb_per_s=850,
        l2_bytes=6 * _MIB,
    ),
    _RTX4090,
    _H100,
    replace(_H100, name="h200", memory_gb_per_s=4300),
    # Blackwell runs Hopper's copies and clusters and Ampere's mma.sync, but not wgmma.
    replace(
        _H100,
        name="b200",
        arch="sm_100a",
        features=_HOPPER - {"wgmma"} | {"tcgen05"},
        sms=148,
        clock_ghz=1.86,
        matrix_macs_per_clock=4096,
        mma_share=0.25,
        double_macs_per_clock=64,
        tensor_columns=512,
        memory_gb_per_s=7000,
        cluster_domains=(16,) * 8,
        l2_bytes=126 * _MIB,
    ),
    replace(
        _RTX4090,
        name="rtx5090",
        arch="sm_120a",
        features=_HOPPER - {"wgmma"} | {"mma_block_scale"},
        sms=170,
        clock_ghz=2.41,
        memory_gb_per_s=1600,
        l2_bytes=96 * _MIB,
    ),
    _MI300X,
    replace(
        _MI300X,
        name="mi355x",
        arch="gfx950",
        features=frozenset({"cdna3", "cdna4"}),
        sms=256,
        clock_ghz=2.4,
        matrix_macs_per_clock=2048,
        memory_gb_per_s=6500,
        shared_bytes=160 * _KIB,
        bank_bytes=256,
    ),
    _RX9070XT,
    # AMD has published few figures for it. These are a simulator's settings, and the bandwidths are guesses.
    replace(
        _RX9070XT,
        name="mi455x",
        arch="gfx1250",
        features=frozenset({"gfx1250", "split_barrier", "tdm"}),
        sms=256,
        clock_ghz=2.7,
        matrix_macs_per_clock=4096,
        memory_gb_per_s=18000,
        l2_bytes=192 * _MIB,
        l2_bytes_per_clock=128,
        shared_bytes=320 * _KIB,
        threads_per_sm=2048,
        registers_per_sm=4 * 1024 * 32,
        most_registers=512,  # A wave can have 1024, and LLVM 22 gives it no more than these.
        schedulers=4,
        bank_bytes=256,
        chiplets=8,
    ),
)


def _by_name(text: str) -> Target:
    """Return the row for a product name or an architecture, or the one that a TOML file describes."""
    return _gpu_file.read(Path(text), _known) if text.lower().endswith(".toml") else _known(text)


def _known(text: str) -> Target:
    # ROCm's names go on with features, as in gfx942:xnack-
    name = re.sub(r"nvidia|geforce|amd|instinct|radeon|[\s_-]", "", text.lower().partition(":")[0])
    for row in _TARGETS:
        if name in (row.name, arch := row.arch.replace("_", ""), arch.removesuffix("a")):
            return row
    products = [row.name for row in _TARGETS]
    if name.startswith(("sm", "gfx")):
        architectures = sorted({row.arch for row in _TARGETS})
        raise Unsupported(f"carver has no row for the architecture {text}; use one of {architectures}")
    raise InvalidArgument(f"{_unknown('target', text, [*products, 'auto'])}, or a GPU of your own in a .toml file")


def _from_tvm(target: Any) -> Target:
    """Return the row for a `tvm.target.Target`."""
    if target.kind.name in ("rocm", "hip"):  # The second is tilelang's name for it.
        if "mcpu" not in target.attrs:
            raise Unsupported('the AMD target names no architecture; add one, as in "mcpu": "gfx942"')
        return _by_name(str(target.attrs["mcpu"]))
    if target.kind.name != "cuda":
        raise Unsupported(f"the target's kind is {target.kind.name} and carver builds only for cuda and rocm")
    if "arch" not in target.attrs:
        raise Unsupported('the cuda target names no architecture; add one, as in {"kind": "cuda", "arch": "sm_90a"}')
    return _by_name(str(target.attrs["arch"]))


def _exactly_as_tvm_builds(target: Any) -> Target:
    """Return the row for a target that stock TVM will build for: without the `a` in its name it lacks some features."""
    row = _from_tvm(target)
    arch = str(target.attrs.get("arch", row.arch))
    return row if arch == row.arch else replace(row, arch=arch, features=row.features - _ARCHITECTURE_SPECIFIC)


def _from_device(product: str, arch: str, sms: int) -> Target:
    """Return the row of an attached GPU: its product's if there is one, else its architecture's."""
    row = _by_name(arch)
    words = product.lower().replace(" ", "")
    row = next((other for other in _TARGETS if other.arch == row.arch and other.name in words), row)
    return replace(row, sms=sms)
