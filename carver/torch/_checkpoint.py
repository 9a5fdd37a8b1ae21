"""A checkpoint's tensors and its quantization config, from safetensors files or from memory. Files are only read."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from carver._environment import require_package
from carver._files import read_text
from carver._json import Node, json_documents
from carver.errors import InvalidArgument

_LARGEST_JSON = 64 << 20
_SIDE_FILES = ("quantize_config.json", "quant_config.json")


class _Files(Mapping[str, Tensor]):
    """Each tensor is read when it is asked for."""

    def __init__(self, readers: dict[str, tuple[Path, Any]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Tensor:
        path, reader = self._readers[name]
        with _reading(path):
            return reader.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@contextmanager
def opened(checkpoint: Any, config: Any) -> Iterator[tuple[Mapping[str, Tensor], Node | None]]:
    """Yield the tensors, and `config` or else the one that lies beside them."""
    if isinstance(checkpoint, Mapping):
        for name, tensor in checkpoint.items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
                raise InvalidArgument(f"a checkpoint maps names to tensors with values, and {name!r} is {tensor!r:.60}")
            if tensor.layout != torch.strided:
                raise InvalidArgument(f"{name} is sparse, and a checkpoint's tensors must be dense")
        yield checkpoint, _given(config)
        return
    if not isinstance(checkpoint, str | os.PathLike):
        raise InvalidArgument(
            f"a checkpoint is a folder, a safetensors file or a dict, got {type(checkpoint).__name__}"
        )
    require_package("safetensors", "reading a checkpoint")
    from safetensors import safe_open

    path, readers = Path(checkpoint).expanduser(), dict[str, tuple[Path, Any]]()
    with ExitStack() as stack:
        for file, names in _shards(path).items():
            with _reading(file):
                reader = stack.enter_context(safe_open(file, "pt"))
            present = set(reader.keys())
            for name in sorted(present) if names is None else names:
                if name not in present:
                    raise InvalidArgument(f"the index puts {name} in {file}, which lacks it; download it again")
                if name in readers:
                    raise InvalidArgument(f"{name} is in both {readers[name][0]} and {file}; give the path of one")
                readers[name] = file, reader
        yield _Files(readers), _beside(path if path.is_dir() else path.parent) if config is None else _given(config)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InvalidArgument(f"cannot read {path} as safetensors ({error}); download it again") from None


def _shards(path: Path) -> Mapping[Path, list[str] | None]:
    """Return the files, each with the tensors that an index says it has."""
    if not os.path.exists(path):
        raise InvalidArgument(f"cannot read {path}: there is no such file or folder, and load downloads nothing")
    if path.is_dir():
        patterns = ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors")
        if not (files := next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), None)):
            raise InvalidArgument(f"{path} has no .safetensors file; carver reads no pickled checkpoint")
        if files[0].suffix != ".json":
            return dict.fromkeys(files)
        if len(files) > 1:
            raise InvalidArgument(f"{path} has both {files[0].name} and {files[1].name}; give the path of one")
        path = files[0]
    if path.suffix != ".json":
        return {path: None}
    shards: dict[Path, Any] = {}
    for node in (index := read_json(path))["weight_map"].members():
        if not isinstance(node.value, str) or Path(node.value).name != node.value or "\0" in node.value:
            raise node.unlike("the name of a file in the same folder")
        shards.setdefault(path.parent / node.value, []).append(node.key)
    if not shards:
        raise index.error("an index needs a weight_map")
    return shards


def read_json(path: Path, text: str | None = None) -> Node:
    documents = json_documents(path, read_text(path, _LARGEST_JSON, "a checkpoint's JSON") if text is None else text)
    first, second = next(documents, None), next(documents, None)
    if first is None or second is not None or not isinstance(first.value, dict):
        raise InvalidArgument(f"{path} must be one JSON object")
    return first


def _within(config: Node) -> Node | None:
    keys = ("quantization_config", "compression_config")
    places = (parent[key] for parent in (config, config["text_config"]) for key in keys)
    return next((place for place in places if place.value), None)


def _beside(folder: Path) -> Node | None:
    if (main := folder / "config.json").exists() and (found := _within(read_json(main))):
        return found
    return next((read_json(folder / name) for name in _SIDE_FILES if (folder / name).exists()), None)


def _given(config: Any) -> Node | None:
    if config is None:
        return None
    if not isinstance(record := config.to_dict() if hasattr(config, "to_dict") else config, Mapping):
        raise InvalidArgument(f"config must be a dict, as quantization_config is in config.json, got {config!r:.60}")
    node = read_json(Path("config"), json.dumps(dict(record), default=str, indent=1))
    return _within(node) or node
