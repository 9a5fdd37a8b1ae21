"""The policy against times from real GPUs, as benchmarks/sweep.py writes them."""

import runpy
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import pytest

import carver
from carver._config import config_of
from carver._tuning.fitting import Sweep
from carver.policy import cost

TESTS = Path(__file__).parent
read_sweep = runpy.run_path(str(TESTS.parent / "benchmarks" / "jobs.py"))["read_sweep"]
# The least share of the best timed speed for the model's favourite among all timed hints: in the mean, and at worst.
FLOORS = {"h200": (0.97, 0.85), "h100": (0.97, 0.85), "h100-unseen": (0.94, 0.75)}


@cache
def timings(name):
    return list(read_sweep(TESTS / "sweeps" / f"{name}.jsonl"))


@pytest.mark.parametrize("name", FLOORS)
def test_the_model_orders_the_timed_hints_well(name):
    verdict, (mean, worst) = Sweep(timings(name)).judge(), FLOORS[name]
    assert verdict.first >= mean, verdict
    assert verdict.worst_first >= worst, verdict
    assert verdict.short_list >= 0.99, verdict
    assert verdict.median_error < 0.15, verdict


def test_the_hints_that_users_get_are_near_the_best_on_unseen_problems():
    """A hint that was not timed is passed over."""
    by_problem, first, short_list = defaultdict(dict), [], []
    for problem, target, hint, us in timings("h100-unseen"):
        by_problem[problem, target][replace(hint, predicted_us=0)] = us
    for key, times in by_problem.items():
        listed = [times[x] for hint in carver.hints(*key) if (x := replace(hint, predicted_us=0)) in times]
        assert listed, f"no hint of {key[0]} was timed"
        first.append(min(times.values()) / listed[0])
        short_list.append(min(times.values()) / min(listed))
    assert len(first) >= 40
    assert geometric_mean(first) >= 0.95
    assert geometric_mean(short_list) >= 0.99


@pytest.mark.parametrize(("name", "slack"), [("h200", 1.02), ("h100", 1.02), ("h100-unseen", 1.03)])
def test_the_search_misses_no_timed_hint_that_the_model_prefers(name, slack):
    for problem, target, hint, _ in timings(name):
        first = carver.hints(problem, target, top=1)[0]
        assert first.predicted_us <= slack * cost.estimate(config_of(problem, hint, target), 1).us, (first, hint)
