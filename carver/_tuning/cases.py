"""A call's arguments and some of its results, in a form that is small enough to send to a server."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from carver._arguments import compact_strides
from carver._tir import numpy_dtype


@dataclass(frozen=True, kw_only=True, eq=False)
class Array:
    """A buffer whose memory repeats `pattern`."""

    shape: list[int]
    strides: list[int]  # in elements
    pattern: np.ndarray
    is_weight: bool = False  # A cold L2 does not hold it.
    timed_pattern: np.ndarray | None = None  # Small integers draw less power, and so run faster, than real data.

    @property
    def reach(self) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_compact(self) -> bool:
        return self.strides == compact_strides(self.shape)

    def memory(self, *, timed: bool = False) -> np.ndarray:
        return np.resize(self.timed_pattern if timed and self.timed_pattern is not None else self.pattern, self.reach)


@dataclass(frozen=True, kw_only=True, eq=False)
class Expected:
    """Elements of an output."""

    position: int  # among the parameters
    offsets: np.ndarray
    values: np.ndarray
    relative: float = 0.0  # These two make up the error that is allowed.
    absolute: float = 0.0
    numbers: int = 0  # how many of all its elements must not be NaN, if that is known

    def fault(self, memory: np.ndarray) -> str | None:
        got, wanted = memory[self.offsets].astype(np.float64), self.values.astype(np.float64)
        if wrong := int((~(abs(got - wanted) <= self.relative * abs(wanted) + self.absolute)).sum()):
            return f"{wrong} of the {len(wanted)} outputs that were compared are wrong"
        if self.numbers and (missing := self.numbers - int((~np.isnan(memory)).sum())):
            return f"{missing} outputs are NaN or were not written" if missing > 0 else "it writes outside its output"
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    arguments: list[Array | float]  # An output's pattern is its poison.
    symbols: list[int]  # the values of `symbols_of` the parameters
    expected: list[Expected]


_KINDS = {kind.__name__: kind for kind in (Array, Expected, Case)}


def to_plain(value: Any) -> Any:
    """Return JSON values, of which `from_plain` makes the same again."""
    if isinstance(value, np.ndarray):
        return {"kind": value.dtype.name, "bytes": b64encode(value.tobytes()).decode()}
    if isinstance(value, Array | Expected | Case):
        return {"kind": type(value).__name__} | {name: to_plain(each) for name, each in vars(value).items()}
    return list(map(to_plain, value)) if isinstance(value, list) else value


def from_plain(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return list(map(from_plain, value)) if isinstance(value, list) else value
    if "bytes" in value:
        return np.frombuffer(b64decode(value["bytes"]), numpy_dtype(value["kind"]))
    return _KINDS[value["kind"]](**{name: from_plain(each) for name, each in value.items() if name != "kind"})
