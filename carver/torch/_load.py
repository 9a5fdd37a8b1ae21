"""Loading a quantized checkpoint into a model. All of it is read and checked before the model changes."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from carver._environment import require_package
from carver._json import Node
from carver._progress import with_progress
from carver.errors import InvalidArgument, Unsupported, _nearest
from carver.torch import _checkpoint, _layouts, _state, _swap, _transformers
from carver.torch._formats import FLOATS, WeightFormat, expect, name_of
from carver.torch._linear import Linear
from carver.torch._weight import QuantizedWeight

# Scales of activations and of the attention's cache, which stay in 16 bits, and what old models saved and now compute.
_UNNEEDED = (
    r"(^|\.)((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|input_scale_ub|inv_freq|masked_bias)$"
)


def load(
    model: nn.Module, checkpoint: Any, *, config: Any = None, formats: Iterable[WeightFormat] = (), strict: bool = True
) -> nn.Module:
    """Load a checkpoint into the model, swap each layer that it has quantized, and return the model.

    `checkpoint` is a folder, a safetensors file or a dict of tensors: GPTQ, AWQ, compressed-tensors, fp8, or a
    `state_dict` of carver's. `config` is its `quantization_config`, if that does not lie beside the file. `formats`
    are your own that it has. Unless `strict`, it may lack some of the model's tensors and have others.
    """
    known = list(formats) if isinstance(formats, Iterable) else [formats]
    if not all(isinstance(format, WeightFormat) for format in known):
        raise InvalidArgument(f"formats must be a list of carver.torch.WeightFormat, got {formats!r}")
    with _checkpoint.opened(checkpoint, config) as (tensors, node), torch.no_grad():
        loader = _Loader(model, tensors, node, known)
        swaps, values = loader.read(strict)
        model = _swap.install(model, swaps)
        for target, (places, value) in values.items():
            _assign(model, target, places, value)
    return model


def from_pretrained(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, formats: Iterable[WeightFormat] = ()
) -> nn.Module:
    """Return the transformers model of a quantized checkpoint, on the CPU, without ever making its float weights.

    `name` is a folder, or a repository on the Hugging Face Hub. `dtype` defaults to the config's, or else float16.
    """
    if dtype not in (None, *FLOATS, *map(name_of, FLOATS)):
        raise InvalidArgument(f"dtype must be None, torch.float16, torch.bfloat16 or a wider float, got {dtype!r}")
    require_package("transformers", "from_pretrained")
    import transformers
    from huggingface_hub import snapshot_download

    try:
        folder = Path(name).expanduser()
        if not folder.exists() and isinstance(name, str) and not name.startswith(("/", ".", "~")):
            folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        _checkpoint.read_json(folder / "config.json")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_defaults = (folder / "generation_config.json").exists()
        defaults = transformers.GenerationConfig.from_pretrained(folder) if has_defaults else None
    except Exception as error:  # transformers has many kinds for a config that it does not like.
        raise InvalidArgument(f"cannot read the model {name}: {error}") from None
    if (kind := getattr(transformers, (config.architectures or [""])[0], None)) is None:
        raise Unsupported(f"transformers has no {config.architectures}; build the model and call carver.torch.load")
    config.__dict__.pop("quantization_config", None)  # It would not describe what this model saves.
    dtype = dtype or (config.dtype if config.dtype in FLOATS[:2] else torch.float16)
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype)
    _compute_buffers(model)
    if defaults is not None:
        model.generation_config = defaults
    return load(model, folder, formats=formats).eval()


def _compute_buffers(model: Any) -> None:
    """transformers fills the buffers that no checkpoint has, such as rotary frequencies, as it initialises weights."""
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        module._is_hf_initialized = False
    for name in model._keys_to_ignore_on_save or ():  # parameters of that kind, such as Marian's sinusoids
        if (parameter := dict(model.named_parameters()).get(name)) is not None:
            _assign(model, parameter, [name], torch.zeros_like(parameter, device="cpu"))
    model.initialize_weights()


class _Loader:
    def __init__(
        self, model: nn.Module, tensors: Mapping[str, Tensor], config: Node | None, formats: list[WeightFormat]
    ) -> None:
        self._layers = _swap.linear_layers(model)
        for name, module in _swap.modules_of(model).items():
            if isinstance(module, Linear):
                self._layers.setdefault(module, []).append(name)
        tensors = _transformers.as_in_the_model(model, tensors, {x for names in self._layers.values() for x in names})
        self._model, self._tensors, self._config, self._formats = model, tensors, config, formats
        self._taken: set[str] = set()
        self._children: dict[str, list[str]] = {}
        for name in tensors:
            parent, dot, own = name.rpartition(".")
            self._children.setdefault(parent + dot, []).append(own)

    def read(self, strict: bool) -> tuple[list[_swap.Swap], dict[Tensor, tuple[list[str], Tensor]]]:
        """Return the new layers, and for each of the model's other tensors its names and its value."""
        layers, swaps, made = self._layers, [], dict[Any, QuantizedWeight]()
        for old, names in with_progress(layers.items(), len(layers), "layers"):
            with _swap.naming(names[0]):
                if (swap := self._layer(old, names, made)) is not None:
                    swaps.append(swap)
        swapped = {name for swap in swaps for name in swap.names}
        # safetensors stores tied tensors once.
        for old, names in layers.items():
            shared = made.get(_swap.tie_of(old))
            if shared is not None and names[0] not in swapped and f"{names[0]}.weight" not in self._tensors:
                swaps.append(_swap.Swap(names, _swap.successor(old, shared, old.bias), _device_of(old)))
        values, missing = self._others({name: swap.layer for swap in swaps for name in swap.names})
        self._check_the_rest(missing, strict)
        return swaps, values

    @cached_property
    def _method(self) -> _layouts.Method:
        if self._config is None:
            raise InvalidArgument("its tensors are quantized and no quantization_config was found; pass it as config=")
        return _layouts.Method(self._config)

    def _layer(self, old: nn.Module, names: list[str], made: dict[Any, QuantizedWeight]) -> _swap.Swap | None:
        n, k = old.weight.shape[:: -1 if _swap.is_transposed(old) else 1]
        for prefix in (f"{name}." if name else "" for name in names):
            source = _layouts.Source(self._tensors, prefix, n, k, set())
            if own := self._children.get(f"{prefix}weight."):
                tensors = {name: source.take(f"weight.{name}") for name in {_state.RECORD, *own}}
                known = [*self._formats, *([old.weight.format] if isinstance(old, Linear) else [])]
                format = _state.format_in(tensors.pop(_state.RECORD), n, k, known)
            elif any(map(source.has, _layouts.SIGNS)):
                format, tensors = self._method.convert(source, "Conv1D" if _swap.is_transposed(old) else "Linear")
            elif isinstance(old, Linear) and source.has("weight"):
                raise InvalidArgument("its weight is stored as floats and it is quantized; load before you quantize")
            else:
                continue
            bias, device = old.bias, _device_of(old)
            # AutoGPTQ stores zeros for a layer that has no bias.
            if bias is None and source.has("bias") and (stored := source.expect("bias", (n,), *FLOATS)).any():
                bias = stored.to(device, old.weight.dtype, copy=True)
            weight = QuantizedWeight(format, tensors, n, k, old.weight.dtype, bias is not None)
            first = made.setdefault(_swap.tie_of(old), weight)
            # A layer with two names may be stored under both.
            self._taken.update(f"{name}.{x}".removeprefix(".") for name in names for x in source.taken)
            return _swap.Swap(names, _swap.successor(old, first if _same(first, weight) else weight, bias), device)
        return None

    def _others(self, swapped: dict[str, Linear]) -> tuple[dict[Tensor, tuple[list[str], Tensor]], list[str]]:
        """Return the values of the tensors that are not quantized, and the names of those that have none."""
        places: dict[Tensor, list[str]] = {}
        missing = []
        gone = set()  # the modules within a layer that is swapped
        for prefix, old in _swap.modules_of(self._model).items():
            if prefix and ((parent := prefix.rpartition(".")[0]) in swapped or parent in gone):
                gone.add(prefix)
                continue
            if isinstance(module := swapped.get(prefix, old), QuantizedWeight):
                missing.append(prefix)
                continue
            for own, tensor in (*module._parameters.items(), *module._buffers.items()):
                name = f"{prefix}.{own}".removeprefix(".")
                if own in module._non_persistent_buffers_set:
                    self._taken.add(name)
                    if tensor is not None and tensor.is_meta:
                        raise InvalidArgument(f"no checkpoint has the meta buffer {name}; use from_pretrained")
                elif tensor is not None:
                    places.setdefault(tensor, []).append(name)
        values = {}
        for tensor, names in places.items():
            if not (stored := [name for name in names if name in self._tensors]):
                if tensor.is_meta:
                    raise InvalidArgument(f"the checkpoint lacks {names[0]}, which has no values yet")
                missing.append(names[0])
                continue
            dtypes = FLOATS if tensor.dtype in FLOATS else (tensor.dtype,)
            value, *copies = (expect(name, self._tensors[name], tuple(tensor.shape), *dtypes) for name in stored)
            if not all(torch.equal(value, copy) for copy in copies):
                raise InvalidArgument(
                    f"the model ties {' and '.join(stored)}, which differ in the checkpoint; untie them"
                )
            values[tensor] = names, value
            self._taken.update(names)
        return values, missing

    def _check_the_rest(self, missing: list[str], strict: bool) -> None:
        missing = [x for x in missing if x not in (getattr(self._model, "_keys_to_ignore_on_save", None) or ())]
        patterns = [_UNNEEDED, *(getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        unused = [x for x in self._tensors if x not in self._taken and not any(re.search(p, x) for p in patterns)]
        if len(unused) == len(self._tensors) or (strict and (missing or unused)):
            parts = [f"lacks {_some(missing)}"] * bool(missing)
            parts += [f"has {_some(unused)} that the model has no place for"] * bool(unused)
            guess = _nearest(unused[0], missing) if unused else ""
            remedy = " Pass strict=False to load the rest." * (len(unused) < len(self._tensors))
            raise InvalidArgument(f"the checkpoint {', and '.join(parts) or 'is empty'}.{guess}{remedy}")


def _device_of(layer: nn.Module) -> torch.device:
    return torch.device("cpu") if layer.weight.device.type == "meta" else layer.weight.device


def _same(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    pairs = zip(first._stored, second._stored, strict=False)
    return first is second or (
        (first.format, first._product.tensors) == (second.format, second._product.tensors)
        and all(torch.equal(*(x.reshape(-1).view(torch.uint8) for x in pair)) for pair in pairs)
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _assign(model: nn.Module, target: Tensor, names: list[str], value: Tensor) -> None:
    if not target.is_meta:
        with torch.inference_mode():  # A model that was made in this mode can be written only in it.
            target.copy_(value)
        return
    is_bias = isinstance(model.get_submodule(names[0].rpartition(".")[0]), Linear)  # It has its layer's type.
    is_wide = not is_bias and _transformers.stays_in_float32(model, names[0], target.dtype)
    value = value.to("cpu", torch.float32 if is_wide else target.dtype, copy=True)
    value = nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value
    for parent, _, own in (name.rpartition(".") for name in names):
        setattr(model.get_submodule(parent), own, value)
