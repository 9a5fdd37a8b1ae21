"""`carver calibrate`: measure the attached GPU, and describe it as a file that serves as a target."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import tvm

from carver import _api, _gpu_file, targets
from carver._progress import with_progress
from carver._tuning import probes, reference
from carver._tuning.candidates import Candidate, Request, compilers
from carver._tuning.card import row_of, warn_if_shared
from carver._tuning.cases import to_plain
from carver._tuning.fitting import CONSTANTS, Sweep, Timing
from carver._tuning.stations import Batch, Station
from carver._tuning.workers import Failed
from carver.errors import CarverError, Unavailable
from carver.targets import Target

_RATES = ("matrix_macs_per_clock", "l2_bytes_per_clock")  # Cards of one architecture differ in them.
_ROUNDS = 3
_STIFFNESS = 0.05
_LEAST_TIMED = 0.75  # of the probes' kernels
_log = logging.getLogger("carver")


def calibrate(seconds: float) -> str:
    """Return the text of the file. `seconds` are a hang."""
    with closing(Station(False, seconds)) as station:
        try:
            card = station.describe()
        except Unavailable as error:
            raise Unavailable(f"{str(error).partition(';')[0]}; calibrate on the machine that has the GPU") from None
        warn_if_shared(card)
        values = _described(card, station.survey())
        sweep = Sweep(list(_timings(station, _gpu_file.target_of(values, targets._known), seconds)))
    numbers = sweep.fit((*_RATES, *CONSTANTS), _STIFFNESS)
    comments = [
        f"{card['product']}, driver {card['driver']}, by carver calibrate",
        f"Before: {sweep.judge()}.",
        f"After: {sweep.judge(numbers)}.",
    ]
    return _gpu_file.text_of(values | numbers, comments)


def _described(card: dict[str, Any], survey: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that need no fit."""
    row = targets._known(row_of(card).name)
    # The constants are in clocks of a row's own rate. The driver gives the highest, which a busy GPU does not keep.
    is_own_row = row.sms == card["sms"] and row.name in card["product"].lower().replace(" ", "")
    clock = {"clock_ghz": row.clock_ghz} if is_own_row else {}
    return {"name": row.name, "base": row.name, "sms": card["sms"]} | survey | clock


def _timings(station: Station, target: Target, seconds: float) -> Iterator[Timing]:
    found, jobs = {}, []
    for example in probes.products(target):
        match = _api.match_for(example.function(), target, example.constants, False)
        request = Request(tvm.ir.save_json(match.func), target, example.constants, False, False)
        found[request] = match
        jobs += [(request, Candidate(None, hint)) for hint in probes.hints(match.problem, target)]
    code: dict[Request, dict[Candidate, Any]] = {request: {} for request in found}
    with compilers(len(jobs), seconds) as pool:
        for (request, candidate), built in with_progress(pool.start(jobs), len(jobs), "compiled"):
            if isinstance(built, Failed):
                _log.warning("carver drops %s, which did not compile: %s", candidate.hint, built)
            else:
                code[request][candidate] = built
    timed = 0
    for request, match in with_progress(found.items(), len(found), "products timed"):
        cases = [to_plain(reference.case_of(match, 1))]
        for candidate, outcome in station.do(Batch(request.func, cases, code[request], _ROUNDS))[1].items():
            if outcome.us is None:
                _log.warning("carver drops %s: %s", candidate.hint, outcome.note)
            else:
                timed += 1
                yield Timing(match.problem, target, candidate.hint, outcome.us)
    if timed < _LEAST_TIMED * len(jobs):
        raise CarverError(f"only {timed} of {len(jobs)} kernels ran correctly, which is too few to calibrate from")
