"""The matmuls that one GPU runs in a forward pass of a Hugging Face model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from carver._examples import Example
from carver._files import expanded, read_text
from carver._json import Node, json_documents
from carver._planning import quantization
from carver._planning.layers import Indivisible, Linear, Transformer
from carver._planning.plan import Entry, Workload
from carver._planning.quantization import Scheme
from carver._rounding import ceil_div, round_up
from carver.errors import CarverError, InvalidArgument, Unsupported
from carver.formats import HALVES, _storage

_LARGEST_FILE = 16 << 20
_LARGEST_SUGGESTED_DEGREE = 64
# Some tools keep the quantization in a file of its own, beside config.json.
_SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class _Matmul(NamedTuple):
    name: str
    n: int
    k: int
    a: str
    b: str
    experts: int


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How the model is run. The types, if they are given, take the place of the config's."""

    tokens: Sequence[int | None]
    degree: int = 1
    expert_parallel: bool = False
    a: str | None = None
    b: str | None = None


def read(path: Path, serving: Serving) -> Workload:
    model = _Model(path, serving)
    try:
        matmuls = Counter(model.matmuls(serving.degree, serving.expert_parallel))
    except Indivisible as error:
        raise Unsupported(f"--tp {serving.degree} cannot split this model: {error}. {model.alternatives()}") from None
    entries, layers = [], model.layers
    for tokens in serving.tokens:
        for (name, n, k, a, b, experts), count in matmuls.items():
            # Each token is a row for each expert that it chose. This GPU gets those of its own experts.
            rows = tokens and experts and ceil_div(tokens * layers.experts_per_token * experts, layers.experts)
            try:
                example = Example(m=rows or tokens, n=n, k=k, a=a, b=b, experts=experts * (experts > 1))
            except CarverError as error:
                raise type(error)(f"{name}: {error}. --a and --b take the place of the config's types") from None
            entries.append(Entry(example=example, name=name, count=count, tokens=tokens))
    return Workload(entries, list(dict.fromkeys(model.notes)))


def _all_but_the_head(weights: str) -> quantization.Rule:
    return lambda names, is_head: None if is_head else Scheme(_storage(weights))


def _load(path: Path) -> Node:
    documents = list(islice(json_documents(path, read_text(path, _LARGEST_FILE, "a model's config")), 2))
    if len(documents) > 1:
        raise documents[1].error("a config is one JSON object, and here a second value starts")
    if not documents or not isinstance(documents[0].value, dict):
        raise InvalidArgument(f"{path}, line 1: a config is one JSON object")
    return documents[0]


