"""Judging the cost model against measured times, and fitting its numbers to them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from math import exp
from typing import Any, NamedTuple

import numpy as np

from carver._config import config_of
from carver._constants import Constants
from carver._gpu_file import bounds_of
from carver.hint import Hint
from carver.policy import cost
from carver.problem import Problem
from carver.targets import Target

CONSTANTS = tuple(field.name for field in fields(Constants))
SHORT_LIST = 8

Numbers = Mapping[str, float]  # constants, or fields of a target, that take the place of each target's own


class Timing(NamedTuple):
    problem: Problem
    target: Target
    hint: Hint
    us: float


class Verdict(NamedTuple):
    """Speeds are shares of that of the fastest hint that was timed, in geometric mean over the problems."""

    problems: int
    kernels: int
    first: float
    worst_first: float
    short_list: float  # of the fastest among the model's best few
    median_error: float

    def __str__(self) -> str:
        return (
            f"over {self.kernels} kernels of {self.problems} problems the first choice has {self.first:.1%} of the "
            f"best one's speed (worst {self.worst_first:.1%}), the best of {SHORT_LIST} has {self.short_list:.1%}, "
            f"and the median error of a prediction is {self.median_error:.1%}"
        )


class Times:
    """The measured times of kernels, each of some problem, against which any model's predictions are held."""

    def __init__(self, problems: Iterable[Hashable], us: Sequence[float]) -> None:
        self._measured, by_problem = np.log(us), defaultdict(list)
        for i, problem in enumerate(problems):
            by_problem[problem].append(i)
        self._problems = list(map(np.array, by_problem.values()))

    def verdict(self, predicted_us: Sequence[float], *, as_listed: bool = False) -> Verdict:
        """Rank each problem's kernels by the model, or leave them in the order in which they were given."""
        predicted, measured = np.log(predicted_us), self._measured
        order = np.arange(len(measured)) if as_listed else predicted
        ranked = [measured[indices[order[indices].argsort(kind="stable")]] for indices in self._problems]
        first, few = (np.array([times.min() - times[:count].min() for times in ranked]) for count in (1, SHORT_LIST))
        error = np.median(np.abs(np.expm1(predicted - measured)))
        return Verdict(len(ranked), len(measured), exp(first.mean()), exp(first.min()), exp(few.mean()), error)

    def residuals(self, predicted_us: Sequence[float]) -> np.ndarray:
        """Order within a problem counts for more than the time itself, and fast kernels for more than slow ones."""
        errors, parts = np.log(predicted_us) - self._measured, []
        for indices in self._problems:
            weights = np.exp(-1.5 * (self._measured[indices] - self._measured[indices].min()))
            parts += [
                0.4 * weights * errors[indices],
                weights * (errors[indices] - np.average(errors[indices], weights=weights)),
            ]
        residuals = np.concatenate(parts)
        # The ranking picks what it underestimates, so optimism costs double.
        return np.where(residuals < 0, 2 * residuals, residuals)


class Sweep:
    def __init__(self, timings: Sequence[Timing]) -> None:
        self._configs = [config_of(timing.problem, timing.hint, timing.target) for timing in timings]
        self._times = Times(((x.problem, x.target) for x in timings), [x.us for x in timings])
        self._by_target = defaultdict(list)
        for i, timing in enumerate(timings):
            self._by_target[timing.target].append(i)

    def judge(self, numbers: Numbers | None = None, *, as_listed: bool = False) -> Verdict:
        return self._times.verdict(self._predicted_us(numbers or {}), as_listed=as_listed)

    def fit(self, names: Iterable[str], stiffness: float) -> dict[str, float]:
        """Return the numbers that explain the times best. `stiffness` holds each near its first target's value."""
        from scipy.optimize import least_squares

        target = self._configs[0].target
        start = {name: getattr(target.constants if name in CONSTANTS else target, name) for name in names}
        logs = np.log(list(start.values()))

        def residuals(moves: np.ndarray) -> np.ndarray:
            numbers = dict(zip(start, np.exp(logs + moves).tolist(), strict=True))
            return np.concatenate([self._times.residuals(self._predicted_us(numbers)), stiffness * moves])

        bounds = np.log([bounds_of(name) for name in start]).T - logs
        found = least_squares(residuals, 0 * logs, bounds=bounds, loss="soft_l1", f_scale=0.05, max_nfev=30)
        values = (float(f"{value:.3g}") for value in np.exp(logs + found.x))
        return {name: value if name in CONSTANTS else round(value) for name, value in zip(start, values, strict=True)}

    def _predicted_us(self, numbers: Numbers) -> list[float]:
        constants = {name: value for name, value in numbers.items() if name in CONSTANTS}
        rates: dict[str, Any] = {name: value for name, value in numbers.items() if name not in CONSTANTS}
        times = [0.0] * len(self._configs)
        for target, indices in self._by_target.items():
            changed = replace(target, constants=replace(target.constants, **constants), **rates)
            for i in indices:
                config = copy(self._configs[i])  # Its geometry depends on none of these numbers.
                config.target = changed
                times[i] = cost.estimate(config, 1).us
        return times
