"""The examples of the docs that need tilelang and Triton."""

import runpy
import subprocess
import sys
from pathlib import Path

import torch

DOCUMENTS = runpy.run_path(str(Path(__file__).parents[1] / "documents.py"))


def test_the_python_runs(monkeypatch):
    monkeypatch.chdir(DOCUMENTS["ROOT"])
    assert DOCUMENTS["run_examples"]("compilers.md", has_gpu=torch.cuda.is_available()) == 5


def test_the_sweep_lists_the_configs_that_the_docs_count():
    """In a process of its own, since there is no `tvm` to import until tilelang has been."""
    script = (
        "import collections, compiler_sweep as sweep, compiler_compare; target = sweep.resolve_target('h200'); "
        "jobs = [*sweep.tilelang_jobs(target), *sweep.triton_jobs(target)]; "
        "print('times {tilelang} configs of the `T.gemm` kernel and {triton} of'.format_map("
        "collections.Counter(job[0] for job in jobs)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=DOCUMENTS["ROOT"] / "benchmarks", text=True)
    assert printed.splitlines()[-1] in DOCUMENTS["PAGES"]["compilers.md"].read_text()
