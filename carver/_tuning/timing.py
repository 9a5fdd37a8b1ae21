"""Checking and timing given hints on this machine's GPU, for `carver bench` and `carver calibrate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from carver._progress import with_progress
from carver._tuning import reference
from carver._tuning.candidates import Candidate, Request, compilers, matched
from carver._tuning.cases import to_plain
from carver._tuning.stations import BATCH, ROUNDS, Batch, Outcome, Station
from carver._tuning.workers import Failed
from carver.hint import Hint

Outcomes = dict[tuple[Request, Hint], Outcome]
ROUNDED = "right to a few roundings"  # the note of a correct kernel whose sums are too long to be exact


def outcomes_of(station: Station, hints: Mapping[Request, Sequence[Hint]], seconds: float) -> Outcomes:
    """Return what became of each hint of each function, whose shapes are fixed. `seconds` are a hang."""
    jobs = [(request, Candidate(None, hint)) for request in hints for hint in hints[request]]
    code: dict[Request, dict[Candidate, Any]] = {request: {} for request in hints}
    outcomes: Outcomes = {}
    with compilers(len(jobs), seconds) as pool:
        for (request, candidate), built in with_progress(pool.start(jobs), len(jobs), "compiled"):
            if isinstance(built, Failed):
                outcomes[request, candidate.hint] = Outcome("failed", f"it did not compile: {built}")
            else:
                code[request][candidate] = built
    for request, built in with_progress(code.items(), len(code), "products timed"):
        case, kernels = reference.case_of(matched(request), 1), list(built.items())
        cases, note = [to_plain(case)], ROUNDED * any(x.relative or x.absolute for x in case.expected)
        for start in range(0, len(kernels), BATCH):
            _, timed = station.do(Batch(request.func, cases, dict(kernels[start : start + BATCH]), ROUNDS))
            outcomes |= {(request, x.hint): each._replace(note=each.note or note) for x, each in timed.items()}
    return {(request, candidate.hint): outcomes[request, candidate.hint] for request, candidate in jobs}
