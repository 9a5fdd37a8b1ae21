"""Bringing stored weights up to a release that repacks more of them, or into longer rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice, product
from typing import Any

import numpy as np
import tvm
from tvm import relax

from carver._api import resolve_target
from carver._building import tvm_target
from carver.errors import InvalidArgument, _flag, _shown, _unknown
from carver.relax._lift import Lifted, Repacked, Slot, groups_of, layout_of
from carver.relax._pipeline import check_module, fusing
from carver.relax._schedule import with_matmuls_scheduled
from carver.relax._weights import is_static, weighted_functions
from carver.schedules import repack

_MOST_LAYOUTS = 1024
_Kind = tuple[tuple[int, ...], str] | None  # a tensor's shape and type
_Plans = Mapping[relax.GlobalVar, repack.Repack]


def upgrade_params(
    mod: tvm.IRModule, target: Any, stored: Iterable[Any], *, name: str = "main", tf32: bool = False
) -> list[Any]:
    """Return what the function `name` takes now, given what its `_transform_params` returned in any earlier release.

    `mod`, `target` and `tf32` are those given to `compile`. `stored` has TVM tensors or NumPy arrays. Weights that
    were kept as they lay, or in an earlier layout, are repacked on the host. The others are returned as they are.
    """
    check_module(mod)
    _flag("tf32", tf32)
    if not isinstance(name, str) or name not in weighted_functions(mod):
        raise _unknown("function with weights", name, weighted_functions(mod))
    if not isinstance(stored, Iterable) or isinstance(stored, str | bytes | Mapping):
        raise InvalidArgument(f"stored must be a list of TVM tensors or NumPy arrays, got {_shown(stored)}")
    stored = list(stored)
    with tvm_target(row := resolve_target(target)) as built_for:
        mod, plans = with_matmuls_scheduled(fusing(row, built_for)(mod.clone()), row, repacks=True, tf32=tf32)
    group = next(list(group.values()) for group in groups_of(mod) if name in group)
    layouts = list(islice(_layouts_of(group, list(map(_kind_of_value, stored)), plans), 2))
    if len(layouts) != 1:
        doubt = "may or may not have been repacked" if layouts else f"are not those of {name!r} on {row.name}"
        raise InvalidArgument(f"the {len(stored)} stored weights {doubt}; transform the original weights again")
    return _upgraded(dict(zip(layouts[0], stored, strict=True)), layout_of(group), plans)


def _layouts_of(group: list[Lifted], kinds: list[_Kind], plans: _Plans) -> Iterator[list[Slot]]:
    """Yield the layouts that have these kinds of tensors, with any of the repacks left out."""
    mod, types, present = group[0].mod, group[0].weights.types, set(kinds)

    @cache
    def kinds_of(slot: Slot) -> set[_Kind]:
        """Return its kind in each version of the layout."""
        ty = types[slot] if isinstance(slot, int) else slot.types(mod)[slot.result]
        if not is_static(ty):
            return {None}
        shapes = [tuple(map(int, ty.shape.values))]
        if isinstance(slot, Repacked) and (columns := plans[slot.callee].columns_in_version_1):
            shapes.append((shapes[0][0], columns))
        return {(shape, str(ty.dtype)) for shape in shapes}

    states: dict[relax.GlobalVar, set[bool]] = {}  # whether each repack may have been left out
    for slot in (slot for slot in layout_of(group) if isinstance(slot, Repacked)):
        needs: dict[bool, Sequence[Slot]] = {False: [slot], True: slot.positions}
        possible = {left_out for left_out, slots in needs.items() if all(present & kinds_of(x) for x in slots)}
        states[slot.callee] = states.get(slot.callee, possible) & possible
    for choice in islice(product(*map(sorted, states.values())), _MOST_LAYOUTS):
        layout = layout_of(group, {callee for callee, left_out in zip(states, choice, strict=True) if left_out})
        if len(layout) == len(kinds) and all(kinds_of(x) & {kind, None} for x, kind in zip(layout, kinds, strict=True)):
            yield layout


def _kind_of_value(value: Any) -> _Kind:
    return (tuple(value.shape), str(value.dtype)) if isinstance(value, np.ndarray | tvm.runtime.Tensor) else None


def _upgraded(have: dict[Slot, Any], layout: list[Slot], plans: _Plans) -> list[Any]:
    for slot in layout:
        if isinstance(slot, Repacked) and slot not in have:
            plan, like = plans[slot.callee], have[slot.positions[0]]
            sources = (have[source] if isinstance(source, int) else source.value for source in slot.sources)
            arrays = dict(zip(plan.sources, map(_on_host, sources), strict=True))
            for i, array in enumerate(repack.on_host(plan, arrays)):
                have[slot._replace(result=i)] = _placed(array, like)
        elif isinstance(slot, Repacked):
            old, columns = have[slot], plans[slot.callee].matrices[slot.result].columns
            if missing := columns - old.shape[1]:
                have[slot] = _placed(np.pad(_on_host(old), [(0, 0), (0, missing)]), old)
    return [have[slot] for slot in layout]


def _on_host(tensor: Any) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else np.asarray(tensor.numpy())


def _placed(array: np.ndarray, like: Any) -> Any:
    return array if isinstance(like, np.ndarray) else tvm.runtime.tensor(array, like.device)
