"""Ranking hints, and choosing one for each range of token counts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from heapq import nsmallest
from itertools import chain, islice
from math import prod
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from carver._config import SCALAR, Config, TensorConfig, config_of
from carver._rounding import ceil_div
from carver._stage import SORTED_TOKENS
from carver._violations import matrix_violations, violations
from carver.errors import Unsupported
from carver.hint import Hint
from carver.policy import amd_space, cost, screen, space
from carver.problem import Problem
from carver.targets import Target

# What a symbolic extent is taken to be when one ranking has to stand for all its values.
TYPICAL_EXTENT = 512
# For up to 8 hints: the shapes that the model sees, those of them whose rings it tries, and the configs that it varies.
_SCREENED, _REFINED, _VARIED = 12, 4, 3
_RINGS = 16  # After this many, no further shape is refined.
_HINTS_AN_EFFORT = 8
# A symbolic token count gets a kernel for each of these ranges: (its limit, the counts that it is ranked at).
_RANGES = ((16, (4, 16)), (64, (32, 64)), (128, (128,)), (512, (256, 512)), (None, (1024, 4096)))
_SORTED_RANGE = (SORTED_TOKENS, (1, SORTED_TOKENS))  # comes before them, where blocks best sort so few for themselves


def rank(problem: Problem, target: Target, top: int, *, workspace: bool = True) -> list[Hint]:
    """Return the `top` hints with the least predicted time. The scalar template is the last resort.

    `workspace` says that the caller can provide memory for a prepass, or for the parts of k.
    """
    return list(_rank(problem, target, (TYPICAL_EXTENT,), top, workspace=workspace))


def best_of_family(problem: Problem, target: Target, count: int, family: str) -> Hint | None:
    """Return the best hint of one family, which is ranked without its rivals so that it is not pruned."""
    series = space.usable_series(problem, target)
    others = {rows[0].feature for rows in series} - {rows[0].feature for rows in series if rows[0].family == family}
    return next(iter(_rank(problem, replace(target, features=target.features - others), (count,), 1, family)), None)


def ranked_at(limit: int | None) -> Sequence[int]:
    """Return the token counts at which the range with this limit is ranked."""
    return dict((_SORTED_RANGE, *_RANGES))[limit]


def ranges(problem: Problem, target: Target) -> Sequence[tuple[int | None, Sequence[int]]]:
    """Return the limit of each range of a symbolic token count, and the counts that it is ranked at."""
    if any(side.format and side.format.indexed for side in (problem.a, problem.b)):
        first = _rank(problem, target, _SORTED_RANGE[1], 1)[0]
        if first.instruction != SCALAR and config_of(problem, first, target).stagings["b"] == "sorted":
            return _SORTED_RANGE, *_RANGES
    return _RANGES


def dispatch(problem: Problem, target: Target, *, workspace: bool = True) -> list[tuple[int | None, Hint]]:
    """Return the first choice for each range of token counts, with the range's limit.

    The tokens are m, or n if only that is symbolic.
    """
    if problem.m is not None and problem.n is not None:
        return [(None, rank(problem, target, 1, workspace=workspace)[0])]
    chosen: list[tuple[int | None, Hint]] = []
    for limit, counts in ranges(problem, target):
        hint = _rank(problem, target, counts, 1, workspace=workspace)[0]
        if chosen and replace(chosen[-1][1], predicted_us=hint.predicted_us, raster=hint.raster) == hint:
            chosen.pop()
        chosen.append((limit, hint))
    return chosen


@lru_cache(maxsize=256)
def _rank(
    problem: Problem, target: Target, counts: Sequence[int], top: int, family: str | None = None, workspace: bool = True
) -> tuple[Hint, ...]:
    """Rank by the product of the times at these token counts, and predict for the last."""
    last, views = counts[-1], space.views(problem, target, workspace)
    effort, scored = ceil_div(top, _HINTS_AN_EFFORT), []
    for way in (False, True):  # The screen is too rough to weigh a prepass against what blocks do in its place.
        own = [view for view in views if space.needs_no_prepass(view[0], target) == way]
        scored += _in_registers(own, target, counts, effort, family, workspace)
    # Tokens that are read where they lie, however slowly, may have taken the places of the best shapes with a prepass.
    if any(not (x.config.hint.prepass or x.config.hint.shifted_tokens or x.config.sorted_rows) for x in scored):
        seen = {(x.config.hint, x.transposed) for x in scored}
        more = _in_registers([x for x in views if x[0]._prepass], target, counts, effort, family, workspace)
        scored += (x for x in more if (x.config.hint, x.transposed) not in seen)
    scored += (
        _scored(config, transposed, counts)
        for view, transposed in views
        if not view._shifted_tokens
        for config in space.tensor_configs(view, target, last)
        if family in (None, config.instruction.family) and _can_run(config)
    )
    timed = [(x.us, x.config.hint._transposed() if x.transposed else x.config.hint) for x in _best(scored, top)]
    if not timed and family is None:
        scalars = (hint for hint in space.scalar_hints(target.lanes) if not any(violations(problem, hint, target)))
        timed = nsmallest(top, ((cost.scalar_us(problem, x, target, last), x) for x in scalars), key=itemgetter(0))
    if not timed and family is None:
        raise Unsupported(f"no template can run {problem} on {target.name}")
    return tuple(replace(hint, predicted_us=round(us, 2)) for us, hint in timed)


class _Scored(NamedTuple):
    score: float
    us: float
    config: Any  # a Config or a TensorConfig
    transposed: bool


def _in_registers(
    views: list[tuple[Problem, bool]],
    target: Target,
    counts: Sequence[int],
    effort: int,
    family: str | None,
    workspace: bool,
) -> list[_Scored]:
    """Screen the shapes, rank the best by their likeliest ring, try all rings of the best, and vary the best again."""
    last, tiles = counts[-1], amd_space if target.kind == "rocm" else space
    rough = []
    for view, transposed in views:
        shapes = [x for x in tiles.shapes(view, target, last, workspace) if family in (None, x[0].row.family)]
        shapes.reverse()  # The large tiles set a bar that most of the others miss.
        times = zip(*(screen.rough_clocks(view, target, count, shapes) for count in counts), strict=True)
        rough += [(each[0][0] * each[-1][0], view, transposed, each[0][1], each[0][2]) for each in times]
    rough.sort(key=itemgetter(0))

    def likeliest() -> Iterator[tuple[_Scored, Iterator[Config]]]:
        for _, view, transposed, shape, cluster in rough:
            rings = filter(_can_run, tiles.rings(view, target, last, shape._replace(cluster=cluster)))
            yield from ((_scored(config, transposed, counts), rings) for config in islice(rings, 1))

    firsts = sorted(islice(likeliest(), effort * _SCREENED), key=lambda pair: pair[0].score)
    by_shape, tried = [[first] for first, _ in firsts], 0
    for scored, (first, rings) in zip(by_shape[: effort * _REFINED], firsts, strict=False):
        if tried < effort * _RINGS:
            scored += (_scored(config, first.transposed, counts) for config in rings)
            tried += len(scored)
    varied = [
        _scored(config, best.transposed, counts)
        for best in _best([_best(rings, 1)[0] for rings in by_shape], effort * _VARIED)
        for config in filter(_can_run, space.variants(best.config, last))
    ]
    return [*chain(*by_shape), *varied]


def _can_run(config: Config | TensorConfig) -> bool:
    return not any(matrix_violations(config))


def _scored(config: Config | TensorConfig, transposed: bool, counts: Sequence[int]) -> _Scored:
    times = [cost.estimate(config, count).us for count in counts]
    return _Scored(prod(times), times[-1], config, transposed)


def _best(scored: list[_Scored], count: int) -> list[_Scored]:
    return nsmallest(count, scored, key=attrgetter("score"))
