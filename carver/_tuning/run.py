"""One run of the tuner: compile, check and time, time the finalists again, store."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import tvm

from carver import _api, _cache, _store
from carver._progress import with_progress
from carver._rounding import ceil_div
from carver._tuning import reference
from carver._tuning.candidates import Candidate, Contest, Request, compilers, contests
from carver._tuning.card import require_fit, row_of, warn_if_shared
from carver._tuning.cases import to_plain
from carver._tuning.pool import Lost, Pool
from carver._tuning.remote import Address
from carver._tuning.results import Trial, Tuning
from carver._tuning.stations import BATCH, ROUNDS, Batch, Outcome, RemoteStation, Station
from carver._tuning.workers import Failed
from carver.errors import CarverError, Unavailable
from carver.targets import Target

_FINAL_ROUNDS = 7
_MARGIN = 0.05
_log = logging.getLogger("carver")


def tune(
    func: Any,
    target: Target | None,
    constants: tuple[str, ...],
    tf32: bool,
    top: int,
    servers: tuple[Address, str] | None,
    seconds: float,
    dry_run: bool,
) -> Tuning:
    """`target` is None for that of the GPU that measures."""
    if not dry_run:
        _store.check_writable()
    station = partial(RemoteStation, *servers) if servers else Station
    with closing(station(dry_run, seconds)) as first:
        card = _first_card(first)
        target = target or row_of(card)
        found = _api.match_for(func, target, constants, tf32)
        request = Request(tvm.ir.save_json(found.func), target, constants, tf32, dry_run)
        run = _Run(found, request, contests(found.problem, target, top))
        run.note(card)
        run.compile(seconds)
        run.drop_duplicates()
        with closing(Pool([first, *(station(dry_run, seconds) for _ in range(first.servers - 1))])) as pool:
            run.screen(pool)
            return run.finish(pool)


def _first_card(station: Station) -> dict[str, Any]:
    for _ in range(3):
        station.get_ready()
        try:
            return station.describe()
        except Lost:
            continue
    raise Unavailable("three servers were lost before they answered; look at their logs")


class _Run:
    def __init__(self, found: Any, request: Request, contests: Sequence[Contest]) -> None:
        self._found, self._request, self._contests = found, request, contests
        self._about = _store.subject(found.problem, request.target)
        self._code: dict[Candidate, Any] = {}
        self._trials: dict[Candidate, Trial] = {}
        self._cards: dict[str, dict[str, Any]] = {}
        # Times hold for one function and one version of the templates.
        self._unfinished = self._about | {"run": _cache.digest(request.func, _cache.source_digest())}
        self._progress = None if request.dry_run else _store.path_of(self._unfinished, ".unfinished")
        if not request.dry_run:
            _store.choices(self._about)  # A damaged file is refused now, and never replaced.
        with _store.reading(self._progress, self._unfinished) as record:
            for trial in map(Trial._from_dict, record["trials"] if record else ()):
                self._trials[Candidate(trial.most_tokens, trial.hint)] = trial

    def note(self, card: dict[str, Any]) -> None:
        """Refuse a card that cannot run the kernels, and warn once of one whose times may mislead."""
        target, known = self._request.target, self._cards.get(card["id"])
        require_fit(card, target)
        if card["arch"] and not known:
            own = row_of(card)
            if (own.name, own.sms) != (target.name, target.sms):
                _log.warning("carver stores for the target %s what it times on a %s", target.name, card["product"])
        warn_if_shared(card, known["other_processes"] if known else 0)
        self._last_card = card
        self._cards[card["id"]] = max(card, known or card, key=lambda each: each["other_processes"])

    def compile(self, seconds: float) -> None:
        jobs = [x for x in self._candidates() if x not in self._trials or self._trials[x].status == "correct"]
        with compilers(len(jobs), seconds) as pool:
            results = pool.start([(self._request, job) for job in jobs])
            self._cases = {
                contest.candidates[0].most_tokens: [to_plain(reference.case_of(self._found, x)) for x in contest.counts]
                for contest in self._contests
            }
            for (_, candidate), code in with_progress(results, len(jobs), "compiled"):
                if isinstance(code, Failed):
                    self._record({candidate: Outcome("failed", f"it did not compile: {code}")})
                else:
                    self._code[candidate] = code

    def drop_duplicates(self) -> None:
        for contest in self._contests:
            firsts: dict[str, int] = {}
            for place, candidate in enumerate(contest.candidates, 1):
                if (built := self._code.get(candidate)) and (first := firsts.setdefault(built["code"], place)) < place:
                    self._record({candidate: Outcome("duplicate", f"it has the code of choice {first}")})

    def screen(self, pool: Pool) -> None:
        batches = []
        for contest in self._contests:
            waiting = [x for x in contest.candidates if x not in self._trials]
            count = min(len(waiting), max(pool.size, ceil_div(len(waiting), BATCH)))
            batches += [self._batch(waiting[i::count], ROUNDS) for i in range(count)]
        for card, outcomes in self._measure(pool, batches, "timed"):
            self._record(outcomes, card["id"])

    def finish(self, pool: Pool) -> Tuning:
        """Time the finalists of each contest side by side on one GPU, until it has a winner."""
        while batches := [self._batch(each, _FINAL_ROUNDS) for each in map(self._finalists, self._contests) if each]:
            for _, outcomes in self._measure(pool, batches, "finals"):
                for candidate, (status, note, us) in outcomes.items():
                    trial = replace(self._trials[candidate], status=status, note=note, final_us=us)
                    self._trials[candidate] = trial if us else replace(trial, us=None)
        trials = tuple(self._trials[candidate] for candidate in self._candidates())
        if self._progress and not all(map(self._correct, self._contests)):
            self._progress.unlink(missing_ok=True)  # The next run may have a longer timeout, or a GPU that works.
        winners = tuple(map(self._winner, self._contests))
        card, others = self._last_card, max(each["other_processes"] for each in self._cards.values())
        where = {"card": card["product"], "driver": card["driver"], "other_processes": others}
        path = None if self._request.dry_run else _store.path_of(self._about)
        _store.write(
            path,
            self._about,
            choices=[{"most_tokens": x.most_tokens, "hint": x.hint.to_dict()} for x in winners],
            **where,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            trials=[trial._to_dict() for trial in trials],
        )
        if self._progress:
            self._progress.unlink(missing_ok=True)
        return Tuning(winners=winners, trials=trials, path=path, **where)

    def _candidates(self) -> list[Candidate]:
        return [candidate for contest in self._contests for candidate in contest.candidates]

    def _correct(self, contest: Contest) -> dict[Candidate, Any]:
        return {x: self._trials[x] for x in contest.candidates if self._trials[x].status == "correct"}

    def _finalists(self, contest: Contest) -> list[Candidate]:
        """Return the policy's best, and those within the margin of the fastest on their own card: cards differ."""
        timed = self._correct(contest)
        if self._request.dry_run or any(trial.final_us for trial in timed.values()):
            return []
        best = {x.gpu: min(y.us for y in timed.values() if y.gpu == x.gpu) for x in timed.values()}
        lags = {candidate: trial.us / best[trial.gpu] - 1 for candidate, trial in timed.items()}
        close = sorted((x for x in timed if lags[x] <= _MARGIN), key=lags.__getitem__)[: max(len(best), 2 * BATCH)]
        return [candidate for place, candidate in enumerate(timed) if place == 0 or candidate in close]

    def _winner(self, contest: Contest) -> Trial:
        if not (trials := self._correct(contest).values()):
            first = self._trials[contest.candidates[0]]
            raise CarverError(f"no candidate ran correctly, so nothing is stored. Of the first: {first.note}")
        return min(trials, key=lambda trial: trial.final_us or float("inf"))

    def _batch(self, candidates: Sequence[Candidate], rounds: int) -> Batch:
        cases = self._cases[candidates[0].most_tokens]
        return Batch(self._request.func, cases, {x: self._code[x] for x in candidates}, rounds)

    def _measure(self, pool: Pool, batches: Sequence[Batch], label: str) -> Iterator[tuple[Any, Any]]:
        results: Iterable[Any] = with_progress(pool.start(batches), len(batches), f"batches {label}")
        for _, (card, outcomes) in results:
            self.note(card)
            for candidate, outcome in outcomes.items():
                if outcome.status == "wrong":
                    _log.warning("carver drops %s: %s; this is a bug in carver", candidate.hint, outcome.note)
            yield card, outcomes

    def _record(self, outcomes: dict[Candidate, Outcome], gpu: str = "") -> None:
        for candidate, outcome in outcomes.items():
            figures = {name: self._code.get(candidate, {}).get(name) for name in ("registers", "spills")}
            self._trials[candidate] = Trial(**candidate._asdict(), **outcome._asdict(), **figures, gpu=gpu)
        _store.write(self._progress, self._unfinished, trials=[x._to_dict() for x in self._trials.values()])
