"""The public functions. TVM is imported only when a function is given, so planning works without it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from carver import _chain_plan, _device, targets
from carver._chain import Chain
from carver._environment import require_tir, require_tvm
from carver._violations import violations
from carver.errors import CarverError, InvalidArgument, Unsupported, _flag, _integer, _one_of, _shown
from carver.hint import Hint
from carver.policy import chains, compiler_search, explanation, search
from carver.policy.compilers import COMPILERS
from carver.problem import Problem, _buffer_names
from carver.targets import Target

if TYPE_CHECKING:
    from carver._kernel import Kernel
    from carver._store import Dispatch
    from carver.analysis.chains import ChainMatch
    from carver.analysis.match import Match

_SAFE_EXTENT = 2**31 - 2**20
_EVERY_HINT = 2**31  # more than any search has, and few enough for islice


def analyze(func: Any) -> Problem | None:
    """Return the matmul that a PrimFunc holds, or its chain of small float64 contractions, or else None.

    Raises `Unsupported` if it holds a matmul together with work that cannot fuse with it.
    """
    found = _find(func)
    return None if found is None else found.problem


def hints(
    func_or_problem: Any,
    target: Any,
    *,
    constants: Iterable[str] = (),
    top: int = 8,
    tf32: bool = False,
    compiler: str | None = None,
) -> list[Hint]:
    """Return the `top` hints with the least predicted time, best first.

    `constants` names the buffers that keep their values between calls, which allows the weights to be repacked.
    `tf32` allows float32 operands to be cut to 10 bits of mantissa, for the tensor cores.
    `compiler` is "tilelang" or "triton" for hints that a kernel of theirs will use, and not `compile`.
    """
    top, row, compiler = hint_count("top", top), resolve_target(target), _compiler(compiler)
    problem = problem_of(func_or_problem, constants, tf32, None if compiler else row)
    if isinstance(problem, Chain):
        return chains.rank(problem, row, top)
    return search.rank(problem, row, top) if compiler is None else compiler_search.rank(problem, row, compiler, top)


def explain(
    func_or_problem: Any, target: Any, *, constants: Iterable[str] = (), tf32: bool = False, compiler: str | None = None
) -> str:
    """Return, for people to read, what `compile` would choose, or what is best for another `compiler`, and why."""
    row, compiler = resolve_target(target), _compiler(compiler)
    problem = problem_of(func_or_problem, constants, tf32, None if compiler else row)
    text = chains.explain(problem, row) if isinstance(problem, Chain) else explanation.explain(problem, row, compiler)
    if compiler is None and (tuned := _tuned(problem, row)):
        text += f"\n\nThis problem was tuned, so compile takes:\n{explanation.table([hint for _, hint in tuned])}"
    return text


def compile(
    func: Any, target: Any, *, constants: Iterable[str] = (), hint: Hint | None = None, tf32: bool = False
) -> "Kernel":
    """Build a PrimFunc into machine code with `hint`, a stored tuning result or the policy's choice. Needs no GPU."""
    row, names = resolve_target(target), _names(constants)
    require_tvm()
    found = match_for(func, row, names, tf32, hint)
    if hint is None:
        return build(found, dispatch_for(found.problem, row), row, names)
    if not isinstance(hint, Hint):
        remedies = {Mapping: "read it with Hint.from_dict", str: "read it with Hint.from_json", list: "take one"}
        remedy = "".join(f"; {text}" for kind, text in remedies.items() if isinstance(hint, kind))
        raise InvalidArgument(f"hint must be a carver.Hint, got {type(hint).__name__}{remedy}")
    require_valid(found.problem, hint, row)
    return build(found, [(None, hint)], row, names)


def require_valid(problem: Problem, hint: Hint, row: Target) -> None:
    if reasons := list(_violations(problem, hint, row)):
        raise Unsupported(f"the hint cannot run on {row.name}:" + "".join(f"\n- {reason}" for reason in reasons))


def match_for(func: Any, row: Target, constants: Iterable[str], tf32: bool, hint: Any = None) -> "Match | ChainMatch":
    """Return what `compile` builds a function as."""
    found = _require(func)
    if hint is None or (isinstance(hint, Hint) and _chain_plan.is_for_a_chain(hint)):
        found = _preferred(found, row)
    found = replace(found, problem=replace(found.problem._with_constants(constants), tf32=tf32))  # type: ignore[arg-type]
    if isinstance(hint, Hint) and not isinstance(found.problem, Chain) and any(_violations(found.problem, hint, row)):
        from carver.analysis.match import match

        # A stored hint may be for operands that are computed as they are written, and not decoded.
        plain = match(found.func, plainly=True)
        if plain and not any(_violations((plain := plain.with_constants(constants, tf32=tf32)).problem, hint, row)):
            return plain
    return found


def dispatch_for(problem: Problem, row: Target) -> "Dispatch":
    """Return what was tuned, or else the policy's first choices."""
    if tuned := _tuned(problem, row):
        return tuned
    return [(None, chains.rank(problem, row, 1)[0])] if isinstance(problem, Chain) else search.dispatch(problem, row)


