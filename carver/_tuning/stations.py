"""A GPU, here or behind a tracker, as a member of a pool: it checks a batch of candidates and times them in turns."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from carver._tuning import remote
from carver._tuning.candidates import Candidate
from carver._tuning.pool import Gone, Lost
from carver._tuning.workers import Failed, Worker

BATCH = 8  # candidates that are on a GPU together, each with its own copies of the weights
ROUNDS = 3
_MOST_LOSSES = 2  # of a server while it runs one candidate, before that is blamed
_SLACK_SECONDS = 15  # that a server has to report a hang, before it counts as lost itself
_log = logging.getLogger("carver")


@dataclass(frozen=True, eq=False)
class Batch:
    func: str
    cases: list[Any]
    candidates: dict[Candidate, Any]  # with their code
    rounds: int
    losses: Counter[Candidate | None] = field(default_factory=Counter)


class Outcome(NamedTuple):
    status: str  # as a `Trial` has it
    note: str = ""
    us: float | None = None


class Station:
    """GPU 0 of this machine."""

    servers = 1  # how many stations like it can work at once

    def __init__(self, dry_run: bool, seconds: float) -> None:
        self._worker, self._seconds = Worker(remote.BENCHES[dry_run]), seconds

    def get_ready(self) -> None:
        pass

    def close(self) -> None:
        self._worker.close()

    def describe(self) -> dict[str, Any]:
        return self._describe(os.getpid())

    def describe_here(self, command: str) -> dict[str, Any]:
        """For a command that has no tracker and no dry run to offer."""
        try:
            return self.describe()
        except Gone as error:
            raise Gone(
                f"{str(error).partition(';')[0]}; run carver {command} on the machine that has the GPU"
            ) from None

    def survey(self) -> dict[str, Any]:
        try:
            return dict(self._call("survey"))
        except Failed as failure:
            raise Gone(f"the GPU's memory cannot be measured: {failure}") from None

    def do(self, job: Batch) -> tuple[dict[str, Any], dict[Candidate, Outcome]]:
        """Return the card, and each candidate's outcome. After a failure the others start again in a new process."""
        fatal = (x for x, count in job.losses.items() if x and count >= _MOST_LOSSES)
        outcomes = dict.fromkeys(fatal, Outcome("failed", f"{_MOST_LOSSES} servers were lost while they ran it"))
        while True:
            self._running: Candidate | None = None
            try:
                before = self.describe()
                times = self._measure(job, outcomes)
                self._running = None
                return max(before, self.describe(), key=lambda card: card["other_processes"]), outcomes | times
            except Lost:
                job.losses[self._running] += 1
                if job.losses[None] > 8 * _MOST_LOSSES:
                    raise Gone("servers keep being lost; look at their logs, and run again to resume") from None
                raise
            except Failed as failure:
                if self._running is None:
                    raise Gone(f"the inputs cannot be put on the GPU: {failure}") from None
                outcomes[self._running] = Outcome("failed", str(failure))

    def _measure(self, batch: Batch, outcomes: dict[Candidate, Outcome]) -> dict[Candidate, Outcome]:
        self._call("prepare", batch.func, batch.cases)
        numbers = {candidate: number for number, candidate in enumerate(batch.candidates)}
        for self._running in [x for x in numbers if x not in outcomes]:
            if fault := self._call("check", numbers[self._running], batch.candidates[self._running]):
                outcomes[self._running] = Outcome("wrong", fault)
        times: dict[Candidate, list[Any]] = {x: [] for x in numbers if x not in outcomes}
        for turn in range(batch.rounds):
            # A GPU slows as it warms, so each round goes the other way.
            for self._running in list(times)[:: -1 if turn % 2 else 1]:
                times[self._running].append(self._call("time", numbers[self._running]))
        return {x: Outcome("correct", us=None if None in each else median(each)) for x, each in times.items()}

    def _describe(self, tuner: int | None) -> dict[str, Any]:
        try:
            return dict(self._call("describe", tuner))
        except Failed as failure:
            reason = str(failure).partition(";")[0]
            raise Gone(f"{reason}; tune through a tracker whose servers have a GPU, or make a dry run") from None

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._worker.call(method, *arguments, seconds=self._seconds)


class RemoteStation(Station):
    """Whichever server the tracker gives. If that is lost, it asks for another."""

    def __init__(self, tracker: remote.Address, key: str, dry_run: bool, seconds: float) -> None:
        self._worker, self._seconds = Worker(f"{remote.__name__}:Session", tracker, key, dry_run), seconds
        self.servers = 0  # how many had the key when it took one, or 0 while it has none
        self._patience, self._closed = seconds + _SLACK_SECONDS, False

    def get_ready(self) -> None:
        try:
            self.servers = self.servers or self._worker.call("open", self._seconds, seconds=self._patience)
        except Failed as failure:
            raise Gone(f"no server is to be had: {failure}") from None

    def close(self) -> None:
        self._closed = True
        super().close()

    def describe(self) -> dict[str, Any]:
        return self._describe(None)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            fault, result = self._worker.call("ask", method, arguments, self._seconds, seconds=self._patience)
        except Failed as failure:
            self.servers = 0
            if not self._closed:
                _log.warning("carver lost a server, and gives its work to another: %s", str(failure).splitlines()[0])
            raise Lost from None
        if fault is not None:
            raise Failed(fault)
        return result
