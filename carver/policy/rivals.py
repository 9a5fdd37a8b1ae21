"""The first choice beside those that it beat, and beside the roofline."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from carver._config import SCALAR, config_of
from carver.hint import Hint
from carver.intrinsics.catalogue import CATALOGUE
from carver.policy import compiler_search, cost, search, space
from carver.policy.steps import macs_per_clock
from carver.problem import Problem
from carver.targets import Target

_HINTS_SEARCHED = 128  # A tile has several rings, so these are some twenty tiles.
_ADDED = ("fixed", "prepass", "second kernel")  # The other costs overlap.
_TIE = 0.01


class Candidate(NamedTuple):
    hint: Hint
    estimate: cost.Estimate

    @property
    def family(self) -> str:
        return SCALAR if self.hint.instruction == SCALAR else CATALOGUE[self.hint.instruction].family

    @property
    def bound(self) -> str:
        return max(self.estimate.parts_us, key=lambda name: self.estimate.parts_us[name])


class Roofline(NamedTuple):
    flops: int
    bytes: float  # that any kernel must move
    flops_per_us: float
    bytes_per_us: float

    @property
    def us(self) -> float:
        return max(self.flops / self.flops_per_us, self.bytes / self.bytes_per_us)

    @property
    def is_memory_bound(self) -> bool:
        return self.bytes / self.bytes_per_us > self.flops / self.flops_per_us


def roofline(problem: Problem, target: Target, hint: Hint, tokens: int) -> Roofline:
    """The peak is that of the GPU's fastest instruction for elements as wide as the hint's."""
    row = CATALOGUE[hint.instruction]
    if row.llvm:
        macs = macs_per_clock(row, target)
    else:
        macs = target.double_macs_per_clock if row.bits == 64 else target.matrix_macs_per_clock * 16 / row.bits
    return Roofline(
        2 * (problem.batch or 1) * prod(problem._extents(tokens)),
        cost.least_bytes(problem, tokens),
        2e3 * macs * target.sms * target.clock_ghz,
        1e3 * target.memory_gb_per_s,
    )


def for_carver(problem: Problem, target: Target, chosen: Hint, tokens: int) -> list[Candidate]:
    """Return a choice, then the best of other tiles and of each other family. Symbolic extents are `tokens`."""
    fixed = replace(problem, m=tokens) if problem.m is None else problem
    fixed = replace(fixed, n=tokens) if problem.n is None else fixed
    families = dict.fromkeys(rows[0].family for rows in space.usable_series(problem, target))
    hints = [chosen, *search.rank(fixed, target, _HINTS_SEARCHED)]
    hints += filter(None, (search.best_of_family(problem, target, tokens, family) for family in families))
    return _one_a_tile(Candidate(hint, cost.estimate(config_of(problem, hint, target), tokens)) for hint in hints)


def for_compiler(problem: Problem, target: Target, compiler: str) -> list[Candidate]:
    pairs = [*compiler_search.ranked(problem, target, compiler, 1)]
    pairs += compiler_search.best_by_tile(problem, target, compiler)
    return _one_a_tile(Candidate(*pair) for pair in pairs)


def _one_a_tile(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Keep the first in its place, and the fastest of every other tile in the order of their times."""
    first, *others = candidates
    kept: dict[tuple[str, int, int], Candidate] = {}
    for each in (first, *sorted(others, key=lambda other: other.estimate.us)):
        kept.setdefault((each.family, each.hint.block_m, each.hint.block_n), each)
    return list(kept.values())


def why_it_lost(loser: Candidate, winner: Candidate) -> str:
    """Name the cost that accounts for the most of the gap. One that overlaps a far larger one hardly counts."""
    theirs, ours = loser.estimate.parts_us, winner.estimate.parts_us
    gap = loser.estimate.us - winner.estimate.us
    if gap < _TIE * winner.estimate.us:
        pruned = "faster at this size, but the search pruned it or ranked a whole range of tokens"
        return "a tie" if gap > -_TIE * winner.estimate.us else pruned
    largest = max(us for name, us in theirs.items() if name not in _ADDED)
    excess = {
        name: (us - ours.get(name, 0)) * (1 if name in _ADDED else (us / largest) ** 2) for name, us in theirs.items()
    }
    name, blocks = max(excess, key=lambda name: excess[name]), loser.estimate.blocks
    if excess[name] < gap / 10:
        return f"its {blocks} blocks land on the SMs less evenly"
    return f"{name} {theirs[name]:.1f} us against {ours.get(name, 0):.1f}, in a grid of {blocks}"
