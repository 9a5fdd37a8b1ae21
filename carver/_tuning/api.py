"""`carver.tune`. It imports TVM only when it is called."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from carver import _api
from carver._environment import require_tvm
from carver.errors import InvalidArgument, Unsupported, _flag, _integer

if TYPE_CHECKING:
    from carver._tuning.results import Tuning

TOP, MOST_CANDIDATES = 16, 1024
TIMEOUT, LONGEST_TIMEOUT = 120, 86400


def tune(
    func: Any,
    target: Any = "auto",
    *,
    constants: Iterable[str] = (),
    top: int = TOP,
    tf32: bool = False,
    tracker: str | None = None,
    key: str | None = None,
    timeout: float = TIMEOUT,
    dry_run: bool = False,
) -> "Tuning":
    """Time the policy's `top` candidates on a GPU, and store the fastest for `compile`.

    `tracker` is the HOST:PORT of TVM's RPC tracker, whose servers with `key` then measure. `timeout` is the seconds
    after which compiling or running one candidate counts as a hang. A `dry_run` needs no GPU: it checks the candidates
    in the emulator, and times and stores nothing.
    """
    top, dry_run = _integer("top", top, 1, MOST_CANDIDATES), _flag("dry_run", dry_run)
    if type(timeout) not in (int, float) or not 0 < timeout <= LONGEST_TIMEOUT:
        raise InvalidArgument(f"timeout must be above 0 and at most {LONGEST_TIMEOUT} seconds, got {timeout!r}")
    if tracker is None and key is not None:
        raise InvalidArgument(f"the key {key!r} names the servers of a tracker; give the tracker too, as HOST:PORT")
    row, names = None if _api.is_auto(target) and not dry_run else _api.resolve_target(target), _api._names(constants)
    if row and row.kind != "cuda" and not dry_run:
        raise Unsupported(f"the tuner times only NVIDIA's GPUs, and the target is {row.name}; a dry run checks any")
    require_tvm()
    from carver._tuning import remote, run

    servers = None if tracker is None else (remote.address_of(tracker), remote.checked_key(key))
    problem = _api._require(func).problem._with_constants(names)
    if 0 in (problem.batch, problem.m, problem.n, problem.k):
        raise Unsupported(f"an empty product has nothing to time, got {problem}")
    return run.tune(func, row, names, tf32, top, servers, timeout, dry_run)
