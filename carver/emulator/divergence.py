"""Steps that split a warp into strands, join them again and end them.

Lanes that finish a branch first park at its end until the others come. A GPU promises no such thing, so when
nothing else can run the scheduler lets them go on alone.
"""

from carver.emulator.ordering import Knowledge
from carver.emulator.places import Evaluator
from carver.emulator.threads import Block, Join, Strand, Wait

PARKED = Wait(lambda: False, lambda: "the rest of its warp")
FINISHED = Wait(lambda: False, lambda: "nothing")


def branch(condition: Evaluator, then: list[Evaluator], otherwise: list[Evaluator]) -> list[Evaluator]:
    test = _test(condition, skip=len(then) + 1, join=len(then) + 1 + len(otherwise))
    return [test, *then, _jump(len(otherwise)), *otherwise, _join]


def loop(condition: Evaluator, body: list[Evaluator]) -> list[Evaluator]:
    return [_test(condition, skip=len(body) + 1, join=len(body) + 1), *body, _jump(-len(body) - 2), _join]


def _jump(distance: int) -> Evaluator:
    def jump(strand: Strand) -> None:
        strand.position += distance

    return jump


def _test(condition: Evaluator, *, skip: int, join: int) -> Evaluator:
    """Distances count from the step after this one."""

    def test(strand: Strand) -> None:
        verdict = strand.split(condition(strand))
        if verdict is False:
            strand.position += skip
        elif verdict is not True:
            strand.joins.append(Join(strand.position + join, strand.active_mask()))
            strand.mask, others = verdict
            twin = Strand(strand.warp, list(strand.values), others, strand.position + skip, list(strand.joins))
            strand.warp.block.cluster.strands.append(twin)

    return test


def _join(strand: Strand) -> None:
    # Each trip on which a loop loses lanes adds a join at the same place.
    while strand.joins and strand.joins[-1].position == strand.position - 1:
        join, mask = strand.joins[-1], strand.active_mask()
        if join.parked is not None:
            mask = mask | join.parked.active_mask()
            join.parked.wait, join.parked = FINISHED, None
        strand.mask = None if mask.all() else mask
        if (mask != join.expected).any():
            join.parked, strand.wait = strand, PARKED
            return
        strand.joins.pop()


def unpark(strand: Strand) -> None:
    """Let a parked strand go on without the lanes that it was waiting for."""
    join = strand.joins.pop()
    join.expected, join.parked = join.expected & ~strand.active_mask(), None
    strand.wait = None
    strand.position -= 1


def leave(strand: Strand) -> None:
    warp, block = strand.warp, strand.warp.block
    strand.wait = FINISHED
    warp.live &= ~strand.active_bits()
    for scope in (warp, block, block.cluster):
        for barrier in scope.barriers.values():
            barrier.settle()
    if not any(member.live for member in block.warps):
        _retire(strand, block)


def _retire(strand: Strand, block: Block) -> None:
    block.exited = True
    known = Knowledge()
    for warp in block.warps:
        warp.release(known)
    for event, level in sorted(block.visits.items()):
        if not known.knows(event, level):
            visit = block.cluster.timeline.describe(event)
            raise strand.fault(f"the block has exited without waiting for {visit}, which touches its shared memory")
    for check in block.at_exit:
        check(strand)
