"""`carver calibrate`: measure the attached GPU, and describe it as a file that serves as a target."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import tvm

from carver import _gpu_file, targets
from carver._tuning import probes
from carver._tuning.candidates import Request, matched
from carver._tuning.card import row_of, warn_if_shared
from carver._tuning.fitting import CONSTANTS, Sweep, Timing
from carver._tuning.stations import Station
from carver._tuning.timing import outcomes_of
from carver.errors import CarverError
from carver.targets import Target

_RATES = ("matrix_macs_per_clock", "l2_bytes_per_clock")  # Cards of one architecture differ in them.
_STIFFNESS = 0.05
_LEAST_TIMED = 0.75  # of the probes' kernels
_log = logging.getLogger("carver")


def calibrate(seconds: float) -> str:
    """Return the text of the file. `seconds` are a hang."""
    with closing(Station(False, seconds)) as station:
        warn_if_shared(card := station.describe_here("calibrate"))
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
    requests = (Request(tvm.ir.save_json(x.function()), target, x.constants) for x in probes.products(target))
    problems = {request: matched(request).problem for request in requests}
    outcomes = outcomes_of(station, {request: probes.hints(x, target) for request, x in problems.items()}, seconds)
    timed = 0
    for (request, hint), outcome in outcomes.items():
        if outcome.us is None:
            _log.warning("carver drops %s: %s", hint, outcome.note)
        else:
            timed += 1
            yield Timing(problems[request], target, hint, outcome.us)
    if timed < _LEAST_TIMED * len(outcomes):
        raise CarverError(f"only {timed} of {len(outcomes)} kernels ran correctly, which is too few to calibrate from")
