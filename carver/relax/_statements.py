"""Taking apart and putting together functions whose body is a list of loop nests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm import s_tir, tirx

from carver._tir import Buffer, Var, buffers_of, find, fresh_copy


def statements_of(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    body = func.body.block.body if isinstance(func.body, s_tir.SBlockRealize) else func.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def written_by(statements: Iterable[tirx.Stmt]) -> list[Buffer]:
    return list(dict.fromkeys(store.buffer for statement in statements for store in find(statement, tirx.BufferStore)))


def needed_for(
    statements: Sequence[tirx.Stmt], results: Iterable[Buffer], given: Iterable[Buffer] = ()
) -> list[tirx.Stmt]:
    """Return the statements that it takes to compute `results` when `given` are known."""
    wanted, known, kept = set(results), set(given), []
    for statement in reversed(statements):
        if (wanted - known).intersection(written_by([statement])):
            kept.append(statement)
            wanted |= buffers_of(statement)
    return kept[::-1]


def function_of(
    parameters: Sequence[Var], statements: Sequence[tirx.Stmt], attributes: Mapping[str, Any]
) -> tirx.PrimFunc | None:
    """Return a private function that allocates what is no parameter, or None if a size cannot be read off those."""
    allocated = [buffer for buffer in written_by(statements) if buffer not in set(parameters)]
    buffers = list(filter(tirx.is_buffer_var, parameters))
    defined = {*parameters, *(size for buffer in buffers for size in buffer.shape)}
    if set(find([size for buffer in (*buffers, *allocated) for size in buffer.shape], Var)) - defined:
        return None
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*statements), alloc_buffers=allocated)
    func = tirx.PrimFunc(list(parameters), s_tir.SBlockRealize([], True, root))
    return fresh_copy(func.with_attr({key: value for key, value in attributes.items() if key != "global_symbol"}))
