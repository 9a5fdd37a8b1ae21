"""Judge the cost model for tilelang and Triton against compiler_sweep.py's times, and fit its constants to them.

Needs SciPy and no GPU. It also fits to each half of the shapes and judges on the other.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from carver._api import resolve_target
from carver._constants import range_of
from carver._examples import Example
from carver._tuning.fitting import Times, Verdict
from carver.policy import compiler_cost, compiler_search, compilers
from carver.policy.compiler_cost import Constants

Record = dict[str, Any]
RANGES = {
    **dict.fromkeys(("memory_efficiency", "tensor_efficiency", "rereads"), (1e-9, 1)),
    **dict.fromkeys(("sharpness", "memory_sharpness"), range_of("sharpness")),
    "per_instruction": (1, 1e9),
}


class Sweep:
    def __init__(self, records: list[Record], compiler: str) -> None:
        self.configs = []
        for record in records:
            (m, n, k), config = record["shape"], record["config"]
            example = Example(m=m, n=n, k=k, a="float16", b="uint4b8" if record["kind"] == "w4a16" else "float16")
            work = compilers.work_of(example.problem(), resolve_target(record["target"]), compiler)
            threads = config.get("threads") or 32 * config["num_warps"]
            choice = *[*config.values()][:3], config["num_stages"], threads, config.get("split_k", 1)
            self.configs.append((work, compiler_search.tiling_of(work, *choice)))
        self.times = Times(((x["kind"], *x["shape"], x["target"]) for x in records), [x["us"] for x in records])

    def predicted_us(self, constants: Constants) -> list[float]:
        return [compiler_cost.estimate(work, tiling, 1, constants).us for work, tiling in self.configs]

    def judge(self, constants: Constants) -> Verdict:
        return self.times.verdict(self.predicted_us(constants))

    def fitted(self, start: Constants) -> Constants:
        names, logs = asdict(start), np.log(list(asdict(start).values()))

        def constants(x: np.ndarray) -> Constants:
            return replace(start, **dict(zip(names, map(float, np.exp(x)), strict=True)))

        def residuals(x: np.ndarray) -> np.ndarray:
            return np.concatenate([self.times.residuals(self.predicted_us(constants(x))), 0.15 * (x - logs)])

        ranges = np.log([RANGES.get(name, (1e-9, 1e9)) for name in names])
        bounds = (ranges + np.array([-1e-6, 1e-6])).T  # A start may lie on its bound.
        return constants(least_squares(residuals, logs, bounds=bounds, loss="soft_l1", f_scale=0.05, max_nfev=15).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    paths = parser.parse_args().sweeps
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"there is no {missing[0]}; compiler_sweep.py writes it")
    records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    shapes = sorted({tuple(record["shape"]) for record in records})
    for compiler, now in compiler_cost.FITTED.items():
        own = [record for record in records if (record["kind"] == "triton") == (compiler == "triton")]
        sweep = Sweep(own, compiler)
        fitted = sweep.fitted(now)
        print(f"{compiler}\nnow: {sweep.judge(now)}\nfitted: {sweep.judge(fitted)}")
        halves = [Sweep([r for r in own if tuple(r["shape"]) in shapes[start::2]], compiler) for start in (0, 1)]
        for seen, unseen in (halves, halves[::-1]):
            print(f"unseen half: {unseen.judge(seen.fitted(Constants()))}")
        print(*(f"{name}={value:.3g}," for name, value in asdict(fitted).items()), sep="\n")


if __name__ == "__main__":
    main()
