"""Which format each module of a checkpoint has, by its quantization_config."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from carver._files import plain_key
from carver._json import Node
from carver._planning.layers import count
from carver.errors import Unsupported, _nearest
from carver.formats import E4M3, E8M0, _Storage, _storage

_MOST_PATTERNS = 2000  # with wildcards. Plain names cost nothing.
_REMEDY = "pass --b to plan the model in a format of your choice"


class Scheme(NamedTuple):
    weights: _Storage
    tokens: _Storage | None = None  # if they are quantized too
    for_experts: bool = False  # In a mixture only they have it, and a GPU's share of one is padded to whole groups.


# It takes the names that a module may have, and whether that is the output head.
Rule = Callable[[tuple[str, ...], bool], Scheme | None]

_FP8, _INT8 = _storage("fp8"), _storage("int8")


def rule_of(config: Node) -> Rule:
    """Return the function that gives a module's scheme, or None if it has none."""
    return _METHODS[method_of(config)](config)


def method_of(config: Node) -> str:
    """Return which of the methods that carver reads a quantization config has."""
    named = config["quant_method"].expect(str, "a name")
    if named is None:  # Older files have only the keys of their method.
        signs = {"quant_algo": "modelopt", "quantization": "modelopt", "config_groups": "compressed_tensors"}
        signs |= {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "w_bit": "awq", "desc_act": "gptq"}
        if (named := next((method for key, method in signs.items() if key in config), None)) is None:
            raise config.error(f"the quantization has no quant_method; {_REMEDY}")
    method = plain_key(named).removesuffix("_marlin")
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in _METHODS:
        known = f"{_nearest(method, _METHODS)} It reads {', '.join(_METHODS)}"
        raise Unsupported(f"{config['quant_method'].place}: carver does not read {named!r}.{known}; {_REMEDY}")
    return method


class Names:
    """Modules as a config lists them: by a run of the parts of their names, or by a pattern."""

    def __init__(self, nodes: Iterable[Node], *, globs: bool = False, whole: bool = False) -> None:
        """With `whole`, as in compressed-tensors, a name is matched in full and a pattern starts with "re:"."""
        self._plain, self._patterns, self._whole = set[str](), list[re.Pattern[str]](), whole
        for node in nodes:
            text = node.expect(str, "the name of a module") or ""
            if text.startswith("re:"):
                self._patterns.append(_pattern(node, text.removeprefix("re:")))
            elif whole or not re.search(r"[*?\[(|\\^$]", text):
                self._plain.add(text.strip("."))
            elif globs or text.startswith("*"):
                self._patterns.append(re.compile(fnmatch.translate(text)))
            else:
                self._patterns.append(_pattern(node, rf"(?:{text})(?:(?<=\.)|(?=\.|$))"))
            if len(self._patterns) > _MOST_PATTERNS:
                raise node.error(f"a list of modules may have at most {_MOST_PATTERNS} patterns")

    def __call__(self, names: tuple[str, ...]) -> bool:
        runs = names if self._whole or not self._plain else _runs(names)
        return not self._plain.isdisjoint(runs) or any(x.match(name) for x in self._patterns for name in names)


def _runs(names: tuple[str, ...]) -> list[str]:
    """Return each run of the dotted parts of these names, the longest first."""
    split = [name.split(".") for name in names]
    runs = (".".join(x[i:j]) for x in split for j in range(len(x), 0, -1) for i in range(j))
    return sorted(runs, key=len, reverse=True)


