"""Running a job on the GPU, by carver or by a peer: checked on integers, and then timed on random tokens."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

import harness
import numpy as np
import torch
from jobs import COPY, COPY_BYTES, F16, NO_OVERLAP, Job, build, case_of, expert_offsets, int4, problem_of

import carver
from carver import _measure

PEERS = ("DeepGEMM", "Humming", "cuBLAS")
PEER_TOLERANCE = 2e-2  # Peers may sum parts of k in 16 bits. carver must be exact.
_CHECKED_LAUNCHES = 16  # A race may spoil only some.

Tensors = dict[str, torch.Tensor]  # by the name of the parameter
Binder = Callable[[Tensors], Callable[[], Any]]


def ours(job: Job) -> Binder:
    case, constants = case_of(job)
    kernel = carver.compile(case.func, "auto", constants=constants, hint=job.hint)
    _ = kernel._main, kernel._signature.repacked and kernel._repacker  # They compile on first use.

    def bind(tensors: Tensors) -> Callable[[], Any]:
        run = kernel.bind(*(tensors[name] for name in constants))
        return partial(run, *(tensor for name, tensor in tensors.items() if name not in constants))

    return bind


def ours_without_dependent_launch(job: Job) -> Binder:
    (hint,) = carver.hints(problem_of(job), "auto", top=1)
    return ours(replace(job, hint=replace(hint, dependent_launch=False)))


def loop(job: Job) -> Binder:
    """One kernel for each expert, compiled for its own token count, which a real router does not know beforehand."""
    bounds = pairwise(expert_offsets(job.m))
    groups = [(expert, slice(first, end)) for expert, (first, end) in enumerate(bounds) if first < end]
    binders = [ours(Job(int4(F16, 128), rows.stop - rows.start, job.n, job.k)) for _, rows in groups]

    def bind(t: Tensors) -> Callable[[], Any]:
        runs = [
            binder({"A": t["A"][rows], "B": t["B"][expert], "BScale": t["BScale"][expert], "C": t["C"][rows]})
            for binder, (expert, rows) in zip(binders, groups, strict=True)
        ]
        return lambda: [run() for run in runs]

    return bind


def deep_gemm(job: Job) -> Binder:
    from deep_gemm import fp8_gemm_nt

    def bind(t: Tensors) -> Callable[[], Any]:
        # Its own layout, along m in 16-byte-aligned columns. With any other, each call launches a transpose too.
        scales = t["AScale"].new_zeros(t["AScale"].shape[1], -(-job.m // 4) * 4).T[: job.m].copy_(t["AScale"])
        return partial(fp8_gemm_nt, (t["A"], scales), (t["B"], t["BScale"]), t["C"], compiled_dims="nk")

    return bind


def humming(job: Job) -> Binder:
    """For int4 or MXFP4. It compiles on its first call."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def bind(t: Tensors) -> Callable[[], Any]:
        scales = t["BScale"]
        format: dict[str, Any] = {"dtype": "uint4", "group_size": job.k // scales.shape[1]}
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
            format |= {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}
        layer = HummingLayer(shape_n=job.n, shape_k=job.k, weight_config=format, torch_dtype=t["A"].dtype).cuda()
        layer.load_from_tensors({"weight": t["B"].view(torch.int32), "weight_scale": scales})
        layer.transform()
        # Humming's own choice for this token count. Left to itself it would compile its choice for every count.
        (choice,) = (c for low, high, c in get_heuristics_config(layer.humming_config) if low < job.m <= high)
        return partial(layer, t["A"], outputs=t["C"], tuning_config=json.dumps(choice))

    return bind


def cublas(job: Job) -> Binder:
    return lambda t: partial(torch.mm, t["A"], t["B"] if "[k, n]" in job.form else t["B"].T, out=t["C"])


CONTENDERS = {
    "carver": ours,
    NO_OVERLAP: ours_without_dependent_launch,
    "a loop": loop,
    "DeepGEMM": deep_gemm,
    "Humming": humming,
    "cuBLAS": cublas,
}


def tiled(array: np.ndarray, shape: list[int]) -> torch.Tensor:
    """Repeat an array on the GPU until it fills `shape`. As signed integers, since torch indexes few other types."""
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).cuda()
    tensor = tensor.repeat(*(-(-whole // part) for whole, part in zip(shape, array.shape, strict=True)))
    return tensor.new_empty(shape).copy_(tensor[tuple(map(slice, shape))]).view(getattr(torch, array.dtype.name))


def measure(jobs: Sequence[Job], seconds: float) -> tuple[dict[Job, float], dict[Job, str]]:
    """Return the microseconds of each job, and why the others have none."""
    times, failures = {}, {}
    for job, result in harness.attempts(prepare, list(dict.fromkeys(jobs)), seconds):
        if isinstance(result, harness.Failure):
            # A traceback's first line that is not indented, after its heading, names the error.
            lines = [line for line in str(result).splitlines() if line and not line.startswith((" ", "Traceback"))]
            failures[job] = lines[0][:200]
        else:
            times[job] = result
        print(f"{job}: {f'{result:.2f} us' if job in times else str(result)[-600:]}", file=sys.stderr, flush=True)
    return times, failures


def prepare(job: Job) -> Callable[[], float]:
    if job == COPY:
        return lambda: COPY_BYTES / _measure.copy_gb_per_s(COPY_BYTES // 2) / 1e3
    # NumPy makes a small case, which repeats along m and n with periods that are no tile's size.
    tokens = job.m if "experts" in job.form else min(job.m, 23)
    small = build(job.form, tokens, min(job.n, 384 if "block" in job.form else 72), job.k)
    parameters = case_of(job)[0].func.params
    shapes = {parameter.name: [int(size) for size in parameter.shape] for parameter in parameters}
    arrays, bind = dict(zip(shapes, [*small.inputs, small.expected], strict=True)), CONTENDERS[job.by](job)

    def checked_runs(copies: int) -> list[Callable[[], Any]]:
        tensors = {name: tiled(array, shapes[name]) for name, array in arrays.items()}
        expected = tensors["C"].float().clone()
        runs = [bind(tensors | {name: tensors[name].clone() for name in small.constants}) for _ in range(copies)]
        for run in runs[1:]:
            run()
        errors = []
        for run in islice(cycle(runs), 1 if job.by in PEERS else _CHECKED_LAUNCHES):
            tensors["C"].fill_(torch.nan)
            run()
            errors.append((tensors["C"].float() - expected).norm() / expected.norm())
        error = float(torch.stack(errors).max())
        if not error <= (PEER_TOLERANCE if job.by in PEERS else 0):
            raise AssertionError(f"wrong, with a relative error of {error:.1e}")
        if (a := tensors["A"]).is_floating_point():  # Small integers draw less power, and run faster, than real data.
            a.copy_(torch.randn(a.shape, device=a.device))
        return runs

    if job.by in PEERS:  # They compile on their first call, which is better made while every core is at work.
        checked_runs(1)
    weight_bytes = sum(math.prod(shapes[name]) * arrays[name].itemsize for name in small.constants)
    return lambda: harness.graph_us(checked_runs(harness.copies_of(weight_bytes)))
