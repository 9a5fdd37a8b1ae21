"""A choice of instruction, tile and pipeline, and its JSON form."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from operator import attrgetter
from typing import Any

from carver._json import json_cause
from carver.errors import InvalidArgument, _integer, _one_of, _settle, _shown, _unknown

__all__ = ["Hint"]

_VERSION = 1
_PIPELINES = ("cp.async", "tma", "registers", "tdm")
_FLAGS = (
    "dependent_launch",
    "transposed",
    "prepass",
    "late_scales",
    "shifted_tokens",
    "persistent",
    "multicast",
    "shared_weights",
    "copied_scales",
    "split_barrier",
    "alternate_issuers",
    "early_refill",
)
_COUNTS = ("block_m", "block_n", "block_k", "stages", "split_k", "threads", "warps_m", "warps_k", "raster")
_LARGEST_COUNT = 1 << 20
_LONGEST_US = 1e300
_counts_of, _flags_of = attrgetter(*_COUNTS), attrgetter(*_FLAGS)


@dataclass(frozen=True, kw_only=True)
class Hint:
    """One way to run a problem. m and n are the user's, although the instruction sees them swapped."""

    instruction: str
    block_m: int
    block_n: int
    block_k: int
    stages: int  # of the shared-memory ring
    split_k: int  # parts of k that are summed apart: `warps_k` within a block, times the blocks that share a tile
    threads: int
    predicted_us: float = 0.0
    pipeline: str = "cp.async"  # every warp loads; with "tma" one thread loads. AMD has "registers" and "tdm".
    warps_m: int = 1  # warps (warpgroups for wgmma) along m. Those along n follow from `threads`.
    warps_k: int = 1
    raster: int = 1  # tiles along m that are launched together, so that they share weights through the L2
    dependent_launch: bool = False  # start while the previous kernel of the stream ends
    transposed: bool = False  # A takes the place of the weights, and B that of the tokens, whom the `warps_m` share
    prepass: bool = False  # a first kernel writes the tokens to a workspace, as the instruction reads them
    late_scales: bool = False  # the weights' scales multiply the partial sums, and not each weight
    shifted_tokens: bool = False  # unaligned rows are copied in aligned pieces, and shifted as they are read
    # For "tma":
    persistent: bool = False  # a block takes tile after tile, and stores one while it multiplies the next
    multicast: bool = False  # two neighbouring blocks each fetch half of the larger operand's tile, for both
    shared_weights: bool = False  # wgmma reads the weights from shared memory, and not from registers
    copied_scales: bool = False  # TMA brings the scales of the partial sums as they lie, and no warp has to
    # For "tdm":
    split_barrier: bool = False  # a step's last products run between the barrier's signal and its wait
    alternate_issuers: bool = False  # each of two slots has its own pair of waves to fill it
    early_refill: bool = False  # a slot is filled again once every wave has read it, before those products

    def __post_init__(self) -> None:
        faults = []
        for name, value in zip(_COUNTS, _counts_of(self), strict=True):
            if type(value) is not int or not 1 <= value <= _LARGEST_COUNT:
                try:
                    _settle(self, **{name: _integer(name, value, 1, _LARGEST_COUNT)})
                except InvalidArgument as error:
                    faults.append(str(error))
        if not isinstance(self.instruction, str):
            faults.append(f"instruction must be a name, got {_shown(self.instruction)}")
        elif not self.instruction.islower():
            _settle(self, instruction=self.instruction.lower())
        if isinstance(us := self.predicted_us, bool) or not isinstance(us, int | float) or not 0 <= us < _LONGEST_US:
            faults.append(f"predicted_us must be a finite number that is not negative, got {_shown(us)}")
        if type(self.pipeline) is not str or self.pipeline not in _PIPELINES:
            try:
                _settle(self, pipeline=_one_of("pipeline", self.pipeline, _PIPELINES))
            except InvalidArgument as error:
                faults.append(str(error))
        for name, value in zip(_FLAGS, _flags_of(self), strict=True):
            if type(value) is not bool:
                faults.append(f"{name} must be true or false, got {_shown(value)}")
        if faults:
            raise InvalidArgument("bad hint: " + "; ".join(faults))

    def _transposed(self) -> "Hint":
        """Return the same choice, as a hint for the transposed problem."""
        return replace(self, block_m=self.block_n, block_n=self.block_m, transposed=not self.transposed)

    def to_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Hint":
        """Read what `to_dict` wrote. Unknown keys are refused; a record with no version is taken as version 1."""
        if not isinstance(record, Mapping):
            raise InvalidArgument(f"a hint is one JSON object, got a {type(record).__name__}")
        values = dict(record)
        if (version := values.pop("version", 1)) != _VERSION or version is True:
            remedy = "; upgrade carver" if type(version) is int else ", written as a number"
            raise InvalidArgument(f"the hint has version {_shown(version)} and this carver reads {_VERSION}{remedy}")
        names = [field.name for field in fields(cls)]
        for key in values:
            if key not in names:
                raise _unknown("hint key", key, names)
        if missing := [field.name for field in fields(cls) if field.default is MISSING and field.name not in values]:
            raise InvalidArgument(f"the hint lacks {', '.join(missing)}")
        # JSON has one kind of number, and pandas writes 16 as 16.0.
        values |= {key: int(x) for key in _COUNTS if type(x := values.get(key)) is float and x.is_integer()}
        return cls(**values)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Hint":
        if not isinstance(text, str | bytes | bytearray):
            raise InvalidArgument(f"from_json takes the text of a hint, got {_shown(text)}; read the file first")
        return cls.from_dict(_parse_json(text))


def _parse_json(text: str | bytes) -> Any:
    """Parse JSON as editors save it: bytes may be UTF-8, 16 or 32, with a byte-order mark."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"the hint is not valid JSON: line {error.lineno}: {json_cause(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the hint is not valid JSON: {error}") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} is given twice")
        record[key] = value
    return record