def _pattern(node: Node, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise node.error(f"{text[:80]!r} is no regular expression: {error}") from None


def _listed(config: Node, *keys: str) -> list[Node]:
    return [node for key in keys for node in config[key].elements()]


def _flag(node: Node, default: bool) -> bool:
    return default if node.value is None else node.expect(bool, "true or false")


def _first(config: Node, *keys: str) -> Node:
    return next((config[key] for key in keys if config[key].value is not None), config[keys[0]])


def _word(node: Node, choices: Iterable[str], default: str | None = None) -> str:
    word = plain_key(node.expect(str, "a name") or default or "")
    if word not in (known := list(choices)):
        reason = f"{node.key} is {node.value!r}.{_nearest(word, known)} carver reads {', '.join(known)}"
        raise Unsupported(f"{node.place}: {reason}; {_REMEDY}")
    return word


def _group(node: Node, default: int) -> int:
    """Return a group's size, or 0 for a whole row."""
    return default if node.value is None else max(0, count(node, -1))


def _block(node: Node) -> tuple[int, int]:
    if isinstance(node.value, str) and (sizes := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", node.value)):
        return int(sizes[1]), int(sizes[2])
    if not isinstance(node.value, list) or len(node.value) != 2:
        raise node.unlike("two sizes, such as [128, 128]")
    rows, group = map(count, node.elements())
    return rows, group


def _integers(bits: int, group: int, *, zero: bool, indexed: bool = False) -> _Storage:
    element = f"uint{bits}" if zero else "uint4b8" if bits == 4 else f"int{bits}"
    return _Storage(element=element, group=group, zero=zero, indexed=indexed and group > 0)


def _fp8_blocks(rows: int, group: int, scale: str = "float32") -> Scheme:
    weights = _Storage(element=E4M3, group=group, rows=rows, scale=scale)
    return Scheme(weights, replace(weights, rows=1))


def _unless(skipped: Names, scheme: Scheme | None, *, head: bool = False) -> Rule:
    return lambda names, is_head: None if (is_head and not head) or skipped(names) else scheme


def _gptq(config: Node) -> Rule:
    def scheme(override: Node) -> Scheme:
        def setting(key: str) -> Node:
            return override[key] if override[key].value is not None else config[key]

        bits, group = count(setting("bits"), 1, 8), _group(setting("group_size"), 128)
        zero, indexed = not _flag(setting("sym"), True), _flag(setting("desc_act"), False)
        return Scheme(_integers(bits, group, zero=zero, indexed=indexed))

    usual, skipped = scheme(config), Names(_listed(config, "modules_to_not_convert"))
    steps = _listed(config, "modules_in_block_to_quantize")
    only = Names(name for step in steps for name in (step.elements() if isinstance(step.value, list) else [step]))
    # The first pattern that matches decides: "-:" leaves a module out, and "+:" gives it other settings.
    overrides = [
        (_pattern(node, re.sub("^[+-]:", "", key)), None if key.startswith("-:") else scheme(node))
        for node in config["dynamic"].members()
        for key in [str(node.key)]
    ]
    if len(overrides) > _MOST_PATTERNS:
        raise config["dynamic"].error(f"dynamic may have at most {_MOST_PATTERNS} patterns")

    def rule(names: tuple[str, ...], is_head: bool) -> Scheme | None:
        if skipped(names) or (not _flag(config["lm_head"], False) if is_head else steps and not only(names)):
            return None
        return next((found for pattern, found in overrides if any(map(pattern.match, names))), usual)

    return rule


def _awq(config: Node) -> Rule:
    bits = count(_first(config, "bits", "w_bit"), 1, 8)
    group = _group(_first(config, "group_size", "q_group_size"), 128)
    weights = _integers(bits, group, zero=_flag(config["zero_point"], True))
    skipped = Names(_listed(config, "modules_to_not_convert"))
    return _unless(skipped, Scheme(weights), head=_flag(config["lm_head"], False))


def _fp8(config: Node) -> Rule:
    scheme = Scheme(_FP8, _FP8)
    if config["weight_block_size"].value is not None:
        powers = _word(config["scale_fmt"], ("float", "ue8m0"), "float") == "ue8m0"
        scheme = _fp8_blocks(*_block(config["weight_block_size"]), E8M0 if powers else "float32")
    rule = _unless(Names(_listed(config, "modules_to_not_convert", "ignored_layers")), scheme)
    if _word(config["expert_dtype"], ("fp8", "fp4"), "fp8") == "fp8":
        return rule
    experts = scheme._replace(weights=_storage("mxfp4"))
    return lambda names, is_head: rule(names, is_head) and (experts if ".experts." in names[0] else scheme)


def _mxfp4(config: Node) -> Rule:
    return _unless(Names(_listed(config, "modules_to_not_convert")), Scheme(_storage("mxfp4"), for_experts=True))


def _bitsandbytes(config: Node) -> Rule:
    """Its fp4, like its nf4, is a table of 16 values, and both have a scale for each 64."""
    is_4bit = _flag(_first(config, "load_in_4bit", "_load_in_4bit"), False)
    if not is_4bit and not _flag(_first(config, "load_in_8bit", "_load_in_8bit"), False):
        raise config.error("bitsandbytes needs load_in_4bit or load_in_8bit to be true")
    _word(config["bnb_4bit_quant_type"], ("fp4", "nf4"), "fp4")
    skipped = config["llm_int8_skip_modules"]  # A list of the user's own takes the place of the usual one.
    scheme = Scheme(_storage("nf4")) if is_4bit else Scheme(_INT8, _INT8)
    return _unless(Names(skipped.elements()), scheme, head=skipped.value is not None)


def _modelopt(config: Node) -> Rule:
    config = config["quantization"] if config["quantization"].value else config
    skipped = Names(excluded := _listed(config, "exclude_modules", "ignore"), globs=True)
    if plain_key(str(config["quant_algo"].value)) != "mixed_precision":
        return _unless(skipped, _modelopt_scheme(config), head=bool(excluded))
    layers = config["quantized_layers"]
    listed = layers.expect(dict, "an object") or {}

    def rule(names: tuple[str, ...], is_head: bool) -> Scheme | None:
        name = next((run for run in _runs(names) if run in listed), None)
        return None if name is None or skipped(names) else _modelopt_scheme(layers[name])

    return rule


def _modelopt_scheme(config: Node) -> Scheme | None:
    if config["quant_algo"].value is None and "quant_algo" in config:  # Only the cache is quantized.
        return None
    nvfp4, mxfp4, mxfp8 = map(_storage, ("nvfp4", "mxfp4", "mxfp8"))
    awq = _integers(4, _group(config["group_size"], 128), zero=_flag(config["has_zero_point"], False))
    schemes = {
        **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), Scheme(_FP8, _FP8)),
        **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), _fp8_blocks(128, 128)),
        **dict.fromkeys(("nvfp4", "nvfp4_awq"), Scheme(nvfp4, nvfp4)),
        "w4a16_nvfp4": Scheme(nvfp4),
        "mxfp8": Scheme(mxfp8, mxfp8),
        "w4a8_mxfp4_fp8": Scheme(mxfp4, _FP8),
        "w4a8_mxfp4_mxfp8": Scheme(mxfp4, mxfp8),
        "w4a8_nvfp4_fp8": Scheme(nvfp4, _FP8),
        "w8a16": Scheme(_INT8),
        "w4a16_awq": Scheme(awq),
        "w4a8_awq": Scheme(awq, _FP8),
        "w8a8_sq_per_channel": Scheme(_INT8, _INT8),
    }
    return schemes[_word(config["quant_algo"], schemes)]


