"""Configs and a pruning function for `triton.autotune`, for a matmul that loops over `tl.dot`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import index
from typing import Any

from carver._api import hint_count, is_auto, problem_of, resolve_target
from carver.errors import InvalidArgument, Unavailable, Unsupported
from carver.policy import compiler_cost, compiler_search, compilers
from carver.policy.compiler_configs import renamed
from carver.policy.compilers import TRITON
from carver.policy.search import TYPICAL_EXTENT

__all__ = ["configs", "prune"]

_KEYS = {"BLOCK_M": "block_m", "BLOCK_N": "block_n", "BLOCK_K": "block_k", "GROUP_M": "raster"}
_EXTENTS = {"M": "m", "N": "n", "K": "k"}


def configs(
    func_or_problem: Any, target: Any, *, top: int = 8, rename: Mapping[str, str | None] | None = None
) -> list[Any]:
    """Return the `top` `triton.Config`s, best first, with the keys BLOCK_M, BLOCK_N, BLOCK_K and GROUP_M.

    `rename` maps keys to your own, or to None for one that your kernel lacks.
    """
    try:
        import triton
    except ModuleNotFoundError:
        raise Unavailable(
            'these configs need Triton; run pip install triton, or use carver.hints(compiler="triton")'
        ) from None
    top, names, row = hint_count("top", top), renamed(_KEYS, rename), resolve_target(target)
    return [
        triton.Config(
            {name: getattr(hint, field) for name, field in names.items()},
            num_warps=hint.threads // row.lanes,
            num_stages=hint.stages,
        )
        for hint in compiler_search.rank(problem_of(func_or_problem), row, TRITON, top)
    ]


def prune(
    func_or_problem: Any, target: Any = "auto", *, top: int = 4, rename: Mapping[str, str | None] | None = None
) -> Callable[..., list[Any]]:
    """Return an `early_config_prune` that keeps the `top` of your configs, best first, and none that cannot launch.

    The problem's symbolic extents are read from the kernel's arguments M, N and K, which `rename` also maps.
    """
    top, problem, names = hint_count("top", top), problem_of(func_or_problem), renamed(_KEYS | _EXTENTS, rename)
    # A decorator runs on import, where there may be no GPU yet.
    row = cache(lambda: resolve_target(target))
    if not is_auto(target):
        compilers.work_of(problem, row(), TRITON)

    def read(values: Mapping[str, Any], field: str) -> int:
        name = next((name for name in names if names[name] == field), field)
        if name not in values:
            raise InvalidArgument(f"the kernel has no {name} among {', '.join(values)}; give yours with `rename`")
        return index(values[name])

    def early_config_prune(candidates: Sequence[Any], named_args: Mapping[str, Any], **kwargs: Any) -> list[Any]:
        arguments = {**named_args, **kwargs}
        extents: dict[str, Any] = {axis: read(arguments, axis) for axis in "mnk" if getattr(problem, axis) is None}
        work = compilers.work_of(replace(problem, **extents), row(), TRITON)
        timed, refusals = [], []
        for config in candidates:
            choice = {f"block_{axis}": read(arguments | config.kwargs, f"block_{axis}") for axis in "mnk"}
            choice |= {"stages": max(1, config.num_stages), "threads": config.num_warps * work.target.lanes}
            try:
                tiling = compiler_search.tiling_of(work, **choice)
            except Unsupported as refusal:
                refusals.append(refusal)
            else:
                timed.append((compiler_cost.estimate(work, tiling, TYPICAL_EXTENT).us, config))
        if refusals and not timed:
            raise Unsupported(f"none of the {len(refusals)} configs can run. The first: {refusals[0]}")
        return [config for _, config in sorted(timed, key=lambda pair: pair[0])[:top]]

    return early_config_prune
