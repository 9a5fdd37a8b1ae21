"""A first kernel that writes the tokens as the instruction reads them, when no copy can bring them as they lie.

Without it every tile along n computes its tokens again, with the few warps that can be spared for that.
"""

from tvm import tirx

from carver._rounding import ceil_div, round_up
from carver._tir import Expr, Load, bits_of, cast, dtype_of, find, replace_part, same, uses
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.catalogue import LINE, WARP, Instruction
from carver.intrinsics.emit import ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import elements, grid
from carver.schedules.arrays import SECTOR_WORDS, words_matrix
from carver.schedules.streams import SharedMemory

_THREADS, _MOST_THREADS = 128, 512
_MOST_TOKENS_IN_SMALL_BLOCKS = 128  # They fit beside a ring, but the next kernel waits until all of them have started.
# Asking for this much has an SM divide its L1 as it does for a ring, so that it can hold both kernels' blocks.
BYTES_BESIDE_A_RING = 13 * 1024
WORDS = ALIGNMENT // 4  # that one thread writes


def workspace(match: Match, row: Instruction) -> Matrix:
    """Return rows of the instruction's type, which zeros fill up. Each begins a line, where TMA is fastest."""
    batch = match.batch.extent if uses(_tokens(match, row), match.batch.index) else 1
    width = ceil_div(int(match.k.extent) * row.bits, 32 * SECTOR_WORDS) * SECTOR_WORDS
    return words_matrix(match.m.extent, width, batch, name="workspace", alignment=LINE // 4)


def _tokens(match: Match, row: Instruction) -> Expr:
    return match.a.elements.value if match.a.elements and row.bits < 16 else match.a.value


def emit_kernel(
    match: Match, row: Instruction, space: Matrix, tokens: int | None, *, dependent_launch: bool, shares_sms: bool
) -> None:
    """Each thread writes 16 bytes, of at most `tokens` rows. `shares_sms` says that the next kernel leaves room."""
    # Neighbouring lanes read neighbouring elements, and the block's other warps write the rest of their sectors.
    value = _tokens(match, row)
    along_k = elements.lies_along_k(match, value)
    rows, threads = 1 if along_k else WARP, _THREADS
    if along_k and (tokens is None or tokens > _MOST_TOKENS_IN_SMALL_BLOCKS):
        length = space.columns // WORDS
        threads = round_up(ceil_div(length, ceil_div(length, _MOST_THREADS)), _THREADS)
    count = elements.piece_bytes(match, row, "b", value) // 4
    abreast, turns, last = threads // rows, WORDS // count, space.columns // count - 1
    across, down = ceil_div(space.columns, abreast * WORDS), cast("int32", (space.rows + (rows - 1)) // rows)
    waits_late = dependent_launch and is_one_load(value)
    with grid.threads(cast("int32", space.batch) * down * across, threads, cluster=1) as (block, _, thread):
        let_next_kernel_in(dependent_launch)
        if dependent_launch:
            shared = SharedMemory(BYTES_BESIDE_A_RING if shares_sms else 4 * threads)
            thread = thread if waits_late else after_previous_kernel(shared, thread, threads)
        batch = emit.let("batch", tirx.truncdiv(block // across, down))
        m = emit.let("m", tirx.truncmod(block // across, down) * rows + thread % rows)
        first = emit.let("piece", block % across * abreast * turns + thread // rows)
        pieces = [first + turn * abreast for turn in range(turns)]
        with emit.when(tirx.all(m < space.rows, first <= last)):
            words = [word for piece in pieces for word in piece_of(match, row, batch, m, piece, count)]
            words = [emit.let("word", word) for word in (loaded_after_wait(words) if waits_late else words)]
            for turn, piece in enumerate(pieces):
                with emit.when(piece <= last):
                    destination = space.buffer[cast("int64", batch) * space.rows + m, piece * count]
                    machine().store_global(destination, words[turn * count : (turn + 1) * count])


def piece_of(match: Match, row: Instruction, batch: Expr, m: Expr, piece: Expr, count: int = WORDS) -> list[Expr]:
    length = 32 * count // row.bits
    words = elements.words(match, row, "b", batch, m, elements.last(match.k, piece, length), count)
    return [emit.kept_if(piece * length < match.k.extent, word) for word in words]


def is_one_load(value: Expr) -> bool:
    """Whether a value is an element of an array, whose address is known without reading anything."""
    return isinstance(value, Load) and len(find(value, Load)) == 1 and bits_of(value) in (8, 16, 32)


def loaded_after_wait(words: list[Expr]) -> list[Expr]:
    """Wait for the previous kernel, and load what the words read. ptxas keeps loads that are not read-only below."""
    loads: list[Load] = []
    for load in find(words, Load):
        if not any(same(load, other) for other in loads):
            loads.append(load)
    ptx("griddepcontrol.wait")
    registers = emit.allocate("elements", len(loads), f"uint{bits_of(loads[0])}")
    for i, load in enumerate(loads):
        machine().load_global([registers[i]], load)
        words = [replace_part(word, load, tirx.reinterpret(dtype_of(load), registers[i])) for word in words]
    return words


def let_next_kernel_in(dependent_launch: bool) -> None:
    """It can fetch its weights from now on. Its wait for this kernel is also one for those before."""
    if dependent_launch:
        ptx("griddepcontrol.launch_dependents")


def after_previous_kernel(shared: SharedMemory, thread: Expr, threads: int) -> Expr:
    """Wait for it, and return the thread's index in a form that is known only afterwards.

    ptxas would hoist a read-only load above the wait, unless its address depends on a load that must stay below.
    """
    address, index = shared.at(4 * thread), emit.allocate("thread", 1)
    ptx("griddepcontrol.wait")
    ptx("st.volatile.shared.b32", address, u32(thread))
    ptx("ld.volatile.shared.b32", index[0], address)
    return emit.let("own", (index[0] % u32(threads)).astype("int32"))
