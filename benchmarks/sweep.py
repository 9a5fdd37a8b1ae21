"""Time many hints of many problems on the attached GPU, and write the JSON lines that fit.py reads."""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import harness
import runners
from jobs import BF16, F16, SHAPES, Job, int4, problem_of, sweep_line

import carver
from carver._api import resolve_target
from carver.policy import search

# Linear layers of Llama-3-70B, Llama-3.2-1B and Llama-2-7B, as (n, k), and token counts of which each form gets one.
FITTED_SHAPES = ((10240, 8192), (3072, 2048), (16384, 2048), (2048, 8192), (22016, 4096), (4096, 11008))
FITTED_TOKENS = ((1, 4, 16), (20, 32, 40, 64), (80, 128, 160, 256), (320, 512, 768), (1500, 2048, 4096))
# Linear layers of Qwen2.5-7B, Gemma-2-9B, Llama-2-13B and Phi-3-mini, as (n, k).
OTHER_SHAPES = (
    *((4608, 3584), (37888, 3584), (3584, 18944)),
    *((8192, 3584), (3584, 14336)),
    *((15360, 5120), (5120, 5120), (5120, 13824)),
    *((9216, 3072), (3072, 8192)),
)
OTHER_TOKENS = (2, 8, 24, 48, 96, 200, 384, 1000, 3000)
FORMS = (
    *(int4(F16, 128), int4(BF16, 32), "AWQ", "BitBLAS NF4", "BitBLAS 2-bit, (u - Z) * S", "MXFP4 x bf16"),
    *("NVFP4 x bf16", "W8A8", "int8 x int4 in groups", "fp8 per token and channel", "fp8 block-scaled", "dense bf16"),
)


def to_fit() -> Iterator[Job]:
    """The longest to compile come first."""
    for n, k, counts in ((4096, 14336, (64, 512, 2048)), (14336, 4096, (512,))):
        yield from (Job("int4 experts, counted", m, n, k) for m in counts)
    yield from (Job("GPTQ, group index", m, 4096, 14336) for m in (1, 16, 512))
    yield from (Job(int4(F16, 64), m, 4096, 4099) for m in (16, 512))
    for n, k in SHAPES:
        yield from (Job("fp8 block-scaled", m, n, k) for m in (4, 64, 128, 512))
        yield from (Job("dense bf16", m, n, k) for m in (16, 128))
    draw = random.Random(1)
    for form in FORMS:
        shapes = draw.sample(SHAPES + FITTED_SHAPES, len(FITTED_TOKENS))
        yield from (Job(form, draw.choice(counts), n, k) for counts, (n, k) in zip(FITTED_TOKENS, shapes, strict=True))


def unseen() -> Iterator[Job]:
    """Four problems of each form, with shapes and token counts that no fit may use."""
    draw = random.Random(0)
    for form in FORMS:
        for m, (n, k) in zip(draw.sample(OTHER_TOKENS, 4), draw.sample(OTHER_SHAPES, 4), strict=True):
            yield Job(form, m, n, k)


def hints_of(job: Job, others: int) -> list[carver.Hint]:
    """Return the hints that a user is given, some of the best other tiles, and other rings and options of any."""
    problem, tiles, draw = problem_of(job), {}, random.Random(0)
    chosen, many = (carver.hints(problem, "auto", top=top) for top in (8, 96))
    for hint in (*chosen, *many):
        tiles.setdefault((hint.instruction, hint.block_m, hint.block_n, hint.split_k, hint.transposed), hint)
    rest = [hint for hint in tiles.values() if hint not in chosen][: 3 * others // 2]
    if chosen[0].prepass and not (problem.b.format and problem.b.format.indexed):
        chosen += search.rank(problem, resolve_target("auto"), 2, workspace=False)
    rings = [hint for hint in many[:48] if hint not in (*chosen, *tiles.values())]
    for hints, count in ((rest, others), (rings, others // 2)):
        chosen += draw.sample(hints, min(count, len(hints)))
    return list(dict.fromkeys(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--unseen", action="store_true", help="the problems to judge by, and not those to fit to")
    parser.add_argument("--others", type=int, default=8, help="other tiles to time, and half as many other rings")
    parser.add_argument("--seconds", type=float, default=math.inf, help="keep what there is after about this long")
    options = parser.parse_args()
    harness.require_gpu()
    problems = dict.fromkeys(unseen() if options.unseen else to_fit())
    jobs = [replace(job, hint=hint) for job in problems for hint in hints_of(job, options.others)]
    times: dict[Job, dict[carver.Hint, float]] = defaultdict(dict)
    try:
        for job, result in harness.attempts(
            runners.prepare, jobs, options.seconds, lambda job: replace(job, hint=None)
        ):
            if isinstance(result, harness.Failure):
                print(f"{job}, {job.hint}: {str(result)[-300:]}")
            else:
                times[replace(job, hint=None)][job.hint] = result
    finally:
        target = resolve_target("auto").name
        options.output.write_text("".join(f"{sweep_line(target, *problem)}\n" for problem in times.items()))
    print(f"{sum(map(len, times.values()))} of {len(jobs)} kernels were exact, and were timed")


if __name__ == "__main__":
    main()
