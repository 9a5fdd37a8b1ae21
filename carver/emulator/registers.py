"""A local array: one copy for each lane of a warp."""

from typing import Any

import numpy as np

from carver._rounding import round_up
from carver.emulator.threads import Strand


class Registers:
    """Indices count elements of the type accessed, since TVM retypes local arrays freely."""

    def __init__(self, name: str, size: int, width: int) -> None:
        self.name, self._size = f"local buffer {name}", size
        self._data = np.zeros((width, round_up(size, 8)), np.uint8)
        self._views: dict[np.dtype, np.ndarray] = {}
        # Nearly every store covers all lanes, and searching a bytearray is far cheaper than a call to NumPy.
        self._written_by_all = bytearray(size)
        self._written_by_some = np.zeros((width, size), bool)
        # Bytes stored to since an instruction table last called `fence`.
        self._unfenced = bytearray(size)
        # (start byte, stop byte, whether it writes them) -> the event of an asynchronous operation that uses them.
        self.lent: dict[tuple[int, int, bool], int] = {}

    def load(self, strand: Strand, dtype: np.dtype, first: int, count: int, *, borrowed: bool = False) -> np.ndarray:
        """Return consecutive elements, with shape (count, width). `borrowed` is for the unit they are lent to."""
        start = first * dtype.itemsize
        stop = start + count * dtype.itemsize
        if start < 0 or stop > self._size:
            raise self._outside(strand, "read", start)
        if self._written_by_all.find(0, start, stop) >= 0:
            self._require_written(strand, np.arange(start, stop)[:, None])
        if self.lent and not borrowed:
            self._require_returned(strand, start, stop, "read")
        return self._view(dtype)[first : first + count].copy()

    def store(
        self, strand: Strand, dtype: np.dtype, first: int, count: int, value: Any, *, borrowed: bool = False
    ) -> None:
        start = first * dtype.itemsize
        stop = start + count * dtype.itemsize
        if start < 0 or stop > self._size:
            raise self._outside(strand, "write", start)
        ones = b"\1" * (stop - start)
        if not borrowed:
            self._unfenced[start:stop] = ones
            if self.lent:
                self._require_returned(strand, start, stop, "write")
        if strand.mask is None:
            self._view(dtype)[first : first + count] = value
            self._written_by_all[start:stop] = ones
        else:
            np.copyto(self._view(dtype)[first : first + count], value, where=strand.mask)
            self._written_by_some[strand.mask, start:stop] = True

    def gather(self, strand: Strand, dtype: np.dtype, indices: np.ndarray) -> np.ndarray:
        """Load at `indices` of shape (count, width), which differ between lanes."""
        self._require_written(strand, self._bytes(strand, dtype, indices, "read"))
        return strand.spread(self._view(dtype)[strand.active(indices), strand.active(strand.warp.lanes)])

    def scatter(self, strand: Strand, dtype: np.dtype, indices: np.ndarray, value: np.ndarray) -> None:
        touched, lanes = strand.active(self._bytes(strand, dtype, indices, "write")), strand.active(strand.warp.lanes)
        self._view(dtype)[strand.active(indices), lanes] = strand.active(value)
        self._written_by_some[lanes, touched] = True
        np.frombuffer(self._unfenced, bool)[touched] = True

    def fence(self) -> None:
        self._unfenced = bytearray(self._size)

    def is_fenced(self, start: int, stop: int) -> bool:
        return self._unfenced.find(1, start, stop) < 0

    def _view(self, dtype: np.dtype) -> np.ndarray:
        view = self._views.get(dtype)
        if view is None:
            view = self._views[dtype] = self._data.view(dtype).T
        return view

    def _bytes(self, strand: Strand, dtype: np.dtype, indices: np.ndarray, verb: str) -> np.ndarray:
        """Return the bytes that each lane touches, having checked all that loads and stores have in common."""
        size = dtype.itemsize
        touched = (indices[:, None].astype(np.int64) * size + np.arange(size)[:, None]).reshape(-1, indices.shape[-1])
        active = strand.active(touched)
        if (outside := (active < 0) | (active >= self._size)).any():
            raise self._outside(strand, verb, active.T[outside.T][0], np.count_nonzero(outside, axis=0) > 0)
        if self.lent:
            for byte in np.unique(active).tolist():
                self._require_returned(strand, byte, byte + 1, verb)
        return touched

    def _outside(self, strand: Strand, verb: str, byte: int, culprits: np.ndarray | None = None) -> Exception:
        return strand.fault(f"out-of-bounds {verb} at byte {byte} of {self.name}, which has {self._size}", culprits)

    def _require_written(self, strand: Strand, touched: np.ndarray) -> None:
        touched = strand.active(touched)
        written = self._written_by_some[strand.active(strand.warp.lanes), touched]
        written |= np.frombuffer(self._written_by_all, bool)[touched]
        if not written.all():
            raise strand.fault(
                f"read of unwritten byte {touched.T[~written.T][0]} of {self.name}", ~written.all(axis=0)
            )

    def _require_returned(self, strand: Strand, start: int, stop: int, verb: str) -> None:
        for loan in [loan for loan in self.lent if loan[0] < stop and start < loan[1]]:
            event, is_result = self.lent[loan], loan[2]
            if strand.warp.known.knows(event):
                del self.lent[loan]
            elif is_result or verb == "write":
                user = strand.warp.block.cluster.timeline.describe(event)
                raise strand.fault(
                    f"race: {verb} of byte {max(start, loan[0])} of {self.name}, "
                    f"{'written' if is_result else 'read'} in {user} with no wait since"
                )
