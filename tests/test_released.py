"""What users stored with a release still serves.

released.json is what commit 46f1720 gave: each case's first hint, and a checksum of each array of weights. Add a file
for a later release, and never write this one again.
"""

import json
import zlib
from functools import partial
from operator import is_
from pathlib import Path

import gguf_forms
import numpy as np
import other_forms
import pytest
from forms import Case, field, placeholders
from graphs import machine_for, module_of, scheduled, tensors
from other_forms import CODES, NIBBLES, SCALES, A, K, M, N, f16, f32, linear, nibble
from tvm import relax, te
from workloads import FORMS, TYPICAL

import carver
from carver import _api
from carver.analysis.match import match
from carver.schedules import program, repack

RELEASED = json.loads((Path(__file__).parent / "released.json").read_text())


def divided(column):
    def weight(q, s, j, r):
        return f16(f32(nibble(q, j, r) - 8) / s[j, column(r)])

    return linear(
        weight, (CODES - 8) / SCALES[:, column(np.arange(K))].reshape(len(CODES), -1), Q=NIBBLES, S=f32(SCALES)
    )


CASES = {
    **{name: partial(FORMS[name], 16, 48, 256) for name in (*TYPICAL, "GPTQ, group index", "BitBLAS NF4")},
    **{name: partial(FORMS[name], 16, 128, 256) for name in ("NVFP4 x NVFP4", "fp8 x int4 in groups")},
    "divided by groups": partial(divided, lambda r: r // 32),
    "divided by channels": partial(divided, lambda r: 0),
    "IQ4_NL": partial(gguf_forms.iq4_nl, M, N, K, out="float32"),
    "3 bits, group index": other_forms.three_bits_with_activation_order,
    "Q5_0": partial(gguf_forms.q5_0, M, N, K, rounded=False, out="float32"),
}


def checksums(arrays):
    return [zlib.crc32(repr((x.shape, x.dtype.name)).encode() + x.tobytes()) for x in arrays]


def sum_of(*cases):
    """Return a graph that adds these products of A, and its weights."""

    def body(builder, x, *weights):
        weights, results = iter(weights), []
        for i, case in enumerate(cases):
            callee = builder.add_func(case.func.without_attr("global_symbol"), f"layer{i}")
            arguments = [x, *(next(weights) for _ in case.inputs[1:])]
            results.append(builder.emit(relax.call_tir(callee, arguments, relax.TensorType(case.expected.shape))))
        return builder.emit(relax.Tuple(results))

    arrays = [array for case in cases for array in case.inputs[1:]]
    return module_of(body, [A], arrays), arrays


def checksums_of_repack(case, target):
    row, found = _api.resolve_target(target), match(case.func).with_constants(case.constants)
    if (plan := program._repack(found, carver.hints(found.problem, target, top=1), row)) is None:
        return None
    arrays = dict(zip(case.func.params, case.inputs, strict=False))
    return checksums(repack.on_host(plan, {source: arrays[source] for source in plan.sources}))


def mixed_model():
    """The release repacked only the second layer's weights."""
    cases = [CASES[name]() for name in ("3 bits, group index", "divided by groups", "Q5_0", "Q5_0")]
    return cases, *sum_of(*cases)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_hint_is_valid_and_a_repack_has_the_same_bytes(name):
    case = CASES[name]()
    for target, record in RELEASED["cases"][name].items():
        hint, row = carver.Hint.from_dict(record["hint"]), _api.resolve_target(target)
        _api.require_valid(_api.match_for(case.func, row, case.constants, False, hint).problem, hint, row)
        if record["repack"]:
            assert checksums_of_repack(case, target) == record["repack"], target


def test_a_hint_for_weights_that_were_computed_still_runs():
    case, record = CASES[name := "3 bits, group index"](), RELEASED["cases"][name]["a100"]
    kernel = carver.compile(case.func, "a100", constants=case.constants, hint=carver.Hint.from_dict(record["hint"]))
    kernel.emulate(*case.inputs, out := case.poisoned())
    case.check(out)


def test_stored_weights_are_upgraded():
    cases, source, arrays = mixed_model()
    machine = machine_for(scheduled(source, "a100"), "a100")
    today = list(machine["main_transform_params"](tensors(arrays)))
    stored = [*tensors(arrays[:3]), *today[6:9], *tensors(arrays[5:])]
    assert checksums(x.numpy() for x in stored) == RELEASED["mixed model"]

    upgraded = carver.relax.upgrade_params(source, "a100", stored)
    assert checksums(x.numpy() for x in upgraded) == checksums(x.numpy() for x in today)
    for case, result in zip(cases, machine["main"](*tensors([A]), *upgraded), strict=True):
        case.check(result.numpy())
    on_host = carver.relax.upgrade_params(source, "a100", [x.numpy() for x in stored])
    assert checksums(on_host) == checksums(x.numpy() for x in today)
    assert all(map(is_, carver.relax.upgrade_params(source, "a100", on_host), on_host))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stored": [NIBBLES]}, "the 1 stored weights are not those of 'main' on a100"),
        ({"stored": "weights.bin"}, "stored must be a list"),
        ({"stored": [], "name": "mian"}, "unknown function with weights 'mian'.*'main'"),
    ],
)
def test_what_cannot_be_upgraded_is_refused(options, message):
    with pytest.raises(carver.InvalidArgument, match=message):
        carver.relax.upgrade_params(sum_of(CASES["Q5_0"]())[0], "a100", **options)


def test_weights_that_look_the_same_when_repacked_are_refused():
    words = np.zeros((K // 8, 2 * K), np.uint32)
    (a, q), r = placeholders(A=A, Q=words), te.reduce_axis((0, K))
    out = te.compute((M, 2 * K), lambda i, j: te.sum(f32(a[i, r]) * f32(f16(field(q[r // 8, j], r % 8))), r))
    source, _ = sum_of(Case(te.create_prim_func([a, q, out]), [A, words], np.zeros((M, 2 * K))))
    with pytest.raises(carver.InvalidArgument, match="may or may not have been repacked"):
        carver.relax.upgrade_params(source, "a100", [words])
