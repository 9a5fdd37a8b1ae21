"""What transformers does to a model's tensors as it loads and saves them. Other models are left alone."""

import copy
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from carver.errors import InvalidArgument, Unsupported
from carver.torch import _layouts, _state


def _is_theirs(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def stays_in_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether transformers gives this tensor float32 in a model of this type, as it does T5's `wo` in float16."""
    kinds = {torch.float16: ("", "_strict"), torch.bfloat16: ("_strict",)}.get(dtype, ())
    patterns = (x for kind in kinds for x in getattr(model, f"_keep_in_fp32_modules{kind}", None) or ())
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def keep_names_when_saved(model: nn.Module) -> None:
    """`save_pretrained` would join, split and permute a quantized layer's tensors as if each were its matrix."""
    for module in filter(_is_theirs, model.modules()):
        module._weight_conversions = []


class _Renamed(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor], sources: Mapping[str, str | Tensor]) -> None:
        self._tensors, self._sources = tensors, sources

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[source] if isinstance(source := self._sources[name], str) else source

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def as_in_the_model(model: Any, tensors: Mapping[str, Tensor], layers: Collection[str]) -> Mapping[str, Tensor]:
    """Return a checkpoint's tensors by the model's names. Files keep those of older versions, and experts apart.

    `layers` are the names of the linear layers, which have a place for any tensor.
    """
    if not _is_theirs(model):
        return tensors
    own = set(model.state_dict())

    def has_place(name: str) -> bool:
        return name in own or _layer_of(name) in layers

    if all(map(has_place, tensors)):
        return tensors
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Versions before 5 have no such table.
        return tensors
    rules, base = get_model_conversion_mapping(model), f"{model.base_model_prefix}."
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    quantized = {_layer_of(x) for x in tensors if x.rpartition(".")[2] in (*_layouts.SIGNS, _state.RECORD)}
    sources, pending = dict[str, str | Tensor](), dict[str, Any]()

    def placed(name: str) -> str | None:
        return next(filter(has_place, (name, base + name, name.removeprefix(base))), None)

    def add(name: str, source: str | Tensor) -> None:
        if sources.setdefault(name, source) is not source:
            raise InvalidArgument(f"the checkpoint has {name} twice, under an older name too; keep one")

    for stored in sorted(tensors, key=loading.dot_natural_key):  # Experts are stacked in this order.
        # The rules know a quantized layer only by the name of its float weight.
        layer = _layer_of(stored)
        is_weight = layer in quantized and stored != f"{layer}.bias"
        name, pattern = loading.rename_source_key(f"{layer}.weight" if is_weight else stored, renamings, converters)
        if (place := placed(name)) is None or (pattern is not None and is_weight and placed(stored)):
            add(placed(stored) or stored, stored)
        elif pattern is None:
            add(place.removesuffix(".weight") + stored.removeprefix(layer) if is_weight else place, stored)
        elif is_weight:
            raise Unsupported(
                f"{layer} is quantized, and transformers makes {place} by joining or splitting such weights, "
                "which carver cannot do; use a checkpoint that has them as floats"
            )
        else:
            if place not in pending:
                pending[place] = copy.deepcopy(by_pattern[pattern])
            pending[place].add_tensor(place, stored, pattern, tensors[stored])
    for place, rule in pending.items():
        try:
            made = rule.convert(place, model=model, config=model.config)
        except Exception as error:  # transformers has many kinds for tensors that do not fit together.
            raise InvalidArgument(f"cannot make {place} from the checkpoint's tensors: {error}") from None
        for name, tensor in made.items():
            add(name, tensor[0] if isinstance(tensor, list) else tensor)
    return _Renamed(tensors, sources)


def _layer_of(name: str) -> str:
    """Return the module that has a tensor. carver's own lie one level down, under `weight`."""
    return name.rpartition(".")[0].removesuffix(".weight")
