"""The scripts that fit the cost models, which need no GPU."""

import json
import re
import sys
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest

from carver._api import resolve_target
from carver._examples import Example
from carver.policy import compiler_cost, compiler_search, compilers

TESTS = Path(__file__).parent


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        import_module(script).main()
        return capsys.readouterr().out

    return run


def test_a_fit_follows_times_that_are_all_longer(run, tmp_path):
    record = json.loads((TESTS / "sweeps" / "h100.jsonl").read_text().splitlines()[0])
    launches = []
    for added in (0, 2):
        (path := tmp_path / "sweep.jsonl").write_text(json.dumps(record | {"us": [us + added for us in record["us"]]}))
        launches += map(float, re.findall(r"float = (.*)", run("fit", path, "--only", "dependent_launch_us")))
    assert launches[1] - launches[0] == pytest.approx(2, abs=0.3)


def test_the_compilers_fit_finds_a_planted_rate(run, tmp_path):
    records, shapes = [], [(16, 4096, 4096), (16, 8192, 8192), (512, 1024, 256), (512, 4096, 4096)]
    for kind, (m, n, k), tile in product(("tilelang", "triton"), shapes, product((64, 128), (64, 128), (64,))):
        problem = Example(m=m, n=n, k=k, a="float16", b="float16").problem()
        work = compilers.work_of(problem, resolve_target("h200"), kind)
        planted = replace(compiler_cost.FITTED[kind], memory_efficiency=0.5)
        us = compiler_cost.estimate(work, compiler_search.tiling_of(work, *tile, 3, 128), 1, planted).us
        config = dict(zip("MNK", tile, strict=True), num_stages=3, threads=128)
        records.append({"target": "h200", "kind": kind, "config": config, "shape": [m, n, k], "us": us})
    (path := tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, records)))
    rates = re.findall(r"memory_efficiency=(.*),", run("compiler_fit", path))
    assert list(map(float, rates)) == pytest.approx([0.5, 0.5], abs=0.08)
