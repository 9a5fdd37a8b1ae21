"""The `carver` command."""

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import carver
from carver import _options
from carver._api import problem_of, resolve_target
from carver._environment import require_tvm
from carver._examples import Example
from carver._files import read_text, write
from carver._planning import model, plan, plot, schemas, shapes
from carver._tuning import commands
from carver.errors import CarverError, InvalidArgument
from carver.formats import _storage
from carver.hint import Hint, _parse_json
from carver.policy import explanation
from carver.targets import Target

_LARGEST_HINT_FILE = 1 << 20
_FAILURES_SHOWN = 10


def main(argv: Sequence[str] | None = None) -> int:
    options = _options.parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a file may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _COMMANDS[options.command](options) or 0
        sys.stdout.flush()
        return status
    except CarverError as error:
        print(f"carver: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130


def _example(options: Namespace, m: int | None) -> Example:
    a = options.a or "float16"
    b = str(_storage(options.b or a, options.group))
    return Example(m=m, n=options.n, k=options.k, a=a, b=b, batch=options.batch, experts=options.experts)


def _constants(options: Namespace, example: Example) -> Sequence[str]:
    return () if options.no_repack else example.constants


def _rank(options: Namespace, example: Example, target: Target, top: int) -> list[Hint]:
    problem, constants = example.problem(), _constants(options, example)
    return carver.hints(problem, target, constants=constants, top=top, tf32=options.tf32, compiler=options.compiler)


def _hints(options: Namespace) -> int:
    if options.model or options.shapes or len(options.m) > 1:
        return _plan(options)
    hints = _rank(options, _example(options, options.m[0]), resolve_target(options.target), options.top or 8)
    print(json.dumps([hint.to_dict() for hint in hints], indent=2) if options.json else explanation.table(hints))
    return 0


def _plan(options: Namespace) -> int:
    """Return 1 if some of the matmuls have no hint, and 2 if none has."""
    workload, target, top = _workload(options), resolve_target(options.target), options.top or 1
    for note in workload.notes:
        print(f"carver: note: {note}", file=sys.stderr)
    results = plan.rank_all(workload.entries, top, lambda example: _rank(options, example, target, top))
    made = plan.Plan(workload=workload, target=target, compiler=options.compiler, results=results)
    print(made.to_json() if options.json else made.table())
    failures = list(dict.fromkeys(made.failures()))
    for failure in failures[:_FAILURES_SHOWN]:
        print(f"carver: error: {failure}", file=sys.stderr)
    if len(failures) > _FAILURES_SHOWN:
        print(f"carver: error: {len(failures) - _FAILURES_SHOWN} more have none; --json says why", file=sys.stderr)
    return bool(failures) + all(isinstance(result, str) for result in results)


def _workload(options: Namespace) -> plan.Workload:
    # A wrong name is the command line's fault, and not that of the first shape that uses it.
    a, b = options.a and str(_storage(options.a)), options.b and str(_storage(options.b, options.group))
    if options.model:
        tokens, degree = options.m or _options.MODEL_TOKENS, options.tp or 1
        serving = model.Serving(tokens=tokens, degree=degree, expert_parallel=options.expert_parallel, a=a, b=b)
        return model.read(options.model, serving)
    if options.shapes:
        defaults = shapes.Defaults(options.m, a, options.b, options.group, options.batch, options.experts)
        return shapes.read(options.shapes, defaults)
    return plan.Workload([plan.Entry(example=_example(options, m)) for m in options.m])


def _explain(options: Namespace) -> None:
    example, target = _example(options, options.m[0]), resolve_target(options.target)
    problem = problem_of(example.problem(), _constants(options, example), options.tf32)
    print(carver.explain(problem, target, compiler=options.compiler))
    if options.plot:
        plot.draw(options.plot, problem, target, options.compiler)


def _compile(options: Namespace) -> None:
    example = _example(options, options.m[0])
    constants = _constants(options, example)
    target, hint = resolve_target(options.target), _read_hint(options.hint)
    if options.emit == "cubin" and options.output is None:
        raise InvalidArgument("--emit cubin needs --output")
    require_tvm()
    kernel = carver.compile(example.function(), target, constants=constants, hint=hint, tf32=options.tf32)
    if options.emit or options.output:
        kind = options.emit or {".cu": "source", ".ptx": "ptx"}.get(options.output.suffix.lower(), "cubin")
        data = {"source": kernel.source.encode(), "ptx": kernel.assembly.encode(), "cubin": kernel.binary}[kind]
        if options.output is None:
            return print(data.decode())
        write(options.output, data)
    print(explanation.table([hint for _, hint in kernel._dispatch]))
    print(f"{len(kernel.binary)} bytes of machine code for {target.arch}")
    print(f"{kernel.registers} registers, {kernel.spills} spills, {kernel.shared_bytes} B of shared memory")


def _bench(options: Namespace) -> None:
    example = _example(options, options.m[0])
    commands.bench(options, example, _constants(options, example), _read_hint(options.hint))


def _tune(options: Namespace) -> None:
    example = _example(options, options.m[0])
    commands.tune(options, example, _constants(options, example))


def _read_hint(path: Path | None) -> Hint | None:
    """Read a hint, or the first of a list as `carver hints --json` prints it."""
    if path is None:
        return None
    text = read_text(path, _LARGEST_HINT_FILE, "a hint file")
    try:
        record = _parse_json(text)
        return Hint.from_dict(record[0] if isinstance(record, list) and record else record)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


_COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "hints": _hints,
    "explain": _explain,
    "compile": _compile,
    "bench": _bench,
    "tune": _tune,
    "calibrate": commands.calibrate,
    "serve": commands.serve,
    "schema": lambda options: print(json.dumps(schemas.schema(options.name), indent=2)),
}
