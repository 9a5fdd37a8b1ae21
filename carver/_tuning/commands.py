"""`carver bench`, `carver tune`, `carver calibrate` and `carver serve`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib import util

from carver import _api, _files
from carver._environment import require_tvm
from carver._examples import Example
from carver._tuning.api import TIMEOUT
from carver._tuning.api import tune as tune_function
from carver.errors import CarverError, InvalidArgument, Unavailable
from carver.hint import Hint
from carver.policy import cost, explanation


def bench(options: Namespace, example: Example, constants: Sequence[str], hint: Hint | None) -> None:
    if example.m is None:
        raise InvalidArgument("bench needs a number for --m")
    target = _api.resolve_target(options.target)
    require_tvm()
    import tvm

    from carver._tuning import candidates, card, stations, timing

    problem = _api.problem_of(func := example.function(), constants, options.tf32)
    hints = [hint] if hint else _api.hints(problem, target, top=options.top)
    request = candidates.Request(tvm.ir.save_json(func), target, tuple(constants), options.tf32, sample=hints[0])
    _api.require_valid(candidates.matched(request).problem, hints[0], target)
    with closing(stations.Station(False, TIMEOUT)) as station:
        card.require_fit(attached := station.describe_here("bench"), target)
        card.warn_if_shared(attached)
        outcomes = timing.outcomes_of(station, {request: hints}, TIMEOUT)
    times = []
    for (_, tried), outcome in outcomes.items():
        if outcome.us is None:
            raise CarverError(f"{tried} has no time: {outcome.note}")
        times.append(outcome.us)
    floor = cost.roofline_us(problem, example.m, target)
    extra = {"measured_us": [f"{us:.1f}" for us in times], "of_roofline": [f"{floor / us:.0%}" for us in times]}
    print(f"{attached['product']}: {outcome.note or 'exact'} on integer inputs; timed with a cold L2")
    print(explanation.table(hints, extra))


def tune(options: Namespace, example: Example, constants: Sequence[str]) -> None:
    require_tvm()
    given = {name: getattr(options, name) for name in ("top", "tf32", "tracker", "key", "timeout", "dry_run")}
    result = tune_function(example.function(), options.target, constants=constants, **given)
    print(json.dumps([trial.hint.to_dict() for trial in result.winners], indent=2) if options.json else result)


def calibrate(options: Namespace) -> None:
    output = options.output and _files.expanded(options.output)
    if output and output.suffix.lower() != ".toml":
        raise InvalidArgument(f"a target's file ends in .toml, got {output}")
    if output and (output.exists() or not os.access(output.parent, os.W_OK)):
        reason = "it exists, and may have your own changes" if output.exists() else "its folder is missing or read-only"
        raise InvalidArgument(f"cannot write {output}: {reason}; give another path")
    require_tvm()
    if util.find_spec("scipy") is None:
        raise Unavailable('calibrating needs SciPy; run pip install ".[calibrate]" in a checkout of carver')
    from carver._tuning import calibration

    print(text := calibration.calibrate(options.timeout), end="")
    if output:
        _files.write(output, text.encode())


def serve(options: Namespace) -> None:
    if options.port > 65535:
        raise InvalidArgument(f"a port is at most 65535, got {options.port}")
    require_tvm()
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it, which may start CUDA.
    from carver._tuning import remote

    server = remote.start_server(
        remote.address_of(options.tracker), remote.checked_key(options.key), options.host, options.port
    )
    print(f"serving the key {options.key} on {options.host}:{server.port}", flush=True)
    with suppress(KeyboardInterrupt):
        server.thread.join()
        raise Unavailable("the server has stopped; its log is above")
    os._exit(130)  # TVM's thread cannot be stopped.
