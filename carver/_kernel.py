"""A compiled function, and calling it."""

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from carver import _arguments, _building, _device, emulator
from carver._arguments import Parameter, View
from carver._calls import KnownCalls
from carver._compiled import Compiled
from carver._config import SCALAR, config_of
from carver._tir import Var
from carver.analysis.match import Match
from carver.errors import InvalidArgument, Unavailable, Unsupported
from carver.hint import Hint
from carver.problem import _LARGEST_EXTENT, Problem
from carver.schedules import program
from carver.targets import Target

# The code of kernels that are gone. Unloading it would invalidate a graph's capture, within which Python may collect
# a kernel. So it stays until the next compile.
dropped: list[Any] = []


class Kernel:
    """What `carver.compile` returns. Call it with the function's own parameters."""

    _COUNTED = "tokens"

    def __init__(self, match: Match, dispatch: program.Dispatch, target: Target, constants: Collection[str]) -> None:
        self._match, self._dispatch = match, dispatch
        outputs, tokens = {output.buffer for output in match.outputs}, match.tokens.size or match.tokens.extent
        schedule = partial(program.build, match, dispatch, target)
        self._build(match.func, match.problem, schedule, target, constants, outputs, tokens)

    def _build(
        self,
        func: tvm.tirx.PrimFunc,
        problem: Problem,
        schedule: Callable[[], program.Program],
        target: Target,
        constants: Collection[str],
        outputs: Collection[Var],
        count: Any,
    ) -> None:
        self._target, self._count = target, count
        # TVM publishes a kernel before it has raised its limit of shared memory, so first launches take turns.
        self._first_launch = threading.Lock()
        self._parameters = [Parameter(var) for var in func.params]
        self._outputs = [parameter for parameter in self._parameters if parameter.var in set(outputs)]
        # TE lets an output have the name of a constant.
        self._constants = [x for x in self._parameters if x.name in constants and x not in self._outputs]
        self._compiled = _compiled(func, problem, self._dispatch, target, schedule)
        self._built, self._signature = self._compiled.built, self._compiled.signature

    @property
    def _program(self) -> program.Program:
        """A kernel from the cache runs its template only if this is read."""
        return self._compiled.program

    @property
    def hint(self) -> Hint:
        """The hint that was built. With a symbolic token count, the one that serves the most tokens."""
        return self._dispatch[-1][1]

    @property
    def source(self) -> str:
        """The CUDA C++, or for AMD the LLVM IR."""
        return self._built.source

    @property
    def assembly(self) -> str:
        """The PTX, or AMD's ISA."""
        return self._built.assembly

    @property
    def binary(self) -> bytes:
        """The cubin, or AMD's code object."""
        return self._built.binary

    @property
    def registers(self) -> int:
        """The registers of a thread. This and the next two are the largest among the function's kernels."""
        return self._built.registers

    @property
    def spills(self) -> int:
        """The registers that did not fit."""
        return self._built.spills

    @property
    def shared_bytes(self) -> int:
        """The shared memory, or LDS, of a block."""
        hints = (hint for _, hint in self._dispatch if hint.instruction != SCALAR and self._target.kind == "cuda")
        dynamic = (config_of(self._match.problem, hint, self._target).shared_bytes for hint in hints)
        return max(self._built.static_shared_bytes, *dynamic, 0)

    def __call__(self, *arguments: Any) -> None:
        """Run on the caller's stream. Constants that need it are repacked on every call: `bind` does it once."""
        if not self._signature.repacked:
            return self._unbound(*arguments)
        values, device, _ = self._check(self._parameters, arguments)
        with _scratch(values[self._outputs[0].var], device, list(self._signature.repacked.values())) as arrays:
            return self._launch(values | self._repack(values, arrays), device)

    def bind(self, *constants: Any) -> Callable[..., None]:
        """Take the constants, in the function's order, and return a function of the remaining parameters.

        Repacked constants are copied before this returns. The others are kept by reference.
        """
        bound, device, _ = self._check(self._constants, constants)
        if self._signature.repacked:
            arrays = [tvm.runtime.empty(shape, "uint32", device) for shape in self._signature.repacked.values()]
            bound |= self._repack(bound, arrays)
            _synchronise(device, _stream_of(constants[0]))  # The result may be used on any stream.
        needed = set(self._signature.parameters)
        bound = {var: value for var, value in bound.items() if var in needed}
        kept = {p: _arguments.device_view(p.name, bound[p.var]) for p in self._constants if p.var in bound}
        remaining = [parameter for parameter in self._parameters if parameter not in self._constants]
        run = self._caller(remaining, bound, kept, str(device) if constants else None)
        if self._signature.repacked and self._target.kind == "cuda":
            weakref.finalize(run, _release, bound).atexit = False
        return run

    def emulate(self, *arguments: Any) -> None:
        """Run the lowered device code on the CPU, on NumPy arrays, whatever the target."""
        values, views = self._read(self._parameters, arguments, _arguments.host_view, {})
        for output in self._outputs:
            if not values[output.var].flags.writeable:
                raise InvalidArgument(f"the output {output.name} is read-only")
        target = _building.tvm_target(self._target)
        if (plan := self._program.repack) is not None:
            arrays = [np.empty(shape, np.uint32) for shape in self._signature.repacked.values()]
            values |= dict(zip(plan.buffers, arrays, strict=True))
            emulator.run(self._compiled.repack_func(), target, [values[x] for x in (*plan.sources, *plan.buffers)])
        for space, shape in zip(self._program.workspaces, self._workspace_shapes(values), strict=True):
            values[space] = np.full(shape, 0xFFFFFFFF, np.uint32)  # NaN in each type that has one
        emulator.run(self._variant(views)._program.func, target, [values[var] for var in self._program.parameters])

    def _variant(self, views: Mapping[Parameter, View]) -> "Kernel":
        """Return the kernel that serves these tensors."""
        return self

    @cached_property
    def _unbound(self) -> Callable[..., None]:
        return self._caller(self._parameters, {}, {}, None)

    def _caller(
        self, remaining: Sequence[Parameter], bound: dict[Var, Any], kept: dict[Parameter, View], place: str | None
    ) -> Callable[..., None]:
        """Return a function of the remaining parameters, which checks in full only the first call of each kind."""
        known, fixed = KnownCalls(remaining, kept, self._outputs, self._signature.alignment), bound.values()
        given = [*(parameter.var for parameter in remaining), *bound]

        def run(*arguments: Any) -> None:
            if (launch := known.find(arguments)) is not None:
                return launch((*arguments, *fixed))
            values, device, variant = self._check(remaining, arguments, kept, place)
            variant._launch(values := bound | values, device)
            known.add(arguments, variant._launcher(given, values, device))

        return run

    @cached_property
    def _main(self) -> Callable[..., None]:
        return self._load(self._built, self._compiled.name)

    @cached_property
    def _repacker(self) -> Callable[..., None]:
        return self._load(self._compiled.repacker, "main")

    def _load(self, built: _building.Built, name: str) -> Callable[..., None]:
        function: Callable[..., None] = built.module()[name]
        weakref.finalize(self, dropped.append, function)
        return function

    def _repack(self, values: dict[Var, Any], arrays: list[Any]) -> dict[Var, Any]:
        self._repacker(*(values[source] for source in self._signature.sources), *arrays)
        return dict(zip(self._signature.repacked, arrays, strict=True))

    def _workspace_shapes(self, values: dict[Var, Any]) -> list[tuple[int, ...]]:
        shapes = self._signature.workspaces.values()
        return [tuple(int(_arguments.extent(size, values)) for size in shape) for shape in shapes]

    def _launch(self, values: dict[Var, Any], device: tvm_ffi.Device) -> None:
        with self._first_launch:
            self._launcher(list(values), values, device)(tuple(values.values()))

    def _launcher(
        self, given: Sequence[Var], values: dict[Var, Any], device: tvm_ffi.Device
    ) -> Callable[[tuple[Any, ...]], None]:
        """Return a function that takes a value for each of `given`, with the shapes that those in `values` have."""
        if 0 in values[self._outputs[0].var].shape:
            return lambda _: None  # Frameworks give an empty tensor any strides, and TVM would refuse them.
        places = {var: i for i, var in enumerate([*given, *self._signature.workspaces])}
        main, shapes, output = self._main, self._workspace_shapes(values), places[self._outputs[0].var]
        # TVM takes the stream from the framework of the tensors that it is given, so these are the caller's own.
        ordered = itemgetter(*(places[var] for var in self._signature.parameters))

        def with_workspaces(arguments: tuple[Any, ...]) -> None:
            with _scratch(arguments[output], device, shapes) as arrays:
                main(*ordered((*arguments, *arrays)))

        return with_workspaces if shapes else lambda arguments: main(*ordered(arguments))

    def _read(
        self,
        parameters: Sequence[Parameter],
        arguments: Sequence[Any],
        view: Callable[[str, Any], View],
        bound: dict[Parameter, View],
    ) -> tuple[dict[Var, Any], dict[Parameter, View]]:
        _arguments.check_count(parameters, arguments)
        pairs = list(zip(parameters, arguments, strict=True))
        views = bound | {p: view(p.name, argument) for p, argument in pairs if p.is_buffer}
        symbols = _arguments.check_tensors(views, {p: value for p, value in pairs if not p.is_buffer}, self._outputs)
        if isinstance(count := _arguments.extent(self._count, symbols), int) and count > _LARGEST_EXTENT:
            raise Unsupported(f"a call has {count} {self._COUNTED} and the limit is {_LARGEST_EXTENT}; split it")
        return symbols | {parameter.var: argument for parameter, argument in pairs}, views

    def _check(
        self,
        parameters: Sequence[Parameter],
        arguments: Sequence[Any],
        bound: dict[Parameter, View] | None = None,
        place: str | None = None,
    ) -> tuple[dict[Var, Any], tvm_ffi.Device, "Kernel"]:
        """Return the arguments by parameter with the symbolic extents, their GPU, and the kernel for them."""
        values, views = self._read(parameters, arguments, _arguments.device_view, bound or {})
        kind = self._target.kind
        if kind == "rocm" and not tvm.runtime.enabled(kind):
            raise Unavailable(
                f"this kernel was built for the architecture {self._target.arch}, and this TVM has no ROCm runtime; "
                "build TVM with USE_ROCM=ON to run it, or check results with kernel.emulate"
            )
        place = _arguments.check_placement(views, kind, place, self._signature.alignment)
        index = int((place or ":0").partition(":")[2])
        if kind == "rocm":  # HIP refuses a code object of another architecture.
            return values, tvm.rocm(index), self
        attached = _device.describe(index)
        if attached.arch != self._target.arch.removesuffix("a"):
            raise Unsupported(
                f"this kernel was built for the architecture {self._target.arch} and cuda:{index} is a "
                f"{attached.product} ({attached.arch}); compile it with the target 'auto'"
            )
        return values, tvm.cuda(index), self._variant(views)