class _Model:
    def __init__(self, path: Path, serving: Serving) -> None:
        path = expanded(path)
        try:
            if not path.exists() and path.suffix.lower() != ".json":
                remedy = "carver downloads nothing, so give the path of a config.json or of its folder"
                raise InvalidArgument(f"cannot read {path}: there is no such file; {remedy}")
            path = path / "config.json" if path.is_dir() else path
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        self._config = _load(path)
        self.layers, self._serving = Transformer(self._config), serving
        self.notes = self.layers.notes
        self._nested = self.layers.config is not self._config
        self._dtype = self._activations()
        self._rule = self._quantization(path)
        self._scheme = cache(self._scheme_of)

    def _setting(self, *keys: str) -> Node | None:
        nodes = (config[key] for config in (self.layers.config, self._config) for key in keys)
        return next((node for node in nodes if node.value), None)

    def _activations(self) -> str:
        """Return the type of what is not quantized."""
        if self._serving.a and _storage(self._serving.a).bits > 8:
            return str(_storage(self._serving.a))
        node = self._setting("dtype", "torch_dtype")
        try:
            dtype = str(_storage(str(node.value))) if node and node.value != "auto" else None
        except CarverError as error:
            raise (node or self._config).error(str(error)) from None
        if dtype in HALVES:
            return dtype
        said = f"is stored in {dtype}" if dtype else "names no dtype"
        self.notes.append(f"the model {said}, and is planned in bfloat16; --a chooses another type")
        return "bfloat16"

    def _quantization(self, path: Path) -> quantization.Rule:
        if self._serving.b:
            return _all_but_the_head(self._serving.b)
        config = self._setting("quantization_config", "compression_config", "quantization")
        beside = (path.with_name(name) for name in _SIDE_FILES if path.name == "config.json")
        if config is None and (side := next((side for side in beside if side.is_file()), None)):
            config = _load(side)
            self.notes.append(f"the quantization is read from {side.name}")
        if config is None:
            return _all_but_the_head(self._serving.a or self._dtype)
        config.expect(dict, "an object")
        return quantization.rule_of(config)

    def _scheme_of(self, module: str, is_head: bool) -> Scheme | None:
        names = [module]
        if self._nested:  # Checkpoints put the language model's name before or after "model".
            names += [f"language_model.{module}", module.replace("model.", "model.language_model.", 1)]
        return self._rule(tuple(names), is_head)

    def matmuls(self, degree: int, expert_parallel: bool) -> Iterator[_Matmul]:
        """Yield them in order. Modules that read one input are one matmul if they have one format."""
        if expert_parallel and not self.layers.experts:
            raise InvalidArgument("--expert-parallel needs a mixture of experts, and this model has none")
        shares = (self._share(part, degree) for part in self.layers.linears(degree, expert_parallel))
        for _, neighbours in groupby(shares, key=lambda share: share[0].name):
            parts = list(neighbours)
            for (a, b), alike in groupby(parts, key=lambda share: share[1:]):
                first, *others = fused = [part for part, *_ in alike]
                name = first.name
                if len(fused) < len(parts):
                    name = name[: name.rfind(".") + 1] + "+".join(part.module.rpartition(".")[2] for part in fused)
                yield _Matmul(name, first.n + sum(part.n for part in others), first.k, a, b, first.experts)

    def _share(self, part: Linear, degree: int) -> tuple[Linear, str, str]:
        """Return a module with the types of its operands, having checked that no scale is cut in two."""
        scheme = self._scheme(part.module, part.name == "lm_head") if part.quantized else None
        if scheme is None or (scheme.for_experts and self.layers.experts and not part.experts):
            return part, self._dtype, self._dtype
        weights, tokens = scheme.weights, self._serving.a or str(scheme.tokens or self._dtype)
        if scheme.tokens and not self._serving.a:
            self.notes.append(f"tokens are quantized as the config says; --a {self._dtype} plans for weights only")
        if degree == 1 or not part.split:
            return part, tokens, str(weights)
        if scheme.for_experts and part.experts:
            self.notes.append(f"a GPU's share of an expert is padded to whole groups of {weights.group}")
            padded = round_up(getattr(part, part.split), weights.group)
            return part._replace(n=padded) if part.split == "n" else part._replace(k=padded), tokens, str(weights)
        # With a group index, every GPU has all the groups' scales.
        size, unit = (part.n, weights.rows) if part.split == "n" else (part.k, weights.group * (not weights.indexed))
        if unit and size % unit:
            raise Indivisible(f"{part.name} would get {part.split}={size}, and a scale of {weights} serves {unit}")
        return part, tokens, str(weights)

    def alternatives(self) -> str:
        def fits(degree: int, expert_parallel: bool) -> bool:
            try:
                return all(self.matmuls(degree, expert_parallel))
            except Indivisible:
                return False

        serving = self._serving
        degrees = [x for x in range(1, _LARGEST_SUGGESTED_DEGREE + 1) if fits(x, serving.expert_parallel)]
        whole_experts = self.layers.experts and not serving.expert_parallel and fits(serving.degree, True)
        return f"Choose from: {', '.join(map(str, degrees))}" + "; or add --expert-parallel" * bool(whole_experts)
