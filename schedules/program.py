"""A whole scheduled function: its signature, and one kernel for each range of token counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from carver._config import SCALAR, Config, TensorConfig, config_of
from carver._stage import MOST_GATHERED_TOKENS
from carver._staging import is_repacked, tokens_place
from carver._tir import Buffer, Var, uses
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.analysis.match import Match
from carver.hint import Hint
from carver.intrinsics import emit
from carver.intrinsics.amd import Gcn
from carver.intrinsics.machine import emitting_for
from carver.intrinsics.nvidia import Ptx
from carver.schedules import (
    asynchronous,
    interleaving,
    prepass,
    repack,
    scalar,
    sorting_prepass,
    split,
    synchronous,
    tensor_memory,
)
from carver.schedules.codegen import for_codegen
from carver.targets import Target

# A hint with the most tokens that it serves. The last of a function's has no limit.
Dispatch = Sequence[tuple[int | None, Hint]]
# Kernels whose tokens are the same operand, in elements of the same size, share the workspace of their prepasses.
_Workspaces = dict[tuple[bool | str, int], Matrix]


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """`func` takes the user's parameters that it still needs, with the repacked arrays before the first output.

    The workspaces come last. They need to last for one call.
    """

    func: tirx.PrimFunc
    parameters: tuple[Buffer | Var, ...]  # of `func`, as the user's function and `repack` name them
    repack: repack.Repack | None
    workspaces: tuple[Buffer, ...]
    alignment: int  # of each tensor, in bytes


def build(match: Match, dispatch: Dispatch, target: Target) -> Program:
    hints = [hint for _, hint in dispatch]
    plan = _repack(match, hints, target)
    # TVM launches all of a function's kernels the same way.
    dependent = all(hint.dependent_launch for hint in hints)
    workspaces: _Workspaces = {}

    def kernels() -> None:
        served = 0
        for limit, hint in dispatch:
            tokens = match.tokens.extent
            conditions = [tokens > served, *(axis.extent > 0 for axis in (match.batch, match.m, match.n))]
            with emit.when(tirx.all(*conditions, *([] if limit is None else [tokens <= limit]))):
                _emit_kernel(match, replace(hint, dependent_launch=dependent), target, plan, workspaces, limit)
            served = limit or 0

    with emitting_for(Gcn(splits_barriers="split_barrier" in target.features) if target.kind == "rocm" else Ptx()):
        body = emit.function([], kernels).body
    spaces = tuple(matrix.buffer for matrix in workspaces.values())
    parameters = [*_parameters(match, plan, body), *spaces]
    attributes = {**match.func.attrs, "s_tir": True, "tirx.is_scheduled": True}
    if dependent:
        attributes["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]  # TVM's spelling
    configs = (config_of(match.problem, hint, target) for hint in hints if hint.instruction != SCALAR)
    pads = any("padded" in config.stagings.values() for config in configs)
    return Program(
        func=for_codegen(tirx.PrimFunc(parameters, body).with_attr(attributes), target),
        parameters=tuple(parameters),
        repack=plan,
        workspaces=spaces,
        alignment=ALIGNMENT * (1 + pads),
    )


def _repack(match: Match, hints: Sequence[Hint], target: Target) -> repack.Repack | None:
    """The policy gives all the kernels of a function instructions that want the same repack."""
    if hints[0].instruction == SCALAR:
        return None
    configs = [config_of(match.problem, hint, target) for hint in hints]
    first, row = configs[0], configs[0].instruction
    match = match.transposed() if _is_turned(hints[0], first) else match
    if is_repacked(first.problem, row):
        return (repack.plan if first.stagings["a"] == "repacked" else repack.plan_rows)(match, row)
    scalings = {c.instruction.scaling for c in configs if isinstance(c, TensorConfig) and c.repacks_scales}
    scaling = scalings.pop() if len(scalings) == 1 else None
    return None if scaling is None else repack.plan_scales(match, scaling)


def _is_turned(hint: Hint, config: Config | TensorConfig) -> bool:
    """Whether a repack is for the user's A, and a prepass for their B."""
    return hint.transposed != (tokens_place(config.problem, config.instruction) == "a")


def _emit_kernel(
    match: Match, hint: Hint, target: Target, plan: repack.Repack | None, workspaces: _Workspaces, limit: int | None
) -> None:
    if hint.instruction == SCALAR:
        return scalar.emit_kernel(match, hint)
    config, match = config_of(match.problem, hint, target), match.transposed() if hint.transposed else match
    match, row, space = replace(match, problem=config.problem), config.instruction, None
    if isinstance(config, Config) and config.interleaved:
        assert plan and plan.sorting
        space = workspaces["interleaved", len(workspaces)] = interleaving.workspace(match, config, limit)
        interleaving.emit_kernel(match, config, space, plan.sorting)
    elif hint.prepass:
        own = match.transposed() if tokens_place(config.problem, row) == "a" else match
        space = workspaces.setdefault((_is_turned(hint, config), row.bits), prepass.workspace(own, row))
        order, tokens, dependent = plan.sorting if plan else None, own.m.size or limit, hint.dependent_launch
        if not order:
            shares = not isinstance(config, TensorConfig) and config.blocks_per_sm > 1
            prepass.emit_kernel(own, row, space, tokens, dependent_launch=dependent, shares_sms=shares)
        elif tokens and tokens <= MOST_GATHERED_TOKENS:
            sms = target.sms // tokens
            sorting_prepass.emit_gathering_kernel(match, row, space, order, sms, dependent_launch=dependent)
        else:
            sorting_prepass.emit_scattering_kernel(match, row, space, order, dependent_launch=dependent)
    if isinstance(config, TensorConfig):
        return tensor_memory.emit_kernel(match, config, plan, space)
    if hint.pipeline == "tma":
        return asynchronous.emit_kernel(match, config, plan, space)
    if config.blocks_k == config.cluster:
        return synchronous.emit_kernel(match, config, plan, space)
    parts = workspaces["parts", len(workspaces)] = split.workspace(match, config.blocks_k, limit)
    synchronous.emit_kernel(match, config, plan, space, parts)
    split.emit_kernel(match, parts)


def _parameters(match: Match, plan: repack.Repack | None, body: tirx.Stmt) -> list[Buffer | Var]:
    if plan is None:
        return list(match.func.params)
    replaced = {source for source in plan.sources if not uses(body, source)}
    kept = [parameter for parameter in match.func.params if parameter not in replaced]
    outputs = {output.buffer for output in match.outputs}
    position = next(i for i, parameter in enumerate(kept) if parameter in outputs)
    return [*kept[:position], *plan.buffers, *kept[position:]]