def build(found: "Match | ChainMatch", dispatch: "Dispatch", row: Target, constants: tuple[str, ...]) -> "Kernel":
    from carver._chain_kernel import ChainKernel
    from carver._kernel import Kernel, dropped
    from carver.analysis.chains import ChainMatch

    dropped.clear()
    if isinstance(found, ChainMatch):
        return ChainKernel(found, dispatch[-1][1], row, constants)
    try:
        return Kernel(found, dispatch, row, constants)
    except ValueError as error:  # TVM refuses a constant that 32 bits cannot hold.
        extent = max(size or 0 for size in (found.problem.batch, found.problem.m, found.problem.n, found.problem.k))
        if extent <= _SAFE_EXTENT or isinstance(error, CarverError):
            raise
        raise Unsupported(f"an extent of {extent} passes 2^31 in whole tiles; split it at {_SAFE_EXTENT}") from error


def _tuned(problem: Problem, row: Target) -> "Dispatch | None":
    from carver import _store  # `carver hints` starts sooner without it.

    return _store.tuned(problem, row, _violations)


def _violations(problem: Problem, hint: Hint, row: Target) -> Iterable[str]:
    return _chain_plan.violations(problem, hint, row) if isinstance(problem, Chain) else violations(problem, hint, row)


def toolchain(target: Any) -> AbstractContextManager[Any]:
    """Return a context within which this thread's `tvm.compile` builds for `target` with no CUDA toolkit or ROCm."""
    row = resolve_target(target)
    require_tvm()
    from carver import _building

    return _building.toolchain(row)


def emulate(func: Any, target: Any, *arguments: Any) -> None:
    """Run a function that you or a dlight rule scheduled on the CPU, as `Kernel.emulate` does carver's own."""
    row = resolve_target(target)
    require_tvm()
    from carver import _building, _tir, emulator

    if not _tir.has_threads(func := _prim_func(func)):
        raise InvalidArgument("the function binds no loop to a GPU's threads; schedule it, or use carver.compile")
    emulator.run(func, _building.tvm_target(row), arguments)


def resolve_target(target: Any) -> Target:
    if isinstance(target, Target):
        return target
    if is_auto(target):
        return targets._from_device(*_device.describe())
    if isinstance(target, str | os.PathLike):
        return targets._by_name(os.fsdecode(target))
    if hasattr(target, "kind") and hasattr(target, "attrs"):
        return targets._from_tvm(target)
    kinds = "a name such as 'h100', 'auto', the path of a .toml file or a tvm.target.Target"
    raise InvalidArgument(f"a target is {kinds}, got {_shown(target)}")


def is_auto(target: Any) -> bool:
    return isinstance(target, str) and target.strip().lower() == "auto"


def hint_count(name: str, value: Any) -> int:
    return min(_integer(name, value, 1), _EVERY_HINT)


def problem_of(
    func_or_problem: Any, constants: Iterable[str] = (), tf32: bool = False, row: Target | None = None
) -> Problem:
    """Return what `compile` would build for `row`, or with no row the matmul, for another compiler."""
    if not isinstance(problem := func_or_problem, Problem):
        found = _require(func_or_problem)
        problem = (found if row is None else _preferred(found, row)).problem
    if isinstance(problem, Chain) and row is None:
        raise Unsupported("a chain of contractions has no hints for another compiler; build it with carver.compile")
    return replace(problem._with_constants(_names(constants)), tf32=_flag("tf32", tf32) or problem.tf32)


def _names(constants: Iterable[str]) -> tuple[str, ...]:
    return _buffer_names("constants", constants)


def _compiler(name: str | None) -> str | None:
    return None if name is None else _one_of("compiler", name, COMPILERS)


def _prim_func(func: Any) -> Any:
    require_tir()
    import tvm

    if isinstance(func, tvm.IRModule) and len(func.functions) == 1:
        (func,) = func.functions.values()
    if isinstance(func, Problem):
        raise InvalidArgument("expected a PrimFunc, got a Problem, which only hints and explain take")
    if not isinstance(func, tvm.tirx.PrimFunc):
        raise InvalidArgument(
            f"expected a PrimFunc, got {type(func).__name__}; use te.create_prim_func for TE tensors "
            "and carver.relax.compile for a Relax module"
        )
    return func


def _find(func: Any) -> "Match | ChainMatch | None":
    func = _prim_func(func)
    from carver.analysis.chains import LIMITS, in_float64, match_chain
    from carver.analysis.match import match

    try:
        found = match(func)
    except Unsupported as error:
        if (chain := match_chain(func)) is not None:
            return chain
        if in_float64(func):
            raise Unsupported(f"{error}. Nor is it a chain of contractions, {LIMITS}") from None
        raise
    return found or match_chain(func)


def _preferred(found: "Match | ChainMatch", row: Target) -> "Match | ChainMatch":
    """Return a matmul as a chain if it is a small contraction of each element, which would waste a matmul's tiles."""
    from carver.analysis.chains import match_chain

    if isinstance(found.problem, Chain) or "dmma" not in row.features or (chain := match_chain(found.func)) is None:
        return found
    return chain if chain.problem.m != 1 and chains.can_run(chain.problem, row) else found


def _require(func: Any) -> "Match | ChainMatch":
    if (found := _find(func)) is None:
        raise Unsupported("the function holds no matmul: no block sums a product of two operands from zero")
    return found
