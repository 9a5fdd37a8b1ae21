"""From a Relax module to an executable."""

from collections import Counter
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend import cuda, rocm

from carver._api import resolve_target
from carver._building import toolchain, tvm_target
from carver.errors import InvalidArgument
from carver.relax._buffers import fuse_tir
from carver.relax._export import with_machine_code
from carver.relax._fuse import FuseDequantize
from carver.relax._lift import LiftRepack
from carver.relax._schedule import ScheduleMatmul
from carver.relax._stock import fold_constants, legalize, schedule_the_rest
from carver.relax._weights import check_shapes
from carver.targets import Target

_STOCK = {"cuda": cuda.pipeline, "rocm": rocm.pipeline}


def compile(mod: tvm.IRModule, target: Any, *, tf32: bool = False) -> tvm.runtime.Executable:
    """Build a Relax module: carver schedules its matmuls and dlight everything else. Needs no GPU.

    `tf32` allows float32 operands to be cut to 10 bits of mantissa, for the tensor cores.
    """
    check_module(mod)
    row = resolve_target(target)
    host = target.host if isinstance(target, tvm.target.Target) and target.host else "llvm"
    with tvm_target(row, host) as built_for, toolchain(row):
        passes = [
            scheduling(row, built_for, tf32=tf32),
            *_STOCK[row.kind].dataflow_lower_passes(built_for),
            *_STOCK[row.kind].finalize_passes(built_for),
        ]
        executable = tvm.compile(mod.clone(), built_for, relax_pipeline=tvm.transform.Sequential(passes))
    return with_machine_code(executable, row.arch)


def check_module(mod: Any) -> None:
    if not isinstance(mod, tvm.IRModule) or not any(isinstance(f, relax.Function) for f in mod.functions.values()):
        raise InvalidArgument(
            f"expected an IRModule with a Relax function, got {type(mod).__name__}; use carver.compile for a PrimFunc"
        )
    symbols = Counter(str(f.attrs["global_symbol"]) for f in mod.functions.values() if "global_symbol" in f.attrs)
    for symbol in (symbol for symbol, count in symbols.items() if count > 1):
        remedy = 'make a PrimFunc private with func.without_attr("global_symbol")'
        raise InvalidArgument(f"several functions of the module have the global_symbol {symbol!r}; {remedy}")
    check_shapes(mod)


def scheduling(row: Target, target: tvm.target.Target, *, tf32: bool = False) -> tvm.transform.Pass:
    """Return the passes that leave every function of a module scheduled."""
    return tvm.transform.Sequential(
        [fusing(row, target), ScheduleMatmul(row, tf32=tf32), LiftRepack(), schedule_the_rest(row)]
    )


def fusing(row: Target, target: tvm.target.Target) -> tvm.transform.Pass:
    """Return the passes that make one function of each matmul with its dequantize and its epilogue."""
    transform = relax.transform
    return tvm.transform.Sequential(
        [
            *_STOCK[row.kind].library_dispatch_passes(target),
            legalize(),
            transform.ConvertToDataflow(1),  # FuseOps looks only inside dataflow blocks.
            transform.CanonicalizeBindings(),
            FuseDequantize(),
            transform.AnnotateTIROpPattern(),
            fold_constants(),
            transform.FuseOps(),
            fuse_tir(),
        ]
    )
