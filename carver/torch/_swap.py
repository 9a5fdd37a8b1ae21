"""Finding a model's linear layers, and putting quantized ones in their places."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from carver._progress import with_progress
from carver.errors import InvalidArgument, Unsupported, _nearest
from carver.torch import _transformers
from carver.torch._formats import WeightFormat, resolve
from carver.torch._linear import Linear
from carver.torch._weight import QuantizedWeight


class Swap(NamedTuple):
    """A layer that is ready on the CPU."""

    names: list[str]
    layer: Linear
    device: torch.device


def quantize(
    model: nn.Module, format: str | WeightFormat = "int4", *, group_size: int | None = None, skip: Iterable[str] = ()
) -> nn.Module:
    """Swap the model's linear layers for quantized ones, in place, and return it, or a lone layer's successor.

    `skip` has runs of the dotted parts of layers' names, with any wildcards: "lm_head", "layers.0" or "mlp.*_proj".
    A layer also stays if it is tied to a module that stays, as a head may be to the embedding.
    """
    return install(model, _rounded(model, resolve(format, group_size), skip))


def _rounded(model: nn.Module, chosen: WeightFormat, skip: Iterable[str]) -> list[Swap]:
    """This ends before anything is compiled, since TVM keeps its callers' frames, and their tensors, as garbage."""
    layers = linear_layers(model)
    if chosen.quantize is None:
        raise InvalidArgument(f"the format {chosen.name!r} has no quantize function; give it one")
    layers = {old: names for old, names in _without(layers, skip).items() if not _is_kept_wide(model, old, names[0])}
    others = (module for module in model.modules() if module not in layers)
    kept = {id(parameter) for module in others for parameter in module.parameters(recurse=False)}
    layers = {layer: names for layer, names in layers.items() if tie_of(layer)[0] not in kept}
    if not layers:
        raise InvalidArgument(
            "the model has no float nn.Linear or Conv1D that is neither skipped nor tied to a module that stays"
        )
    swaps, made = [], {}
    for old, names in with_progress(layers.items(), len(layers), "layers"):
        source = tie_of(old)
        with naming(names[0]), torch.no_grad():
            matrix = old.weight.T if is_transposed(old) else old.weight
            if source not in made:
                if matrix.is_meta or not matrix.is_floating_point() or matrix.itemsize < 2:
                    raise InvalidArgument("it has no float weights; carver.torch.load reads a quantized checkpoint")
                tensors, (n, k) = chosen.quantize(matrix.detach()), matrix.shape
                made[source] = QuantizedWeight(chosen, tensors, n, k, matrix.dtype, old.bias is not None)
        swaps.append(Swap(names, successor(old, made[source], old.bias), matrix.device))
    return swaps


def _is_kept_wide(model: nn.Module, layer: nn.Module, name: str) -> bool:
    """Its parent casts the input to float32, which no kernel takes, and only if the weight is a tensor."""
    dtype = next(model.parameters(), layer.weight).dtype
    return layer.weight.dtype == torch.float32 and _transformers.stays_in_float32(model, f"{name}.weight", dtype)


def linear_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Return the float layers that can be swapped, each with all its names."""
    layers: dict[nn.Module, list[str]] = {}
    for name, module in modules_of(model).items():
        if _is_plain(module) and not nn.parameter.is_lazy(module.weight) and module.weight.numel():
            layers.setdefault(module, []).append(name)
    for layer in layers:
        _refresh(layer)
    return layers


def _is_plain(module: nn.Module) -> bool:
    """Whether it only multiplies, and holds only its weight, its bias and what they are computed from."""
    # nn.MultiheadAttention has one of the second kind, and reads its weight.
    is_linear = type(module).forward is nn.Linear.forward and not isinstance(module, NonDynamicallyQuantizableLinear)
    is_patched = "forward" in module.__dict__ and not hasattr(module, "_hf_hook")  # accelerate's only moves tensors.
    held = (*module._parameters, *module._buffers, *module._modules)
    holds_more = not all(name.startswith(("weight", "bias", "parametrizations")) for name in held)
    return (is_linear or is_transposed(module)) and not is_patched and not holds_more


def _refresh(layer: nn.Module) -> None:
    """These hooks compute the weight or the bias before each call, so the attribute may be out of date."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            with torch.no_grad():
                hook(layer, ())


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules(remove_duplicate=False))


def is_transposed(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in_features, out_features]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def tie_of(layer: nn.Module) -> tuple[int, bool]:
    """Return what is equal for layers that multiply by one matrix. A weight that is computed is its layer's own."""
    return id({**layer._parameters, **layer._modules}.get("weight", layer)), is_transposed(layer)


def successor(old: nn.Module, weight: QuantizedWeight, bias: torch.Tensor | None) -> Linear:
    """It has the old layer's own bias, so a tie to that holds."""
    if bias is not None and not isinstance(bias, nn.Parameter):
        bias = nn.Parameter(bias.detach(), requires_grad=False)
    return Linear._of(weight, bias).train(old.training)


def install(model: nn.Module, swaps: list[Swap]) -> nn.Module:
    """Move each layer to its device and put it in its places. Every kernel is built before the first is put there."""
    firsts = {(swap.layer.weight._product, swap.device): swap for swap in reversed(swaps)}
    family = tuple(dict.fromkeys(product for product, _ in firsts))
    for swap in swaps:
        swap.layer.weight._family = family
    for swap in firsts.values():
        with naming(swap.names[0]):
            nn.Module.to(swap.layer.weight, swap.device)
    for names, layer, device in swaps:
        nn.Module.to(layer.requires_grad_(False).weight, device)
        for name in names:
            if not name:
                return layer
            parent, _, own = name.rpartition(".")
            setattr(model.get_submodule(parent), own, layer)
    _transformers.keep_names_when_saved(model)
    return model


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Have an error say which layer it is about."""
    try:
        yield
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(f"{name}: {error}" if name else str(error)) from error.__cause__


def _without(layers: Mapping[nn.Module, list[str]], skip: Iterable[str]) -> dict[nn.Module, list[str]]:
    patterns = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    names, skipped = [name for each in layers.values() for name in each], set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidArgument(f"skip must be names of layers or patterns for them, got {pattern!r}")
        if not (found := [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            guess = _nearest(pattern, [*names, *(part for name in names for part in name.split("."))])
            raise InvalidArgument(f"skip has {pattern!r}, which matches no float linear layer.{guess}")
        skipped.update(found)
    return {layer: own for layer, own in layers.items() if skipped.isdisjoint(own)}
