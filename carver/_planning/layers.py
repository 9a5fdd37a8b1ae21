"""The linear modules of a transformer, and the share of each that one GPU gets."""

import re
from collections.abc import Iterator
from math import lcm
from typing import Literal, NamedTuple

from carver._files import plain_key
from carver._json import Node
from carver._planning import families
from carver._rounding import round_up
from carver.errors import Unsupported
from carver.problem import _LARGEST_EXTENT, _MOST_EXPERTS

_MOST_LAYERS = 1024
_VOCABULARY_UNIT = 64  # vLLM pads a vocabulary to this before it divides it.
# Other names of a key, in the order in which they are tried.
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model", "n_embed", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "moe_k", "moe_topk"),
    "num_shared_experts": ("n_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "first_k_dense_replace": ("moe_layer_start_index", "num_dense_layers"),
}
_OTHER_LAYERS = re.compile(
    "is_encoder_decoder|mamba|ssm_|state_size|hybrid_|block_configs|block_types|conv_l_cache|linear_attn_config"
    "|per_layer_(config|input)|global_head_dim|kv_shared_layers|cross_attention_layers|zero_expert"
)


class Linear(NamedTuple):
    """One GPU's share of a module. Neighbours with one name and one format are multiplied together."""

    name: str
    module: str
    n: int
    k: int
    split: Literal["n", "k", ""] = ""
    experts: int = 0
    quantized: bool = True  # Routers are not.


class Indivisible(Unsupported):
    """Tensor parallelism of some degree cannot split a model."""


