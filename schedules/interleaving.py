"""Sorting few tokens along k, by a workspace that is [tile][k][token].

What the tokens have at one k then moves as a whole, so the prepass is one load and one store deep, with no shared
memory between them. ldmatrix transposes it back.
"""

from tvm import tirx

from carver._config import Config
from carver._rounding import ceil_div, round_up
from carver._stage import TMA_BOX
from carver._tir import Expr, cast, uses
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import elements, grid, prepass
from carver.schedules.arrays import words_matrix
from carver.schedules.sorting import Sorting
from carver.schedules.streams import SharedMemory

_THREADS = 64  # Small blocks spread over all the SMs, and so the next kernel's land more evenly.
_TOKENS = ALIGNMENT // 2  # of one piece


def workspace(match: Match, config: Config, most_tokens: int | None) -> Matrix:
    """Return room for whole steps of whole tiles, in the longest rows that TMA copies."""
    hint, batch = config.hint, match.batch.extent if uses(match.a.value, match.batch.index) else 1
    m = match.m.extent if most_tokens is None or match.tokens is not match.m else tirx.min(match.m.extent, most_tokens)
    rows = round_up(int(match.k.extent), hint.block_k) * hint.block_m // (2 * TMA_BOX)
    return words_matrix((m + (hint.block_m - 1)) // hint.block_m * rows, TMA_BOX, batch, name="workspace")


def _byte(block_m: int, k: Index, token: Index) -> Index:
    """Return where a piece lies. Eight of k that ldmatrix reads together fall in different banks."""
    width = 2 * block_m
    return k * width + (emit.swizzle(k, 2 * token, width) if width % 32 == 0 else 2 * token)


def emit_kernel(match: Match, config: Config, space: Matrix, order: Sorting) -> None:
    """Each thread moves one k of eight tokens. Its neighbours have the rest of that k, and so of its sectors."""
    hint, size, value = config.hint, int(match.k.extent), match.a.value
    length, abreast = round_up(size, hint.block_k), hint.block_m // _TOKENS
    rows, across = length * abreast * prepass.WORDS // space.columns, ceil_div(length * abreast, _THREADS)
    tiles, waits_late = cast("int32", space.rows // rows), hint.dependent_launch and prepass.is_one_load(value)
    with grid.threads(cast("int32", space.batch) * tiles * across, _THREADS, cluster=1) as (block, _, thread):
        prepass.let_next_kernel_in(hint.dependent_launch)
        if hint.dependent_launch:
            shared = SharedMemory(prepass.BYTES_BESIDE_A_RING if config.blocks_per_sm > 1 else 4 * _THREADS)
            thread = thread if waits_late else prepass.after_previous_kernel(shared, thread, _THREADS)
        batch, tile = (emit.let("tile", part(block // across, tiles)) for part in (tirx.truncdiv, tirx.truncmod))
        index = emit.let("index", block % across * _THREADS + thread)
        k, token = index // abreast, index % abreast * _TOKENS
        with emit.when(k < length):
            pair = emit.allocate("places", 1)[0]
            machine().load_global([pair], order.places[0, elements.last(match.k, k) // 2])
            place = emit.let("place", tirx.Select(k < size, cast("int32", pair >> u32(k % 2 * 16) & u32(0xFFFF)), k))
            piece = (block // across * length * abreast) + _byte(hint.block_m, place, token) // ALIGNMENT
            piece = emit.hidden("piece", piece)

            def half(i: int) -> Expr:
                if i >= (match.m.size or _TOKENS):
                    return u32(0)
                at = batch, elements.last(match.m, tile * hint.block_m + token + i), elements.last(match.k, k)
                element = elements.at(match, "b", value.astype(config.instruction.b_dtype), *at)
                return u32(tirx.reinterpret("uint16", element))

            words = [emit.kept_if(k < size, half(i) | half(i + 1) << u32(16)) for i in range(0, _TOKENS, 2)]
            destination = emit.flat_view(space.buffer, "uint32")[cast("int64", piece) * prepass.WORDS]
            machine().store_global(destination, prepass.loaded_after_wait(words) if waits_late else words)


def load(
    registers: list[Expr], block_m: int, tile: Index, shared: SharedMemory, lane: Expr, m: Index, k: Index
) -> None:
    """Fill the fragments of the eight tokens from `m`, of the tile at an offset. Each register is for eight more k."""
    start = tile + 2 * block_m * k + _byte(block_m, lane, m)
    for i in range(0, len(registers), 4):
        address = shared.at(start + 2 * block_m * 8 * i)
        ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", *registers[i : i + 4], address)
