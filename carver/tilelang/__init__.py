"""Configs for `tilelang.autotune`, and ready `T.gemm` kernels. `configs` does not need tilelang."""

from collections.abc import Callable, Mapping
from importlib import import_module, util
from typing import Any

from carver._api import hint_count, problem_of, resolve_target
from carver.errors import Unavailable
from carver.hint import Hint
from carver.policy import compiler_search
from carver.policy.compiler_configs import TILELANG_KEYS, renamed, tilelang_config
from carver.policy.compilers import TILELANG
from carver.problem import Problem

__all__ = ["compile", "configs", "program"]


def configs(
    func_or_problem: Any,
    target: Any,
    *,
    top: int = 8,
    split_k: bool = False,
    rename: Mapping[str, str | None] | None = None,
) -> list[dict[str, int]]:
    """Return the `top` configs, best first, with the keys block_M, block_N, block_K, num_stages and threads.

    With `split_k` the kernel can split k among blocks, and that is a key too.
    `rename` maps keys to your own, or to None for one that your kernel lacks.
    """
    names = renamed({key: key for key in TILELANG_KEYS if split_k or key != "split_k"}, rename)
    top, problem, row = hint_count("top", top), problem_of(func_or_problem), resolve_target(target)
    hints = compiler_search.rank(problem, row, TILELANG, top, split_k=split_k)
    return [{name: config[key] for name, key in names.items()} for config in map(tilelang_config, hints)]


def program(
    problem: Problem,
    target: Any,
    config: Hint | Mapping[str, int] | None = None,
    *,
    offset: int = 0,
    signed: bool = False,
) -> Any:
    """Return a tile program for `tilelang.compile`, with the first of `configs` unless you give one.

    Integer codes stand for `code - offset`, and are two's complement if `signed`.
    """
    return _programs().program(problem, resolve_target(target), config, split_k=False, offset=offset, signed=signed)


def compile(
    problem: Problem,
    target: Any = "auto",
    config: Hint | Mapping[str, int] | None = None,
    *,
    offset: int = 0,
    signed: bool = False,
) -> Callable[..., Any]:
    """Compile the fastest program, which may split k. The result takes its input tensors and returns C."""
    ready, row = _programs(), resolve_target(target)
    return ready.compiled(ready.program(problem, row, config, split_k=True, offset=offset, signed=signed), row)


def _programs() -> Any:
    if (spec := util.find_spec("tilelang")) is None or spec.origin is None:
        raise Unavailable('ready kernels need tilelang; run pip install ".[tilelang]" in a checkout of carver')
    return import_module("carver.tilelang._ready")