class Transformer:
    def __init__(self, config: Node) -> None:
        """Read the config of a language model. A multimodal one keeps that inside its own."""
        self.notes: list[str] = []
        self._root = config
        while key := next((x for x in ("text_config", "llm_config", "language_config") if config[x].value), None):
            config = config[key]
        if config is not self._root:
            self.notes.append("only the language model is planned")
        self.config = config
        self.kind = config["model_type"].expect(str, "a name") or ""
        self._refuse_other_layers()
        self.family = families.FAMILIES.get(self.kind.lower()) or self._guess_family()
        self.hidden, self.heads = self._size("hidden_size"), self._size("num_attention_heads")
        self.depth = self._size("num_hidden_layers", most=_MOST_LAYERS)
        self.experts = self._size("num_experts", 0, most=_MOST_EXPERTS)
        self.experts *= self.experts > 1
        self.experts_per_token = self._size("num_experts_per_tok", most=self.experts) if self.experts else 0

    def _refuse_other_layers(self) -> None:
        config, remedy = self.config, "; list its matmuls in a file for --shapes"
        counted = any(config[key].value is not None for key in ("num_experts", *_SYNONYMS["num_experts"]))
        for node in config.members():
            key, value = plain_key(str(node.key)), node.value
            mixes = isinstance(value, dict) and any("expert" in inner for inner in value) and "quant" not in key
            mixes = mixes or ("expert" in key and type(value) is int and value > 1 and not counted)
            if value and (_OTHER_LAYERS.search(key) or mixes):
                raise Unsupported(f"{node.place}: {node.key} means layers that carver cannot derive{remedy}")
        for kind in config["layer_types"].elements():
            is_linear = kind.value == "linear_attention"
            if not config["linear_num_key_heads"].value if is_linear else "attention" not in str(kind.value):
                raise Unsupported(f"{kind.place}: carver cannot derive a layer of the type {kind.value!r}{remedy}")

    def _guess_family(self) -> families.Family:
        activation = str(self.config["hidden_act"].value).lower()
        gated = activation in ("silu", "swish") or "glu" in activation or "rms_norm_eps" in self.config
        gated = gated or not any(x in self.config for x in ("hidden_act", "n_embd", "activation_function"))
        self.notes.append(
            f"{f'the model_type {self.kind!r} is new to carver' if self.kind else 'there is no model_type'}, so a "
            f"layer is taken to be attention and an MLP with {'a' if gated else 'no'} gate; check the shapes"
        )
        return families.GATED if gated else families.GPT2 if "n_embd" in self.config else families.UNGATED

    def _size(self, key: str, default: int | None = None, most: int = _LARGEST_EXTENT) -> int:
        """Return a count by any of its names. One that has a default may be 0, which then stands for the default."""
        names = (key, *_SYNONYMS.get(key, ()))
        nodes = [self.config[name] for name in names] + [self._root[key]] * (key == "vocab_size")
        if (node := next((node for node in nodes if node.value is not None), None)) is not None:
            return count(node, int(default is None), most) or default or 0
        if (value := self.family.defaults.get(key, default)) is None:
            lacking = f"the config has no {' or '.join(names)}"
            raise self.config.error(lacking + "; is it the config.json of a transformer?" * (key == "hidden_size"))
        if default is None and self.config is self._root:  # Only a nested config is saved without its defaults.
            self.notes.append(f"the config has no {key}, so it is taken to be {value}, the default of {self.kind}")
        return value

    def linears(self, degree: int, expert_parallel: bool) -> Iterator[Linear]:
        """Yield the modules in the order in which they run."""
        kinds = [kind.value for kind in self.config["layer_types"].elements()]
        interval = self._size("full_attention_interval", 1)
        for index in range(self.depth):
            is_linear = kinds[index] == "linear_attention" if index < len(kinds) else (index + 1) % interval
            latent = self._size("kv_lora_rank", 0)
            attention = self._delta_net if is_linear else self._latent_attention if latent else self._attention
            parts = [*attention(degree)]
            parts += self._mixture(degree, expert_parallel) if self._is_sparse(index) else self._dense_mlp(degree)
            yield from (part._replace(module=f"{self.family.layers}.{index}.{part.module}") for part in parts)
        if self.family.head and (words := self._size("vocab_size", 0)):
            padded = round_up(words, lcm(_VOCABULARY_UNIT, degree)) if words % degree else words
            width = self._size("word_embed_proj_dim", self.hidden)
            yield Linear("lm_head", self.family.head, padded // degree, width, "n")

    def _attention(self, degree: int) -> Iterator[Linear]:
        config, family = self.config, self.family
        shared = config["multi_query"].value if "multi_query" in config else family.defaults.get("multi_query")
        if config["new_decoder_architecture"].value:
            pairs = self._size("num_kv_heads", self.heads)
        else:
            pairs = 1 if shared else self._size("num_key_value_heads", self.heads)
        if self.heads % pairs:
            raise config.error(f"{self.heads} attention heads cannot share {pairs} key-value heads evenly")
        width = self._size("head_dim", max(1, self.hidden // self.heads))
        heads, value_width = _share(self.heads, degree, "attention heads"), self._size("v_head_dim", width)
        # With fewer key-value heads than GPUs, each GPU has a copy of one.
        pairs = 1 if degree % pairs == 0 else _share(pairs, degree, "key-value heads")
        widths = (heads * width * (1 + family.gated_attention), pairs * width, pairs * value_width)
        for module, n in zip(family.qkv, widths, strict=True):
            yield Linear("qkv_proj", f"{family.attention}.{module}", n, self.hidden, "n")
        yield Linear("o_proj", family.out, self.hidden, heads * value_width, "k")

    def _latent_attention(self, degree: int) -> Iterator[Linear]:
        """Every GPU computes the whole latent vectors, and expands them for its own heads."""
        heads, hidden = _share(self.heads, degree, "attention heads"), self.hidden
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim", 0)
        latent, query = self._size("kv_lora_rank"), self._size("q_lora_rank", 0)
        value = self._size("v_head_dim", hidden // self.heads)
        if query:
            yield Linear("qkv_a_proj", "self_attn.q_a_proj", query, hidden)
        else:
            yield Linear("q_proj", "self_attn.q_proj", heads * (plain + rotary), hidden, "n")
        yield Linear("qkv_a_proj" if query else "kv_a_proj", "self_attn.kv_a_proj_with_mqa", latent + rotary, hidden)
        if query:
            yield Linear("q_b_proj", "self_attn.q_b_proj", heads * (plain + rotary), query, "n")
        yield Linear("kv_b_proj", "self_attn.kv_b_proj", heads * (plain + value), latent, "n")
        if indexers := self._size("index_n_heads", 0):
            width = self._size("index_head_dim")
            yield Linear("indexer.wq_b", "self_attn.indexer.wq_b", indexers * width, query or hidden)
            yield Linear("indexer.wk", "self_attn.indexer.wk", width, hidden)
            yield Linear("indexer.weights_proj", "self_attn.indexer.weights_proj", indexers, hidden, quantized=False)
        yield Linear("o_proj", "self_attn.o_proj", hidden, heads * value, "k")

    def _delta_net(self, degree: int) -> Iterator[Linear]:
        heads = _share(self._size("linear_num_value_heads"), degree, "value heads of linear attention")
        keys = _share(self._size("linear_num_key_heads"), degree, "key heads of linear attention")
        keys, values = keys * self._size("linear_key_head_dim"), heads * self._size("linear_value_head_dim")
        modules = ("qkvz", "qkvz", "ba", "ba") if self.kind == "qwen3_next" else ("qkv", "z", "b", "a")
        widths = (2 * keys + values, values, heads, heads)
        for name, module, n in zip(("qkvz", "qkvz", "ba", "ba"), modules, widths, strict=True):
            yield Linear(f"in_proj_{name}", f"linear_attn.in_proj_{module}", n, self.hidden, "n", 0, name == "qkvz")
        yield Linear("out_proj", "linear_attn.out_proj", self.hidden, values, "k")

    def _is_sparse(self, index: int) -> bool:
        config = self.config
        if not self.experts:
            return False
        if config["moe_layers"].expect(list, "a list of layers") is not None:
            return index in config["moe_layers"].value
        for key in ("mlp_layer_types", "moe_layer_freq"):
            if isinstance(kinds := config[key].value, list) and index < len(kinds):
                return kinds[index] not in ("dense", 0)
        if index in (config["mlp_only_layers"].expect(list, "a list of layers") or ()):
            return False
        steps = (
            self._size(key, 1) for key in ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
        )
        last = config["moe_layer_end_index"].value
        is_within = self._size("first_k_dense_replace", 0) <= index and not (type(last) is int and 0 <= last < index)
        return is_within and index % self._size("moe_layer_freq", 1) == 0 and all((index + 1) % x == 0 for x in steps)

    def _dense_mlp(self, degree: int) -> Iterator[Linear]:
        usual = None if len(self.family.mlp) == 3 else self._size("expansion_ratio", 4) * self.hidden
        inner = self._size("intermediate_size_mlp", 0) or self._size("intermediate_size", usual)
        yield from self._mlp("", self.family.mlp, inner, degree)

    def _mixture(self, degree: int, expert_parallel: bool) -> Iterator[Linear]:
        family, block = self.family, self.family.mixture
        inner = self._size("moe_intermediate_size", 0) or self._size("intermediate_size")
        yield Linear("router", f"{block}.{family.router}", self.experts, self.hidden, quantized=False)
        experts = _share(self.experts, degree, "experts") if expert_parallel else self.experts
        modules = tuple(f"{block}.{name}" for name in family.expert)
        for part in self._mlp("experts.", modules, inner, 1 if expert_parallel else degree):
            yield part._replace(experts=experts)
        if shared := self._size("shared_expert_intermediate_size", inner * self._size("num_shared_experts", 0)):
            modules = tuple(f"{block}.{family.shared}.{name}_proj" for name in ("gate", "up", "down"))
            yield from self._mlp("shared.", modules, shared, degree)
            if family.gated_shared:
                yield Linear("shared.gate", f"{block}.shared_expert_gate", 1, self.hidden, quantized=False)

    def _mlp(self, prefix: str, modules: tuple[str, ...], inner: int, degree: int) -> Iterator[Linear]:
        *ups, down = modules
        inner = _share(inner, degree, f"input features of {prefix}down_proj")
        for module in ups:
            name = "gate_up_proj" if len(ups) == 2 else "up_proj"
            yield Linear(prefix + name, module, inner, self.hidden, "n" if degree > 1 else "")
        yield Linear(f"{prefix}down_proj", down, self.hidden, inner, "k" if degree > 1 else "")


def _share(total: int, degree: int, what: str) -> int:
    if total % degree:
        raise Indivisible(f"the {total} {what} do not divide among {degree} GPUs")
    return total // degree


def count(node: Node, least: int = 1, most: int = _LARGEST_EXTENT) -> int:
    """Return a whole number of a config, also if it was saved as 4096.0 or in quotes."""
    value = node.value
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,10}", value.strip()):
        value = int(value)
    if type(value) not in (int, float) or not least <= value <= most or value % 1:
        raise node.unlike(f"an integer from {least} to {most}")
    return int(value)
