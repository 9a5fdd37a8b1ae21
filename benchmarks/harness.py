"""What the benchmarks share: data, a cold-L2 timer, and workers that compile in parallel and time one at a time."""

import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from carver import _measure
from carver._examples import Example

os.environ["CARVER_STORE"] = "off"  # The figures are for the policy's choice, whatever the user has tuned.

# With a time limit: what is set aside for timing each job, and when a worker counts as hung.
_SECONDS_A_TIMING = 0.05
_LONGEST_PREPARATION_SECONDS = 50
_LONGEST_TIMING_SECONDS = 8

Run = Callable[[torch.Tensor, torch.Tensor], Any]  # (tokens, output), with one copy of the weights bound


@dataclass(frozen=True)
class Weights:
    constants: list[torch.Tensor]  # as `Example.function` takes them
    dense: torch.Tensor  # their exact values


@lru_cache(maxsize=1)
def weights_of(example: Example) -> Weights:
    """Return small integers times powers of two, so that every sum is exact in float32."""
    n, k, dtype = example.n, example.k, getattr(torch, example.a)
    torch.manual_seed(0)
    if example.b == example.a:
        dense = torch.randint(-3, 4, (n, k), device="cuda").to(dtype)
        return Weights([dense], dense)
    codes = torch.randint(0, 16, (n, k), device="cuda", dtype=torch.uint8)
    scales = ((1 << torch.randint(0, 3, (n, k // example.group_size), device="cuda")) / 8).to(dtype)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.uint32)
    return Weights([words, scales], (codes.to(dtype) - 8) * scales.repeat_interleave(example.group_size, 1))


def measure(example: Example, bind: Callable[[Weights], Run]) -> tuple[float, float]:
    """Return a contender's microseconds, and before them its relative error on integers, which is 0 if it is exact."""
    assert example.m is not None
    weights = weights_of(example)
    size = sum(tensor.nbytes for tensor in weights.constants)
    runs = [
        bind(Weights([tensor.clone() for tensor in weights.constants], weights.dense)) for _ in range(copies_of(size))
    ]

    a = torch.randint(-2, 3, (example.m, example.k), device="cuda").to(weights.dense.dtype)
    expected = (a.double() @ weights.dense.double().T).to(a.dtype).double()
    out = torch.full((example.m, example.n), torch.nan, device="cuda", dtype=a.dtype)
    for run in reversed(runs):
        run(a, out)
    error = float((out.double() - expected).norm() / expected.norm())

    a.normal_()  # Small integers draw less power, and so run faster, than real data.
    return error, graph_us([partial(run, a, out) for run in runs])


def copies_of(weight_bytes: int) -> int:
    return _measure.copies_of(weight_bytes, torch.cuda.get_device_properties(0).L2_cache_size)


def graph_us(runs: list[Callable[[], Any]]) -> float:
    """Return the median microseconds a call, over replays of a CUDA graph that takes turns over `runs`."""
    calls, graph = _measure.enough_calls(runs), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for run in calls:
                run()
        finally:
            graph.capture_end()

    def replay_ms() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return _measure.median_of_a_burst(replay_ms) * 1e3 / len(calls)


Prepare = Callable[[Any], Callable[[], Any]]


class Failure(Exception):
    """Why a job has no result."""


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU and a CUDA build of torch")


def in_workers(prepare: Prepare, jobs: Sequence[Any]) -> Iterator[Any]:
    """Yield `prepare(job)()` for each job, and stop at the first that fails."""
    for _, result in attempts(prepare, jobs):
        if isinstance(result, Failure):
            raise result
        yield result


def attempts(
    prepare: Prepare, jobs: Sequence[Any], seconds: float = math.inf, kind: Callable[[Any], Hashable] = id
) -> Iterator[tuple[Any, Any]]:
    """Yield each job with `prepare(job)()` or a `Failure`. Every core prepares; then one job at a time has the GPU.

    Jobs of one `kind` share some of their preparation, so they go to one worker where that leaves none idle.
    """
    require_gpu()
    end = time.monotonic() + seconds
    workers = [_Worker(prepare, jobs) for _ in range(min(len(jobs), len(os.sched_getaffinity(0))))]
    try:
        patience = _LONGEST_PREPARATION_SECONDS if seconds < math.inf else math.inf
        reserve = min(seconds / 3, _SECONDS_A_TIMING * len(jobs))
        holders: dict[int, _Worker] = {}
        failed = set()
        for index, failure in _prepare_all(workers, list(map(kind, jobs)), holders, end - reserve, patience):
            failed.add(index)
            yield jobs[index], failure
        for index, job in enumerate(jobs):
            if index in failed:
                continue
            if index not in holders or time.monotonic() > end:
                yield job, Failure("no time or no worker was left for it")
            else:
                holders[index].ask("measure", index)
                yield job, holders[index].answer(_LONGEST_TIMING_SECONDS if seconds < math.inf else None)
    finally:
        for worker in workers:
            worker.process.kill()


class _Worker:
    def __init__(self, prepare: Prepare, jobs: Sequence[Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(prepare, jobs, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.prepare, self.jobs, self.alive = prepare, jobs, True

    def ask(self, request: str, index: int) -> None:
        self.index, self.asked_at = index, time.monotonic()
        with suppress(OSError):  # `answer` reports a worker that has ended.
            self.pipe.send((request, index))

    def answer(self, seconds: float | None) -> Any:
        if not self.alive:
            return Failure("an earlier job ended its worker")
        try:
            result, self.alive = self.pipe.recv() if self.pipe.poll(seconds) else (Failure("it took too long"), False)
        except (EOFError, OSError):
            result, self.alive = Failure("its worker crashed"), False
        if not self.alive:
            self.process.kill()
        return result


def _prepare_all(
    workers: list[_Worker], kinds: list[Hashable], holders: dict[int, _Worker], end: float, patience: float
) -> Iterator[tuple[int, Failure]]:
    """Hand jobs to workers as they come free, fill in which worker holds each, and yield those that fail."""
    waiting, idle, busy = list(range(len(kinds))), list(workers), []
    owners: dict[Hashable, _Worker] = {}
    while True:
        while waiting and idle and time.monotonic() < end:
            busy.append(worker := idle.pop())
            index = next((i for i in waiting if owners.setdefault(kinds[i], worker) is worker), waiting[0])
            waiting.remove(index)
            worker.ask("prepare", index)
        if not busy:
            return
        ready = wait([worker.pipe for worker in busy], timeout=0.2)
        for worker in list(busy):
            # A job that is under way at the end gets a little longer: ending its worker loses all that it holds.
            if worker.pipe not in ready and time.monotonic() < min(worker.asked_at + patience, end + 10):
                continue
            busy.remove(worker)
            if isinstance(result := worker.answer(0), Failure):
                yield worker.index, result
            else:
                holders[worker.index] = worker
            if worker.alive:
                idle.append(worker)
            else:
                for index in [index for index, holder in holders.items() if holder is worker]:
                    del holders[index]
                    waiting.append(index)
                if waiting and time.monotonic() < end:
                    workers.append(_Worker(worker.prepare, worker.jobs))
                    idle.append(workers[-1])


def _work(prepare: Prepare, jobs: Sequence[Any], pipe: Connection) -> None:
    """Serve requests until the parent ends this process: tearing a context down would disturb the one that times."""
    torch.cuda.init()
    torch.zeros(8, 8, device="cuda").double().square().sum()
    measurements: dict[int, Callable[[], Any]] = {}
    while True:
        (request, index), result, usable = pipe.recv(), None, True
        try:
            if request == "prepare":
                measurements[index] = prepare(jobs[index])
            else:
                result = measurements[index]()
        except Exception:
            result = Failure(traceback.format_exc())
        try:
            torch.cuda.synchronize()
            weights_of.cache_clear()
            torch.cuda.empty_cache()
        except RuntimeError:  # A kernel's fault breaks the context for good.
            result, usable = result if isinstance(result, Failure) else Failure(traceback.format_exc()), False
        pipe.send((result, usable))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()
