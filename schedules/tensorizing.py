"""Putting the registered intrinsic into a kernel: TVM tensorizes a plain loop nest, whose tiles then get real homes."""

from collections.abc import Callable, Mapping

import tvm
from tvm import s_tir, sym, tirx
from tvm.tirx.script import builder as T

from carver import _tir
from carver._tir import Expr, Load
from carver.intrinsics import emit, tensor_intrins
from carver.intrinsics.catalogue import Instruction

# Where the element at (row, column) of a logical tile is kept. Registers are uint32, whatever the tile's type.
Home = Callable[[Expr, Expr], Expr]

# wgmma's intrinsic waits for its own result. A template issues a chunk of them and waits once.
_COMPLETION = ("wgmma_fence", "wgmma_commit_group", "wgmma_wait_group")


def multiply(
    row: Instruction,
    shape: tuple[int, int, int],
    homes: Mapping[str, Home],
    *,
    overwrites: bool = False,
    shared_a: bool = False,
) -> None:
    """Emit C += A * B for a tile of `shape` (m, n, k), given the homes of a, b, c and any a_scales and b_scales.

    With `overwrites`, wgmma computes C = A * B. With `shared_a`, a's home is in shared memory.
    """
    tiles = tensor_intrins.tiles(row, *shape, matched=False, shared_a=shared_a)
    schedule = s_tir.Schedule(emit.function(list(tiles.values()), lambda: tensor_intrins.accumulate(row, **tiles)))
    loops = schedule.get_loops(schedule.get_sblock("multiply"))
    (i, i_inner), (j, j_inner), (k, k_inner) = (
        schedule.split(loop, [None, size]) for loop, size in zip(loops, (row.m, row.n, row.k), strict=True)
    )
    schedule.reorder(k, i, j, i_inner, j_inner, k_inner)
    for loop in (k, i, j):
        schedule.unroll(loop)
    schedule.tensorize(i_inner, tensor_intrins.multiply(row, shared_a=shared_a))
    passes = s_tir.transform
    lowering = [passes.ConvertBlocksToOpaque(), passes.LowerMatchBuffer(), passes.LowerOpaqueBlock()]
    func = tvm.transform.Sequential(lowering)(schedule.mod)["main"]
    body = _moved(func.body, {buffer: homes[name] for name, buffer in zip(tiles, func.params, strict=True)})
    body = _without_copies(body) if row.sum_dtype == "int32" else body
    body = emit.with_linear_descriptors(body) if row.family == "wgmma" else body
    if overwrites:  # Its one boolean operand says whether to add to C.
        adds = _tir.find(body, tirx.For)[-1].loop_var > 0 if shape[2] > row.k else tirx.const(False)

        def with_flag(call: tvm.ir.Call) -> Expr:
            return _tir.replace_part(call, tirx.const(True), adds) if "wgmma" in getattr(call.op, "name", "") else call

        body = _tir.rewrite(body, tvm.ir.Call, with_flag)
    T.add_to_parent(body)


def _moved(body: tirx.Stmt, homes: Mapping[_tir.Buffer, Home]) -> tirx.Stmt:
    def home_of(buffer: _tir.Buffer, indices: list[Expr]) -> Expr:
        i, j = map(sym.Analyzer().simplify, indices)
        return homes[buffer](i, j.base if isinstance(j, tirx.Ramp) else j)

    def change(node: Load | tirx.BufferStore | tvm.ir.Call | tirx.Evaluate) -> Expr | tirx.Stmt:
        if isinstance(node, Load) and node.source in homes:
            home = home_of(node.source, node.indices)
            return home if node.source.scope() != "local" else _as(_tir.dtype_of(node), home)
        if isinstance(node, tirx.BufferStore) and node.buffer in homes:
            home = home_of(node.buffer, node.indices)
            return tirx.BufferStore(home.source, _as(_tir.dtype_of(home), node.value), home.indices)
        if _calls(node, "reinterpret"):
            return _as(_tir.dtype_of(node), node.args[0])
        if isinstance(node, tirx.Evaluate) and _calls(node.value, *_COMPLETION):
            return tirx.Evaluate(0)
        return node

    return _tir.rewrite(body, (Load, tirx.BufferStore, tvm.ir.Call, tirx.Evaluate), change)


def _without_copies(body: tirx.Stmt) -> tirx.Stmt:
    """Have an integer instruction update the sums' homes, which are unsigned, and not a copy of them."""

    def is_copy(node: Expr | tirx.Stmt) -> bool:
        buffer = node.source if isinstance(node, Load) else getattr(node, "buffer", None)
        return buffer is not None and buffer.name == tensor_intrins.UNSIGNED_SUMS

    homes = {int(store.indices[0]): store.value for store in _tir.find(body, tirx.BufferStore) if is_copy(store)}
    statements = (tirx.BufferStore, tirx.AllocBuffer)
    body = _tir.rewrite(
        body, statements, lambda x: tirx.Evaluate(0) if is_copy(x) or is_copy(getattr(x, "value", x)) else x
    )
    return _tir.rewrite(body, Load, lambda load: homes[int(load.indices[0])] if is_copy(load) else load)


def _as(dtype: str, value: Expr) -> Expr:
    value = value.args[0] if _calls(value, "reinterpret") else value
    return value if _tir.dtype_of(value) == dtype else tirx.reinterpret(dtype, value)


def _calls(node: Expr, *names: str) -> bool:
    return isinstance(node, tvm.ir.Call) and getattr(node.op, "name", "").rpartition(".")[2] in names
