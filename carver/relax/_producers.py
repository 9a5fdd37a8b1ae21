"""A call joined with the elementwise calls and the small constants that make its arguments."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from carver._tir import Analyzer, Buffer, Expr, Load, Var, bits_of, dtype_of, find, fresh_copy, substitute
from carver.analysis.layout import flatten
from carver.relax._calls import Site, site_of
from carver.relax._statements import function_of, needed_for, statements_of, written_by
from carver.relax._upstream import Upstream, definition, inlined_numbers


def gathered(func: tirx.PrimFunc) -> set[Buffer]:
    """Return the buffers that are read at indices which are data themselves."""
    return {load.source for load in find(func.body, Load) if find(load.indices, Load)}


class Fusion:
    """The statements of a call and of the producers of its parameters in `only`, over shared buffers.

    `only` gives each of those a number of bits. The producers of values with narrower elements are left out.
    """

    def __init__(self, builder: relax.BlockBuilder, upstream: Upstream, site: Site, only: Mapping[Buffer, int]) -> None:
        self.builder, self.upstream, self.site = builder, upstream, site
        self.inputs: dict[Expr, Buffer] = {}
        self.sources: dict[Expr, Buffer] = {}  # the inputs that the parameters in `only` are made from
        self.producers: set[str] = set()
        self._statements: list[tirx.Stmt] = []
        self._computed: dict[Expr, Buffer] = {}
        self._sizes = {callers: own for own, callers in site.sizes().items() if isinstance(callers, Var)}
        self._add(site.func, site.arguments, only)
        self._pass_sizes()

    @staticmethod
    def producer_of(builder: relax.BlockBuilder, argument: Expr) -> Site | None:
        return site_of(builder.get(), definition(builder, argument)[0])

    def has_producers(self, parameters: Collection[Buffer]) -> bool:
        return any(self.site.inputs.get(parameter) in self._computed for parameter in parameters)

    def function(self, attributes: Mapping[str, Any]) -> tirx.PrimFunc | None:
        return function_of(self._parameters(), self._statements, {**self.site.func.attrs, **attributes})

    def _parameters(self) -> list[Var]:
        return [*self.inputs.values(), *self.site.outputs]

    def _add(
        self, func: tirx.PrimFunc, arguments: list[Expr], only: Mapping[Buffer, int], result: Buffer | None = None
    ) -> None:
        statements = statements_of(func) if result is None else needed_for(statements_of(func), [result])
        shared, tables = {}, gathered(func)
        for parameter, argument in zip(func.params, arguments, strict=False):
            if parameter in only and argument not in self._computed:
                self._add_producer(argument, parameter, only[parameter], is_table=parameter in tables)
            if (home := self._computed.get(argument)) is None:
                home = self.inputs.setdefault(argument, parameter)
                self.sources |= {argument: home} if parameter in only else {}
            if not home.same_as(parameter):
                shared[parameter] = home
        self._statements.extend(substitute(statement, shared) for statement in statements)

    def _add_producer(self, argument: Expr, parameter: Buffer, least_bits: int, *, is_table: bool) -> None:
        value, index = definition(self.builder, argument)
        if isinstance(value, tvm.ir.GenericConst):
            func, arguments = None if is_table else _formula(value, parameter), []
        elif bits_of(parameter) >= least_bits and (site := self.upstream.producer(self.builder, argument)) is not None:
            func = self._resized(site, index, parameter)
            arguments = [value for own, value in site.inputs.items() if tirx.is_buffer_var(own)]
            self.producers |= set() if func is None else {site.name}
        else:
            return
        if func is not None:
            result = func.params[len(arguments) + index]
            self._add(func, arguments, dict.fromkeys(func.params, least_bits), result)
            self._computed[argument] = result

    def _resized(self, site: Site, index: int, like: Buffer) -> tirx.PrimFunc | None:
        """Copy a producer with our symbolic sizes, or return None if its result cannot be shown to fit `like`."""
        site = site._replace(func=fresh_copy(site.func))
        func, given = site.func, site.sizes()
        pairs = list(zip(site.outputs[index].shape, like.shape, strict=True))
        for var in find(list(given.values()), Var):
            self._sizes.setdefault(var, Var(var.name, dtype_of(var)))
        sizes = {own: substitute(size, self._sizes) for own, size in given.items()}
        sizes |= {own: size for own, size in pairs if isinstance(own, Var)}
        if not all(Analyzer().can_prove_equal(substitute(own, sizes), size) for own, size in pairs):
            return None
        if not sizes:
            return func
        parameters = list(filter(tirx.is_buffer_var, func.params))
        # `FuseTIR` refuses two readers of a value if only one has a layout, and those of `LegalizeOps` have none.
        buffers = {
            x: tirx.decl_buffer([substitute(size, sizes) for size in x.shape], dtype_of(x), x.name, layout=None)
            for x in (*parameters, *written_by([func.body]))
        }
        body = substitute(substitute(tirx.stmt_seq(*statements_of(func)), buffers), sizes)
        return tirx.PrimFunc([buffers[parameter] for parameter in parameters], body)

    def _pass_sizes(self) -> None:
        """Pass as a number each size that is used and that no shape gives."""
        parameters = self._parameters()
        shapes = [size for buffer in filter(tirx.is_buffer_var, parameters) for size in buffer.shape]
        needed = set(find([*shapes, *self._statements], Var)) - {*parameters, *shapes}
        self.inputs |= {callers: own for callers, own in self._sizes.items() if own in needed}


def _formula(value: tvm.ir.GenericConst, like: Buffer) -> tirx.PrimFunc | None:
    """Return a function that computes a scalar, a few integers or a row of zeros, for the analysis to see."""
    dtype, shape = dtype_of(like), list(map(int, value.value.shape))
    if (data := inlined_numbers(value)) is None:
        return None
    numbers = np.frombuffer(data, value.value.numpy().dtype).tolist()
    steps = {after - before for before, after in pairwise(numbers)}

    def element(*indices: Var) -> Expr:
        flat, result = flatten(indices, shape), tirx.const(numbers[0], dtype)
        if len(steps) == 1 and min(steps) >= 0 and numbers[0] >= 0:
            return result + flat.astype(dtype) * tirx.const(min(steps), dtype)
        for i, number in enumerate(numbers[1:], 1):
            result = tirx.Select(flat == i, tirx.const(number, dtype), result)
        return result

    return te.create_prim_func([te.compute([tirx.const(extent, "int64") for extent in shape], element, "constant")])