def _compiled(
    func: tvm.tirx.PrimFunc,
    problem: Problem,
    dispatch: program.Dispatch,
    target: Target,
    schedule: Callable[[], program.Program],
) -> Compiled:
    name = _name_of(dispatch[-1][1], problem) if target.kind == "rocm" else "main"
    choices = [problem, *((limit, replace(hint, predicted_us=0)) for limit, hint in dispatch)]
    return Compiled(func, target, name, choices, schedule)


class _NotCached(Exception):
    pass


def is_cached(match: Match, dispatch: program.Dispatch, target: Target) -> bool:
    """Whether this kernel would load with no template run."""

    def schedule() -> program.Program:
        raise _NotCached

    try:
        _compiled(match.func, match.problem, dispatch, target, schedule)
    except _NotCached:
        return False
    return True


@contextmanager
def _scratch(like: Any, device: tvm_ffi.Device, shapes: Sequence[tuple[int, ...]]) -> Iterator[list[Any]]:
    """Yield uint32 arrays that live in the order of the stream of `like`, so graphs and other streams are safe."""
    if not shapes:
        yield []
    elif (torch := sys.modules.get("torch")) and isinstance(like, torch.Tensor):
        # Its allocator adds no node to a graph, where one would keep the kernels on either side from overlapping.
        yield [like.new_empty(shape, dtype=torch.uint32) for shape in shapes]
    elif device != tvm.cuda(device.index):  # TVM has no allocator in stream order for AMD.
        arrays = [tvm.runtime.empty(shape, "uint32", device) for shape in shapes]
        yield arrays
        _synchronise(device, _stream_of(like))
    else:
        with _device.scratch(device.index, _stream_of(like), shapes) as capsules:
            yield [tvm_ffi.from_dlpack(capsule) for capsule in capsules]


def _release(bound: dict[Var, Any]) -> None:
    """Python may collect a bound function within a graph's capture, and TVM aborts if it cannot free an array."""
    with _device.beside_captures():
        bound.clear()


def _synchronise(device: tvm_ffi.Device, stream: int) -> None:
    if device == tvm.cuda(device.index):
        _device.synchronise(device.index, stream)
    else:
        device.sync(stream)


def _name_of(hint: Hint, problem: Problem) -> str:
    """Return the name that a profiler shows: the types, the tile and the options."""
    options = [name for name, value in hint.to_dict().items() if value is True]
    tile = f"{hint.block_m}x{hint.block_n}x{hint.block_k}"
    ring = f"{hint.pipeline}{hint.stages}".replace(".", "_")
    return "_".join(["carver", hint.instruction, problem.out_dtype, tile, ring, f"split{hint.split_k}", *options])


# TVM learns the stream while it converts a framework's tensor for a call, and forgets it when the call returns.
_stream_of = tvm_ffi.convert(lambda tensor: tvm_ffi.get_raw_stream(tvm_ffi.from_dlpack(tensor).device))
