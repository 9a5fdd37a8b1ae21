"""Processes that may crash or hang at no cost but the call that they serve.

They are forks of one parent that has imported TVM, which takes seconds, and has not started CUDA, which no fork
survives. multiprocessing's own parent would run the user's script again in each.
"""

import json
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from subprocess import DEVNULL, Popen
from typing import Any, NoReturn

from carver._environment import require_tvm
from carver.errors import CarverError, Unavailable

_LONGEST_MESSAGE = 2000
# TVM imports torch if it can, which doubles its start and may start CUDA.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); sys.modules['torch'] = None; "
    "from carver._tuning.workers import be_parent; be_parent(int(sys.argv[2]))"
)


class Failed(Exception):
    """A call raised, crashed or hung. Its process has ended, and the next call starts another."""


class Worker:
    """An object in a process of its own. `factory` is "module:name", and is called with `arguments`."""

    def __init__(self, factory: str, *arguments: Any) -> None:
        self._recipe, self._lock, self._closed = (factory, arguments), threading.Lock(), False
        self._process: tuple[int, Connection] | None = None

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        with self._lock:
            if self._closed:
                raise Failed("it was closed")
            _, pipe = self._process = self._process or _parent.fork(self._recipe)
        try:
            pipe.send((method, arguments))
            fault, result = pipe.recv() if pipe.poll(seconds) else (f"it took more than {seconds:g} s", None)
        except (EOFError, OSError):
            raise Failed(f"its process ended with {self.end()}") from None
        if fault is not None:
            self.end()  # A kernel's fault breaks a CUDA context for good.
            raise Failed(fault)
        return result

    def end(self) -> str:
        """End the process, from any thread, and return its exit status in words."""
        with self._lock:
            process, self._process = self._process, None
            status = _parent.end(process[0]) if process else 0
        return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"

    def close(self) -> None:
        self._closed = True
        self.end()


class _Parent:
    """The handle of the workers' parent, which starts on first use and ends them all when this process ends."""

    def __init__(self) -> None:
        self.is_clean = False  # This process has started no CUDA, so a fork of it will do.
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._pipe: Connection | None = None

    def fork(self, recipe: Any) -> tuple[int, Connection]:
        with self._lock:
            try:
                if self._pipe is None or self._pipe.poll():  # It says nothing unasked, unless it has ended.
                    self._pipe = self._start()
                ours, theirs = Pipe()  # Only now: a parent that held a worker's end would hide its crash.
                with theirs:
                    self._pipe.send((recipe, dict(os.environ), sys.path))
                    send_handle(self._pipe, theirs.fileno(), 0)
                return self._pipe.recv(), ours
            except BaseException as error:
                self._pipe = None  # Its answer would be taken for that of the next request.
                if isinstance(error, EOFError | OSError):
                    raise Unavailable(f"the tuner's processes do not start with {sys.executable}: {error!r}") from None
                raise

    def end(self, pid: int) -> int:
        with self._lock, suppress(EOFError, OSError):
            if pipe := self._pipe:
                self._pipe = None
                pipe.send(pid)
                status, self._pipe = pipe.recv(), pipe
                return int(status)
        return 0

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            if not self.is_clean:
                path, handle = json.dumps(list(map(str, sys.path))), theirs.fileno()
                command = [sys.executable, "-P", "-c", _START, path, str(handle)]
                self._process = Popen(command, pass_fds=[handle], stdin=DEVNULL, stdout=DEVNULL)
            elif os.fork() == 0:
                ours.close()
                be_parent(theirs.detach())
        return Connection(ours.detach())


_parent = _Parent()
os.register_at_fork(after_in_child=_parent.forget)


def fork_from_here() -> None:
    """Promise that this process will not start CUDA."""
    _parent.is_clean = True


def be_parent(handle: int) -> NoReturn:
    os.setsid()  # Ctrl-C is for the user's process, and this group holds nothing but the workers.
    try:
        require_tvm()
        import_module("carver._kernel")
        pipe, children = Connection(handle), set()
        while True:
            if isinstance(request := pipe.recv(), int):
                pipe.send(_reap(request) if request in children else 0)
                children.discard(request)
                continue
            with Connection(recv_handle(pipe)) as theirs:
                if (pid := os.fork()) == 0:
                    pipe.close()
                    _work(theirs, *request)
            children.add(pid)
            pipe.send(pid)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(pipe: Connection, recipe: tuple[str, Any], environment: dict[str, str], path: list[str]) -> NoReturn:
    try:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        (module, _, name), served = recipe[0].partition(":"), None
        while True:
            method, arguments = pipe.recv()
            try:
                served = served or getattr(import_module(module), name)(*recipe[1])
                answer = None, getattr(served, method)(*arguments)
            except Exception as error:
                text = str(error) if isinstance(error, CarverError) else f"{type(error).__name__}: {error}"
                answer = text[:_LONGEST_MESSAGE], None  # type: ignore[assignment]
            pipe.send(answer)
    finally:
        os._exit(1)
