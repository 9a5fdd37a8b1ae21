"""The products that the benchmarks time, by name. Needs no GPU."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import carver
from carver._api import resolve_target
from carver._tuning.fitting import Timing

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import expert_forms
import gguf_forms
import workloads
from operands import multiply, plain

# Llama-3-8B's linear layers, as (n, k).
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
TOKENS = (1, 4, 16, 64, 128, 512, 4096)
ROUTINGS = expert_forms.IN_TE + expert_forms.IN_TIR
F16, BF16, F64 = "float16", "bfloat16", "float64"
EXPERT_SHARES = (23, 2, 9, 1, 14, 5, 7, 3)


def int4(dtype: str, group: int) -> str:
    return f"int4, {dtype}, group {group}"


BUILDERS: dict[str, Callable[[int, int, int], Any]] = {
    **workloads.FORMS,
    **gguf_forms.FORMS,
    **{
        int4(dtype, group): workloads.weight_only(replace(workloads.INT4, dtype=dtype, group=group))
        for dtype in (F16, BF16)
        for group in (16, 32, 64, 128)
    },
    "dense bf16": workloads.weight_only(plain(BF16)),
    "bf16 weights": workloads.weight_only(plain(BF16)),  # as constants
    "float64": partial(multiply, plain(F64), plain(F64), out=F64),
    "float64, B as [k, n]": partial(multiply, plain(F64), plain(F64, transposed=True), out=F64),
    **{name: partial(form.build, shares=EXPERT_SHARES) for name, form in workloads.FORMS.items() if "experts" in name},
}


@dataclass(frozen=True)
class Job:
    form: str
    m: int
    n: int
    k: int
    by: str = "carver"
    hint: carver.Hint | None = None

    def __str__(self) -> str:
        return f"{self.form}, {self.m} x {self.n} x {self.k}, by {self.by}"


NO_OVERLAP = "carver, no dependent launch"
COPY, COPY_BYTES = Job("copy", 0, 0, 0, "torch"), 1 << 31  # read and written


@lru_cache(maxsize=8)
def build(form: str, m: int, n: int, k: int) -> Any:
    return BUILDERS[form](m, n, k)


def case_of(job: Job) -> Any:
    """Dense weights are read as they lie, as cuBLAS reads them."""
    case = build(job.form, job.m, job.n, job.k)
    return case, () if job.form.startswith(("dense", F64)) else case.constants


def expert_offsets(tokens: int) -> list[int]:
    return expert_forms.indptr_of(tokens, EXPERT_SHARES).tolist()


@cache
def problem_of(job: Job) -> carver.Problem:
    case, constants = case_of(job)
    return carver.analyze(case.func)._with_constants(constants)


def briefly(hint: carver.Hint) -> dict[str, object]:
    kept = (field for field in fields(hint) if field.default is MISSING or getattr(hint, field.name) != field.default)
    return {field.name: getattr(hint, field.name) for field in kept if field.name != "predicted_us"}


def sweep_line(target: str, job: Job, times: dict[carver.Hint, float]) -> str:
    """One problem of a sweep. Each hint has only the keys in which it differs from the first."""
    first, *others = (hint.to_dict() for hint in times)
    changes = [{key: x for key, x in hint.items() if x != first[key] and key != "predicted_us"} for hint in others]
    hints, us = [briefly(next(iter(times))), *changes], [round(each, 2) for each in times.values()]
    record = {"target": target, "form": job.form, "shape": [job.m, job.n, job.k], "hints": hints, "us": us}
    return json.dumps(record, separators=(",", ":"))


def read_sweep(path: Path) -> Iterator[Timing]:
    for record in map(json.loads, path.read_text().splitlines()):
        problem, target = problem_of(Job(record["form"], *record["shape"])), resolve_target(record["target"])
        for changes, us in zip(record["hints"], record["us"], strict=True):
            yield Timing(problem, target, carver.Hint.from_dict(record["hints"][0] | changes), us)
