"""Which hints are tried, and compiling them in workers."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import tvm

from carver import _api, _building, _cache
from carver._chain import Chain
from carver._compiled import record_of
from carver._tuning.pool import Pool
from carver._tuning.workers import Failed, Worker
from carver.hint import Hint
from carver.policy import chains, search
from carver.problem import Problem
from carver.targets import Target


class Candidate(NamedTuple):
    most_tokens: int | None  # the end of the range of a symbolic token count that it is for
    hint: Hint


class Contest(NamedTuple):
    """The candidates for one kernel of the function, the policy's choice first."""

    counts: Sequence[int]  # at which they are timed, if the token count is symbolic
    candidates: list[Candidate]


def contests(problem: Problem, target: Target, top: int) -> list[Contest]:
    if isinstance(problem, Chain):
        return [Contest([chains.TYPICAL_COUNT], [Candidate(None, x) for x in chains.rank(problem, target, top)])]
    if problem.m is not None and problem.n is not None:
        ranked = {None: ((search.TYPICAL_EXTENT,), search.rank(problem, target, 1), search.rank(problem, target, top))}
    else:
        ranked = {
            limit: (counts, *(search._rank(problem, target, counts, count) for count in (1, top)))  # type: ignore[misc]
            for limit, counts in search.ranges(problem, target)
        }
    # A function's kernels are launched in one way, so no range may decide that for the others.
    dependent = all(first.dependent_launch for _, (first,), _ in ranked.values())
    found = []
    for limit, (counts, first, others) in ranked.items():
        hints = [*first, *others]
        if len(ranked) > 1:
            hints = [replace(x, dependent_launch=dependent) for x in hints if x.dependent_launch or not dependent]
        found.append(Contest(counts, [Candidate(limit, hint) for hint in dict.fromkeys(hints)][:top]))
    return found


def compilers(jobs: int, seconds: float) -> closing[Pool]:
    """Return a pool that takes a `Request` with a `Candidate`, with a worker for each core that can have one."""
    return closing(Pool([_Compiler(seconds) for _ in range(min(jobs, len(os.sched_getaffinity(0))))]))


class _Compiler:
    """A member of a pool. The result of a job is what a bench takes, or `Failed`."""

    def __init__(self, seconds: float) -> None:
        self._worker, self._seconds = Worker(BUILDER), seconds

    def get_ready(self) -> None:
        pass

    def do(self, job: tuple["Request", Candidate]) -> Any:
        try:
            return self._worker.call("build", *job, seconds=self._seconds)
        except Failed as failure:
            return failure

    def close(self) -> None:
        self._worker.close()


class Request(NamedTuple):
    func: str  # as TVM's JSON
    target: Target
    constants: tuple[str, ...]
    tf32: bool = False
    dry_run: bool = False
    sample: Hint | None = None  # as `compile` does with a hint, this decides between a matmul and a chain


class Builder:
    """The part of a `_Compiler` that is in its process."""

    def build(self, request: Request, candidate: Candidate) -> dict[str, Any]:
        found, target = matched(request), request.target
        compiled = _api.build(found, [candidate], target, request.constants)._compiled
        main, repacks = record_of(compiled.built), bool(compiled.signature.repacked)
        result = {
            # The host's code has the grid, and the device's module how it is launched.
            "code": _cache.digest(main["host"], main["device"]),
            "registers": compiled.built.registers,
            "spills": compiled.built.spills,
            "signature": compiled.signature.to_record(list(found.func.params)),
        }
        if not request.dry_run:
            return result | {"main": main, "repack": record_of(compiled.repacker) if repacks else None}
        return result | {
            "main": for_emulator(compiled.program.func, target),
            "repack": for_emulator(compiled.repack_func(), target) if repacks else None,
        }


@lru_cache(maxsize=1)
def matched(request: Request) -> Any:
    func = tvm.ir.load_json(request.func)
    return _api.match_for(func, request.target, request.constants, request.tf32, request.sample)


def for_emulator(func: tvm.tirx.PrimFunc, target: Target) -> dict[str, str]:
    return {"func": tvm.ir.save_json(func), "target": str(_building.tvm_target(target))}


BUILDER = f"{__name__}:Builder"
