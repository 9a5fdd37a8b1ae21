"""Run the top 8 hints of several problems under each of compute-sanitizer's tools, and print what it finds."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import tvm

import carver
from carver._examples import Example

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from example_inputs import inputs_of

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Each with whether its weights are repacked.
PROBLEMS = (
    (Example(m=16, n=4096, k=4096, a="float16", b="uint4b8"), True),
    (Example(m=100, n=2008, k=2752, a="bfloat16", b="uint4b8", group_size=64), True),
    (Example(m=1009, n=4096, k=1024, a="float16", b="int4"), True),
    (Example(m=1, n=1000, k=4096, a="float16", b="uint4", group_size=32), False),
)


def launch_top_hints(example: Example, repack: bool) -> None:
    a, constants, weights = inputs_of(example, example.m or 1, np.random.default_rng(0))
    expected = (a.astype(np.float64) @ weights.T).astype(a.dtype)
    func, names = example.function(), example.constants if repack else ()
    inputs = [tvm.runtime.tensor(array, tvm.cuda(0)) for array in (a, *constants)]
    for hint in carver.hints(func, "auto", constants=names):
        out = tvm.runtime.tensor(np.full_like(expected, np.nan), tvm.cuda(0))
        carver.compile(func, "auto", constants=names, hint=hint)(*inputs, out)
        if (out.numpy() != expected).any():
            raise SystemExit(f"{hint} is wrong")


def sanitize(tool: str, index: int) -> bool:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "2"]
    result = subprocess.run([*command, sys.executable, __file__, str(index)], capture_output=True, text=True)
    report = result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
    print(f"{tool}, {PROBLEMS[index][0].problem()}: {report}", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    if sys.argv[1:]:
        launch_top_hints(*PROBLEMS[int(sys.argv[1])])
    else:
        with ThreadPoolExecutor() as pool:
            clean = list(pool.map(lambda pair: sanitize(*pair), product(TOOLS, range(len(PROBLEMS)))))
        raise SystemExit(not all(clean))