def _compressed_tensors(config: Node) -> Rule:
    skipped, groups = Names(_listed(config, "ignore"), whole=True), []
    for group in config["config_groups"].members():
        if isinstance(group.value, list):  # a preset's name, and its targets
            raise Unsupported(f"{group.place}: the preset {group.key} is not spelled out; {_REMEDY}")
        targets = _listed(group, "targets")
        weights, tokens = _arguments(group["weights"]), _arguments(group["input_activations"])
        # An activation's zero point is corrected after the sum.
        tokens = tokens and replace(tokens, element=tokens.element.replace("uint8", "int8"), zero=False, rows=1)
        everything = any(target.value == "Linear" for target in targets)
        groups.append((Names(targets, whole=True), everything, Scheme(weights, tokens) if weights else None))

    def rule(names: tuple[str, ...], is_head: bool) -> Scheme | None:
        named = [scheme for targets, _, scheme in groups if targets(names)]
        found = named or [scheme for _, everything, scheme in groups if everything]
        return found[0] if found and not skipped(names) else None

    return rule


def _arguments(node: Node) -> _Storage | None:
    """Read the QuantizationArgs of compressed-tensors."""
    if node.value is None or (bits := 8 if node["num_bits"].value is None else count(node["num_bits"], 1, 32)) > 8:
        return None
    rows, group = 1, _group(node["group_size"], 0)
    strategies = ("tensor", "channel", "token", "group", "tensor_group", "block")
    if (strategy := _word(node["strategy"], strategies, "group" if group else "tensor")) == "block":
        rows, group = _block(node["block_structure"])
    if _word(node["type"], ("int", "float"), "int") == "int":
        indexed = node["actorder"].value is True or str(node["actorder"].value).lower() in ("group", "dynamic")
        return _integers(bits, group, zero=not _flag(node["symmetric"], True), indexed=indexed)
    powers = re.search("uint8|e8m0", str(node["scale_dtype"].value))
    if bits == 8:
        return _Storage(element=E4M3, group=group, rows=rows, scale=(E8M0 if powers else "float32") if group else None)
    if bits == 4 and (strategy, group) in (("tensor_group", 16), ("group", 32)):
        return _storage("nvfp4" if group == 16 else "mxfp4")
    raise Unsupported(
        f"{node.place}: of floats carver names fp8, mxfp4 and nvfp4, not {bits} bits by {group}; {_REMEDY}"
    )


_METHODS: dict[str, Callable[[Node], Rule]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed_tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}
