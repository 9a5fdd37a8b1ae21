"""From the tensors that other libraries store for a layer to those of a built-in format. No value is rounded."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from carver._files import plain_key
from carver._json import Node
from carver._planning import quantization
from carver._rounding import ceil_div
from carver.errors import InvalidArgument, Unsupported
from carver.formats import E4M3, E5M2, E8M0, FP4, _Storage
from carver.torch import _bits
from carver.torch._formats import FLOATS, Builtin, builtin, expect

# A layer that has one of these is quantized.
SIGNS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that has each of its eight columns
_SCALES = FLOATS[:3]

Converted = tuple[_Storage, dict[str, Tensor]]


class Source(NamedTuple):
    """One layer of a checkpoint."""

    tensors: Mapping[str, Tensor]
    prefix: str
    n: int
    k: int
    taken: set[str]  # the names that were read, without the prefix

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str) -> Tensor:
        if not self.has(name):
            raise InvalidArgument(f"the checkpoint lacks its {name}")
        self.taken.add(name)
        return self.tensors[self.prefix + name].detach().cpu()

    def expect(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        return expect(name, self.take(name), shape, *dtypes)

    def groups(self, storage: _Storage) -> int:
        return ceil_div(self.k, storage.group or self.k)


class Method:
    """A quantization config."""

    def __init__(self, config: Node) -> None:
        self._config = config
        self._rule = _without_options(quantization.rule_of, config)
        named = plain_key(config["quant_method"].value or "").removesuffix("_marlin")
        signs = {"config_groups": "compressed_tensors", "w_bit": "awq", "desc_act": "gptq"}
        self.name = named or next((method for key, method in signs.items() if key in config), "")
        if self.name not in _READERS:
            raise Unsupported(f"{config.place}: carver.torch reads {', '.join(_READERS)}, and this is {self.name!r}")
        layout = next((config[key] for key in ("checkpoint_format", "format", "version") if config[key].value), None)
        self._layout, known = plain_key(str(layout.value)) if layout else "", _LAYOUTS.get(self.name)
        if layout and known and self._layout not in known:
            raise Unsupported(f"{layout.place}: {layout.key} is {layout.value!r}, and carver reads {', '.join(known)}")
        for key in ("is_marlin_format", "transform_config", "rotation"):
            if config[key].value:
                raise Unsupported(f"{config[key].place}: carver reads no checkpoint with {key}; save it without")

    def convert(self, source: Source, kind: str) -> tuple[Builtin, dict[str, Tensor]]:
        """`kind` is the name of the layer's class."""
        names = source.prefix.removesuffix("."), kind
        as_head = names[0].endswith("lm_head") and _without_options(self._rule, names, True)
        if not (scheme := as_head or _without_options(self._rule, names, False)):
            raise InvalidArgument("its tensors are quantized, and the config says that it is not")
        if kind == "Conv1D" and self.name not in ("gptq", "awq"):
            raise Unsupported(f"{self.name} has no layout for a Conv1D")
        storage, tensors = _READERS[self.name](self, source, scheme.weights)
        return builtin(storage), tensors

    def _gptq(self, source: Source, storage: _Storage) -> Converted:
        """Codes are a stream of bits down each column of qweight, and zero points along each row of qzeros."""
        n, k, bits, groups = source.n, source.k, storage.bits, source.groups(storage)
        if bits not in (2, 3, 4, 8):
            raise Unsupported(f"GPTQ has 2, 3, 4 or 8 bits, and the config says {bits}")
        words = source.expect("qweight", (ceil_div(k * bits, 32), n), torch.int32)
        packed = source.expect("qzeros", (groups, ceil_div(n * bits, 32)), torch.int32)
        # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so that a 0 borrows.
        less = int(self._layout != "gptq_v2")
        if less and bits != 3 and "gptqmodel" in str(self._config["meta"]["quantizer"].value).lower():
            packed, less = packed + sum(1 << shift for shift in range(0, 32, bits)), 0
        zeros = _bits.unpack(packed, bits, n) + less & (1 << bits) - 1
        scales = source.expect("scales", (groups, n), *_SCALES)
        return _integers(source, storage, _bits.from_words(words.T, bits, k), scales.T, zeros.T, "g_idx")

    def _awq(self, source: Source, storage: _Storage) -> Converted:
        n, groups = source.n, source.groups(storage)
        if storage.bits != 4 or n % 8:
            raise Unsupported(f"AWQ has 4 bits and outputs in eights, got {storage.bits} bits and {n} outputs")

        def columns(name: str, rows: int) -> Tensor:
            nibbles = _bits.unpack(source.expect(name, (rows, n // 8), torch.int32), 4, n)
            return nibbles.view(rows, -1, 8)[..., _AWQ_PLACES].view(rows, n).T

        codes, scales = _bits.pack(columns("qweight", source.k), 4), source.expect("scales", (groups, n), *_SCALES)
        return _integers(source, storage, codes, scales.T, columns("qzeros", groups), "g_idx")

    def _compressed_tensors(self, source: Source, storage: _Storage) -> Converted:
        """Its integers are signed, and packed ones have half their range added."""
        n, k, bits, half = source.n, source.k, storage.bits, 1 << storage.bits - 1
        if source.has("weight_shape") and (shape := source.take("weight_shape").tolist()) != [n, k]:
            raise InvalidArgument(f"weight_shape is {shape}, and the layer's is {[n, k]}")
        if "int" not in storage.element:
            return _floats(source, storage, "weight_scale")
        if source.has("weight_packed"):
            words = source.take("weight_packed")
            dense = _is_dense("weight_packed", words, n, k, bits)
            codes = _bits.from_words(words, bits, k, dense=dense)
        else:
            codes = _bits.pack(_offset("weight", source.expect("weight", (n, k), torch.int8), bits), bits)
        scales = _by_rows(source, storage, "weight_scale", source.take("weight_scale"), *_SCALES)
        zeros = torch.full(scales.shape, half, dtype=torch.uint8, device="cpu")
        if storage.zero or source.has("weight_zero_point"):
            if (stored := source.take(name := "weight_zero_point")).dtype == torch.int32 and stored.dim() == 2:
                zeros = _bits.unpack(stored.T, bits, n, dense=_is_dense(name, stored.T, scales.shape[1], n, bits)).T
            else:
                zeros = _offset(name, _by_rows(source, storage, name, stored, torch.int8), bits)
        return _integers(source, replace(storage, rows=1), codes, scales, zeros, "weight_g_idx")

    def _fp8(self, source: Source, storage: _Storage) -> Converted:
        """Whatever its name says, weight_scale_inv multiplies."""
        has_blocks = storage.group or source.has("weight_scale_inv")
        return _floats(source, storage, "weight_scale_inv" if has_blocks else "weight_scale")


def _integers(source: Source, storage: _Storage, codes: Tensor, scales: Tensor, zeros: Tensor, index: str) -> Converted:
    """Take unsigned codes. Zero points and an index that say nothing are dropped, which makes the kernel faster."""
    tensors, bits, group = {"codes": codes, "scales": scales, "zeros": zeros}, storage.bits, storage.group or source.k
    if source.has(index) or (storage.indexed and group < source.k):
        groups = source.expect(index, (source.k,), torch.int32, torch.int64)
        if not torch.equal(groups.long(), torch.arange(source.k, device="cpu") // group):
            tensors["groups"] = groups.clamp(-1, source.k).int()
    if (zeros == 1 << bits - 1).all():
        tensors["codes"] = _bits.flip_signs(codes, bits)
        del tensors["zeros"]
    zero, indexed = "zeros" in tensors, "groups" in tensors
    return _Storage(
        element=f"int{bits}", group=group * (group < source.k or indexed), zero=zero, indexed=indexed
    ), tensors


def _floats(source: Source, storage: _Storage, name: str) -> Converted:
    n, k, scales = source.n, source.k, source.take(name)
    if storage.element == FP4:
        tensors = {"codes": source.expect("weight_packed", (n, ceil_div(k, 2)), torch.uint8)}
    else:
        codes = source.expect("weight", (n, k), torch.float8_e4m3fn, torch.float8_e5m2)
        storage = replace(storage, element=E4M3 if codes.dtype == torch.float8_e4m3fn else E5M2)
        tensors = {"codes": codes.view(torch.uint8)}
    if source.has(zero := "weight_zero_point") and source.take(zero).float().any():
        raise Unsupported(f"{zero} is not zero, and floats have no zero points")
    dtypes: tuple[torch.dtype, ...]
    if storage.scale == E4M3:
        if (divisor := source.take("weight_global_scale")).numel() != 1:
            raise InvalidArgument(f"weight_global_scale must be one number, and its shape is {list(divisor.shape)}")
        divisor = expect("weight_global_scale", divisor.reshape(1), (1,), *FLOATS)
        tensors["factor"], dtypes = 1 / divisor.float(), (torch.float8_e4m3fn,)
    elif storage.element == FP4 or (storage.group and scales.itemsize == 1):
        scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
        storage, dtypes = replace(storage, scale=E8M0), (torch.uint8,)
    else:  # Powers of two may be stored as floats too.
        storage, dtypes = replace(storage, scale="float32" if storage.group else None), _SCALES
    return storage, tensors | {"scales": _by_blocks(source, storage, name, scales, *dtypes)}


def _by_blocks(source: Source, storage: _Storage, name: str, values: Tensor, *dtypes: torch.dtype) -> Tensor:
    """One value for a whole tensor becomes one for each row."""
    if not storage.group and (values.numel() == 1 or values.shape == (source.n,)):
        values = values.reshape(-1, 1).expand(source.n, 1)
    return expect(name, values, (ceil_div(source.n, storage.rows), source.groups(storage)), *dtypes)


def _by_rows(source: Source, storage: _Storage, name: str, values: Tensor, *dtypes: torch.dtype) -> Tensor:
    return _by_blocks(source, storage, name, values, *dtypes).repeat_interleave(storage.rows, 0)[: source.n]


def _offset(name: str, values: Tensor, bits: int) -> Tensor:
    half = 1 << bits - 1
    if not -half <= int(values.min()) <= int(values.max()) < half:
        raise InvalidArgument(f"{name} has a number outside {-half} to {half - 1}, and the config says {bits} bits")
    return values.view(torch.uint8) + half


def _is_dense(name: str, words: Tensor, rows: int, count: int, bits: int) -> bool:
    """Older versions of compressed-tensors leave a word's spare bits unused."""
    widths = ceil_div(count * bits, 32), ceil_div(count, 32 // bits)
    dense = widths[0] == widths[1] or words.shape != (rows, widths[1])
    expect(name, words, (rows, widths[not dense]), torch.int32)
    return dense


def _without_options(function: Callable[..., object], *arguments: object) -> Any:
    """The planner's remedy is an option of the command line."""
    try:
        return function(*arguments)
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(str(error).partition("; pass --")[0]) from None


_READERS = {
    "gptq": Method._gptq,
    "awq": Method._awq,
    "compressed_tensors": Method._compressed_tensors,
    "fp8": Method._fp8,
    "fbgemm_fp8": Method._fp8,
}
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
