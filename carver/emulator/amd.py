"""AMD's instructions, which reach TIR as calls of LLVM's intrinsics."""

from collections.abc import Mapping
from functools import partial

from tvm import ir
from tvm.target import codegen

from carver.emulator import amd_banks, amd_barriers, amd_data, amd_matrix, amd_tensor_loads
from carver.emulator.amd_architectures import architecture
from carver.emulator.amd_operands import Entry, Intrinsic
from carver.emulator.expressions import Blocking, Compiler
from carver.emulator.faults import EmulationError
from carver.emulator.launch import Launch, Vendor
from carver.emulator.places import Evaluator

_INTRINSICS = {
    f"llvm.{name}": entry
    for module in (amd_barriers, amd_data, amd_matrix, amd_tensor_loads)
    for name, entry in module.ENTRIES.items()
}
# The functions that carver links into a kernel.
_FUNCTIONS = {
    **amd_matrix.WRAPPED,
    "carver_global_address": Entry(partial(amd_data.address, "global")),
    "carver_shared_address": Entry(partial(amd_data.address, "shared")),
}


def _compile(compiler: Compiler, call: ir.Call, name: str, entries: Mapping[str, Entry]) -> Evaluator | Blocking:
    if name not in entries:
        raise EmulationError(f"unknown instruction {name}: the emulator has no semantics for it")
    entry, gpu = entries[name], architecture(compiler.architecture)
    if entry.feature is not None and entry.feature not in gpu.features:
        raise EmulationError(f"{gpu.name} has no instruction {name}")
    operands = list(call.args)[1:]
    return entry.compile(Intrinsic(compiler=compiler, architecture=gpu, name=name, call=call, operands=operands))


def _intrinsic(compiler: Compiler, call: ir.Call) -> Evaluator | Blocking:
    return _compile(compiler, call, str(codegen.llvm_get_intrinsic_name(int(call.args[0]))), _INTRINSICS)


def _function(compiler: Compiler, call: ir.Call) -> Evaluator | Blocking:
    return _compile(compiler, call, call.args[0].value, _FUNCTIONS)


def _check(launch: Launch) -> None:
    gpu = architecture(launch.program.architecture)
    if launch.warp_size != gpu.wave_size:
        raise EmulationError(f"{launch.name}: a wave of {gpu.name} has {gpu.wave_size} lanes, not {launch.warp_size}")
    size = launch.dynamic_shared_bytes + sum(allocation.size or 0 for allocation in launch.program.shared)
    if size > gpu.lds_bytes:
        raise EmulationError(f"{launch.name}: needs {size} bytes of LDS, and {gpu.name} has {gpu.lds_bytes}")


AMD = Vendor(
    device={
        "tirx.call_llvm_intrin": _intrinsic,
        "tirx.call_llvm_pure_intrin": _intrinsic,
        "tirx.call_pure_extern": _function,
        "tirx.tvm_storage_sync": amd_barriers.storage_sync,
    },
    host={},
    max_threads=1024,
    max_grid=(2**31 - 1, 65535, 65535),
    max_cluster=1,
    shared_start=0,
    shared_buffer=amd_banks.Lds,
    check=_check,
)
