"""What the configs for tilelang's and Triton's autotuners share."""

from collections.abc import Mapping

from carver.errors import InvalidArgument, _unknown
from carver.hint import Hint

# The keys of a config, as tilelang's own kernels name them, with the field of a hint that each is.
TILELANG_KEYS = {
    "block_M": "block_m",
    "block_N": "block_n",
    "block_K": "block_k",
    "num_stages": "stages",
    "threads": "threads",
    "split_k": "split_k",
}


def tilelang_config(hint: Hint) -> dict[str, int]:
    """A loop with one slot has `num_stages=0`. With 1, tilelang would still try to copy asynchronously."""
    config = {key: getattr(hint, field) for key, field in TILELANG_KEYS.items()}
    return config | {"num_stages": 0} if hint.stages == 1 else config


def renamed(keys: Mapping[str, str], rename: Mapping[str, str | None] | None) -> dict[str, str]:
    """Return `keys` under the user's names, without those that are renamed to None."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(name is None or isinstance(name, str) for name in rename.values()):
        raise InvalidArgument(f"rename maps each key to your name for it, or to None; got {rename!r}")
    for key in rename:
        if key not in keys:
            raise _unknown("config key", key, keys)
    pairs = [(name, field) for key, field in keys.items() if (name := rename.get(key, key)) is not None]
    if len(dict(pairs)) < len(pairs):
        raise InvalidArgument(f"rename gives two keys the same name: {[name for name, _ in pairs]}")
    return dict(pairs)
