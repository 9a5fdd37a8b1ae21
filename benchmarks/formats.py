"""Quantized formats, ragged shapes and experts beside their yardsticks, in one run on the attached GPU.

Needs a CUDA build of torch. Prints Markdown.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import harness
import runners
from jobs import BF16, F16, F64, ROUTINGS, Job, int4

from carver import _device
from carver._rounding import round_up
from carver.intrinsics.catalogue import LINE

# Each form, and the type and group of the plain int4 kernel that it is held against.
FOUR_BIT = {
    "MLC q4f16_1": (F16, 32),
    "MLC q4f16_0": (F16, 32),
    "AWQ": (F16, 128),
    "GPTQ": (F16, 128),
    "GPTQ, group index": (F16, 128),
    "BitBLAS 4-bit, (u - Z) * S": (F16, 128),
    "BitBLAS 4-bit, u * S - Z": (F16, 128),
    "BitBLAS NF4": (F16, 128),
    "GGUF Q4_0": (F16, 32),
    "GGUF IQ4_NL": (F16, 32),
    "two's complement": (F16, 128),
    "float32 group scales": (F16, 128),
    "float32 group scales and weights": (BF16, 128),
    "W @ x.T": (F16, 128),
    "int8 x int4 in groups": (F16, 128),
    "fp8 x int4 in groups": (F16, 128),
    "MXFP4 x bf16": (BF16, 32),
    "MXFP4 x bf16, float32 weights": (BF16, 32),
    "MXFP4 x f16": (F16, 32),
    "NVFP4 x bf16": (BF16, 16),
    "NVFP4 x f16": (F16, 16),
}
# The group, a ragged (m, n, k), and the next aligned one.
RAGGED = [
    *((128, (m, 4096, 4096), (aligned, 4096, 4096)) for m, aligned in ((17, 32), (100, 128), (1009, 1024))),
    *((128, (m, n, 4096), (m, aligned, 4096)) for n, aligned in ((4304, 4352), (4099, 4224)) for m in (16, 512)),
    *((64, (m, 4096, k), (m, 4096, aligned)) for k, aligned in ((10944, 11008), (4099, 4160)) for m in (16, 512)),
]
# Each form, and the bytes of an element of its tokens.
UNALIGNED = {int4(F16, 64): 2, "bf16 weights": 2, "W8A8": 1, "fp8 block-scaled": 1}


class Pair(NamedTuple):
    job: Job
    yardstick: Job


def experts(options: argparse.Namespace) -> Iterator[Pair]:
    for n, k in options.shapes:
        for m in options.expert_tokens:
            yield Pair(job := Job(f"int4 experts, {options.routing}", m, n, k), replace(job, by="a loop"))


def forms(options: argparse.Namespace) -> Iterator[Pair]:
    for form, yardstick in FOUR_BIT.items():
        for n, k in options.shapes:
            for m in options.m:
                yield Pair(Job(form, m, n, k), Job(int4(*yardstick), m, n, k))


def ragged(options: argparse.Namespace) -> Iterator[Pair]:
    for group, shape, aligned in RAGGED:
        yield Pair(Job(int4(F16, group), *shape), Job(int4(F16, group), *aligned))


def unaligned(options: argparse.Namespace) -> Iterator[Pair]:
    """Rows of tokens that are aligned to one element, 16 bytes and 32 bytes, if k is a multiple of 128."""
    for (form, size), (n, k) in product(UNALIGNED.items(), options.shapes):
        for more, m in product((3, 16 // size, 32 // size), options.m):
            yield Pair(Job(form, m, n, k + more), Job(form, m, n, round_up(k + more, LINE // size)))


def doubles(options: argparse.Namespace) -> Iterator[Pair]:
    for form in (F64, f"{F64}, B as [k, n]"):
        yield Pair(job := Job(form, 4096, 4096, 4096), replace(job, by="cuBLAS"))


# In the order in which they start: the longest jobs first.
SECTIONS = {
    "experts": (experts, "Grouped int4 over 8 uneven experts, beside a loop of single GEMMs"),
    "forms": (forms, "4-bit forms beside plain int4 of the same type and group"),
    "ragged": (ragged, "Ragged shapes beside the next aligned one"),
    "unaligned": (unaligned, "A k that is a little longer, beside the next whose rows are whole lines"),
    "doubles": (doubles, "float64 beside cuBLAS"),
}


def report(sections: dict[str, list[Pair]], times: dict[Job, float], failures: dict[Job, str]) -> None:
    def cells(job: Job, other: Job) -> list[str]:
        sizes = [f"{each.m} x {each.n} x {each.k}" for each in (job, other)]
        yardstick = other.by if other.by != job.by else other.form if other.form != job.form else sizes[1]
        us = [f"{times[each]:.1f}" if each in times else "failed" for each in (job, other)]
        ratio = f"{times[job] / times[other]:.2f}" if job in times and other in times else ""
        return [job.form, sizes[0], us[0], yardstick, us[1], ratio]

    for name, pairs in sections.items():
        print(f"## {SECTIONS[name][1]}\n")
        header = ["form", "m x n x k", "us", "yardstick", "its us", "our time over its"]
        harness.print_table(header, (cells(*pair) for pair in pairs))
    if failures:
        print("## Failures\n")
        print("\n".join(f"- {job}: {reason}" for job, reason in failures.items()))


def n_by_k(text: str) -> tuple[int, int]:
    n, k = text.split("x")
    return int(n), int(k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", default=list(SECTIONS), choices=SECTIONS)
    parser.add_argument("--shapes", nargs="+", type=n_by_k, default=[(4096, 14336)], help="NxK, but not for ragged")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16, 512], help="for forms and unaligned")
    parser.add_argument("--expert-tokens", nargs="+", type=int, default=[64, 512, 2048])
    parser.add_argument("--routing", default="counted", choices=ROUTINGS)
    parser.add_argument("--only", default="", help="keep the forms whose names contain this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="report what there is after about this long")
    options = parser.parse_args()
    sections = {
        name: [pair for pair in pairs(options) if options.only in pair.job.form]
        for name, (pairs, _) in SECTIONS.items()
        if name in options.sections
    }
    jobs = [job for pairs in sections.values() for pair in pairs for job in pair]
    times, failures = runners.measure(jobs, options.seconds)
    print(f"{_device.describe().product}, cold L2. Each of carver's kernels was exact before it was timed.\n")
    report(sections, times, failures)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
