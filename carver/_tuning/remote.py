"""A bench at the other end of TVM's RPC. The server runs it in a worker, so a candidate cannot end the server."""

import json
import logging
import multiprocessing
import socket
import time
from contextlib import closing
from functools import cache
from typing import Any

import tvm_ffi
from tvm import rpc
from tvm.rpc.server import PopenRPCServerState

from carver._compiled import host_versions
from carver._tuning import workers
from carver._tuning.workers import Failed, Worker
from carver.errors import InvalidArgument, Unavailable

# By whether the run is dry.
BENCHES = {False: "carver._tuning.bench:Bench", True: "carver._tuning.bench:EmulatedBench"}
_ASK, _VERSIONS = "carver.tuning.ask", "carver.tuning.versions"
_PROTOCOL = "carver's protocol 1"
_METHODS = ("describe", "prepare", "check", "time")
_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 10
_DESCRIBE_SECONDS = 60
_PORTS_TRIED = 100
_log = logging.getLogger("carver")

Address = tuple[str, int]


def address_of(text: Any) -> Address:
    host, _, port = text.strip().rpartition(":") if isinstance(text, str) else ("", "", "")
    if not host or "/" in host or not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InvalidArgument(f"a tracker is HOST:PORT, as in 127.0.0.1:9190, got {text!r}")
    return host.strip("[]"), int(port)


def checked_key(key: Any) -> str:
    if not isinstance(key, str) or not key or ":" in key or key.split() != [key]:
        raise InvalidArgument(f"a tracker needs its servers' key, a word with no colon such as 'h100', got {key!r}")
    return key


def _probe(tracker: Address) -> None:
    """TVM would try again for a minute."""
    try:
        socket.create_connection(tracker, _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"no tracker answers at {tracker[0]}:{tracker[1]} ({error}); start one with python -m tvm.exec.rpc_tracker"
        ) from None


def _versions() -> str:
    return ", ".join([_PROTOCOL, *host_versions()])


def start_server(tracker: Address, key: str, host: str, port: int) -> PopenRPCServerState:
    """Start TVM's server in a thread of this process, which must never start CUDA: each session is a fork of it."""
    _probe(tracker)
    workers.fork_from_here()
    _warn_if_it_cannot_time()
    multiprocessing.set_start_method("fork", force=True)
    tvm_ffi.register_global_func(_VERSIONS, _versions)
    tvm_ffi.register_global_func(_ASK, _answer)
    # The tracker hands out the address that a server reaches it from, which need not be the one that it listens on.
    listens_on = None if host in ("0.0.0.0", "::") else host
    try:
        end = min(port + _PORTS_TRIED, 65536)
        return PopenRPCServerState(host, port, end, tracker_addr=tracker, key=key, custom_addr=listens_on)
    except (OSError, ValueError) as error:
        raise Unavailable(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None


def _warn_if_it_cannot_time() -> None:
    """This is no error, since a server with no GPU can still check for a dry run."""
    with closing(Worker(BENCHES[False])) as bench:
        try:
            bench.call("describe", None, seconds=_DESCRIBE_SECONDS)
        except Failed as failure:
            _log.warning("carver can serve only dry runs here: %s", str(failure).partition(";")[0])


@cache
def _bench(dry_run: bool) -> Worker:
    return Worker(BENCHES[dry_run])


def _answer(request: str) -> str:
    dry_run, method, arguments, seconds = json.loads(request)
    try:
        if method not in _METHODS:
            raise Failed(f"a bench has no method {method!r}")
        return json.dumps([None, _bench(dry_run).call(method, *arguments, seconds=seconds)])
    except Failed as failure:
        return json.dumps([str(failure), None])


class Session:
    """The client's end. It lives in a worker, because a call to a server that has vanished never returns."""

    def __init__(self, tracker: Address, key: str, dry_run: bool) -> None:
        _probe(tracker)
        self._tracker, self._key, self._dry_run = rpc.connect_tracker(*tracker), key, dry_run

    def open(self, seconds: float) -> int:
        """Wait for a free server and take it. Return how many have the key."""
        end = time.monotonic() + seconds
        while True:
            summary = self._tracker.summary()
            keys = [server["key"].removeprefix("server:") for server in summary["server_info"]]
            if self._key not in keys:
                others = f"its keys are {', '.join(sorted(set(keys)))}" if keys else "start one with carver serve"
                raise Unavailable(f"the tracker has no server with the key {self._key!r}; {others}")
            if summary["queue_info"].get(self._key, {}).get("free"):
                break
            if time.monotonic() > end:
                raise Unavailable(f"every server with the key {self._key!r} was busy for {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        self._session = self._tracker.request(self._key)
        try:
            versions = self._session.get_function(_VERSIONS)
        except AttributeError:
            raise Unavailable(f"a server with the key {self._key!r} has no bench; start it with carver serve") from None
        if (theirs := versions()) != _versions():
            raise Unavailable(f"a server has {theirs} and this machine {_versions()}; they must be the same")
        self._ask = self._session.get_function(_ASK)
        return keys.count(self._key)

    def ask(self, method: str, arguments: Any, seconds: float) -> Any:
        """Return why the bench failed, or None, and its result."""
        return json.loads(self._ask(json.dumps([self._dry_run, method, arguments, seconds])))
