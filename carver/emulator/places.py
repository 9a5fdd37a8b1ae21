"""Compiled `buffer[index]`: something that a strand can load from and store to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from carver.emulator.memory import WIDEST_ACCESS
from carver.emulator.threads import Strand
from carver.errors import Unsupported

Evaluator = Callable[[Strand], Any]

FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)


@dataclass(frozen=True, kw_only=True, slots=True)
class Place:
    """`count` scalars of `dtype`. The buffer's own elements, which `index` counts, hold `per_element` each."""

    slot: int
    offset_slot: int | None
    index: Evaluator
    dtype: np.dtype
    per_element: int
    count: int
    # Whether `index` is a vector that names every element, rather than the first of consecutive ones.
    scattered: bool

    def load(self, strand: Strand) -> np.ndarray:
        """Return a vector, even of one scalar."""
        raise NotImplementedError

    def store(self, strand: Strand, value: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def scalar(vector: np.ndarray) -> Any:
        return vector[0, 0] if vector.shape[1] == 1 else vector[0]

    def _every_index(self, index: Any) -> np.ndarray:
        """Return the position of each scalar, counted in scalars, with shape (count, width or 1)."""
        first = index.astype(np.int64) * self.per_element
        if not self.scattered:
            return first + np.arange(self.count)[:, None]
        return (first[:, None] + np.arange(self.per_element)[:, None]).reshape(self.count, -1)

    def _require_aligned(self, strand: Strand, first: Any) -> None:
        """TVM stores consecutive elements as one vector without proof that they are aligned, as it has for loads."""
        alignment = min(self.count & -self.count, WIDEST_ACCESS // self.dtype.itemsize)
        if np.count_nonzero(askew := strand.active(first) % alignment != 0):
            size, byte = self.count * self.dtype.itemsize, strand.active(first)[askew][0] * self.dtype.itemsize
            name = strand.values[self.slot].name
            raise strand.fault(f"misaligned write of {size} bytes at byte {byte} of {name}", askew)


class LocalPlace(Place):
    __slots__ = ()

    def load(self, strand: Strand) -> np.ndarray:
        index, registers = self.index(strand), strand.values[self.slot]
        if index.ndim == 0:
            return registers.load(strand, self.dtype, int(index) * self.per_element, self.count)
        return registers.gather(strand, self.dtype, self._every_index(index))

    def store(self, strand: Strand, value: Any) -> None:
        index, registers = self.index(strand), strand.values[self.slot]
        if index.ndim == 0:
            first = int(index) * self.per_element
            if first % self.count:
                self._require_aligned(strand, np.int64(first))
            registers.store(strand, self.dtype, first, self.count, value)
            return
        if self.count > 1 and not self.scattered:
            self._require_aligned(strand, index * self.per_element)
        registers.scatter(strand, self.dtype, self._every_index(index), value)


class MemoryPlace(Place):
    """A place in global or shared memory."""

    __slots__ = ()

    def byte_offsets(self, strand: Strand, index: Any) -> Any:
        offsets = index.astype(np.int64) * (self.per_element * self.dtype.itemsize)
        return offsets + shift if (shift := self._shift(strand)) else offsets

    def load(self, strand: Strand) -> np.ndarray:
        index, buffer = self.index(strand), strand.values[self.slot]
        uniform = index.ndim == 0
        offsets, size = self._pieces(strand, index.reshape(1) if uniform else strand.active(index))
        vector = buffer.read(strand, offsets, size).view(self.dtype).reshape(-1, self.count).T
        return vector if uniform else strand.spread(vector)

    def store(self, strand: Strand, value: Any) -> None:
        index = self.index(strand)
        if self.count > self.per_element and not self.scattered:
            self._require_aligned(strand, self.byte_offsets(strand, index) // self.dtype.itemsize)
        offsets, size = self._pieces(strand, strand.active(index))
        rows = np.ascontiguousarray(strand.active(value).T, self.dtype).view(np.uint8).reshape(-1, size)
        strand.values[self.slot].write(strand, offsets, rows)

    def _shift(self, strand: Strand) -> int:
        return 0 if self.offset_slot is None else strand.values[self.offset_slot]

    def _pieces(self, strand: Strand, index: np.ndarray) -> tuple[np.ndarray, int]:
        """Split the access into aligned pieces of one size. Return their offsets, lane by lane, and that size."""
        offsets = self.byte_offsets(strand, index)
        element = self.per_element * self.dtype.itemsize
        length = element if self.scattered else self.count * self.dtype.itemsize
        size = min(length & -length, WIDEST_ACCESS)
        if size > element and np.count_nonzero(offsets & (size - 1)):
            size = element & -element
        if size < length:
            return (offsets.T[..., None] + np.arange(0, length, size)).ravel(), size
        return offsets.T.ravel(), size


class NibblePlace(MemoryPlace):
    """4-bit elements, which TVM keeps two to a byte, the even one in the low half."""

    __slots__ = ()

    def byte_offsets(self, strand: Strand, index: Any) -> Any:
        return self._shift(strand) + index.astype(np.int64) * self.per_element // 2

    def load(self, strand: Strand) -> np.ndarray:
        positions = strand.active(self._every_index(self.index(strand)))
        data = strand.values[self.slot].read(strand, self._shift(strand) + positions.T.ravel() // 2, 1)
        codes = data.reshape(-1, self.count).T >> positions % 2 * 4 & 15
        return strand.spread(codes.astype(np.uint8)).view(self.dtype)

    def store(self, strand: Strand, value: Any) -> None:
        name = strand.values[self.slot].name
        raise Unsupported(f"TVM's store of a 4-bit element overwrites its neighbour in {name}; store whole bytes")
