"""The tuner's own inputs pass right kernels and catch wrong ones, whatever the format."""

import json

import chain_forms
import forms
import numpy as np
import pytest
import tvm
from operands import Symbolic
from shape_forms import batched
from tuning_fakes import scheduled
from tvm import te
from workloads import FORMS

from carver import _api
from carver._tuning import reference
from carver._tuning.bench import Bench, EmulatedBench
from carver._tuning.cases import Array, to_plain

H100 = _api.resolve_target("h100")
SHAPE = (5, 24, 256)


def case_of(func, constants=(), count=4):
    return reference.case_of(_api.match_for(func, H100, constants, False), count)


def arrays_of(case):
    return [array.memory().reshape(array.shape) for array in case.arguments]


@pytest.mark.parametrize(
    "make",
    [
        lambda: FORMS["GPTQ, group index"](*SHAPE),
        lambda: FORMS["BitBLAS NF4"](*SHAPE),
        lambda: FORMS["MXFP4 x f16"](*SHAPE),
        lambda: FORMS["W8A8"](*SHAPE),
        lambda: FORMS["dense experts, bounds"](Symbolic(5), 24, 64),
        lambda: batched((Symbolic(2),), (Symbolic(2),), 5, 24, 64),
        lambda: forms.matmul((2, 3), forms.awq(24, 128), symbolic=True, epilogue=True),
    ],
    ids=["group index", "table", "e8m0", "int8", "experts", "batch", "epilogue"],
)
def test_the_reference_agrees_with_tvms_build_for_the_cpu(make):
    case = case_of(func := make().func, count=9)
    tensors = list(map(tvm.runtime.tensor, arrays_of(case)))
    tvm.compile(func, "llvm")(*tensors)
    (expected,), result = case.expected, tensors[-1].numpy().ravel()
    assert expected.fault(result) is None
    assert len(expected.values) > 0.9 * result.size
    assert len(np.unique(expected.values)) > 40
    assert "wrong" in expected.fault(np.roll(result, 1))


@pytest.mark.parametrize("name", ["MLC q4f16_1", "A-group, declared strides"])
def test_a_bench_passes_a_kernel_and_catches_a_missing_term_and_an_unwritten_output(name):
    form = FORMS[name](*SHAPE)
    case, candidate = case_of(form.func, form.constants), scheduled(form.func, form.constants)

    def check(change):
        class Faulty(EmulatedBench):
            def _load(self, record):
                run = super()._load(record)
                return (lambda *arrays: change(run, *arrays)) if record is candidate["main"] else run

        bench = Faulty()
        bench.prepare(tvm.ir.save_json(form.func), json.loads(json.dumps([to_plain(case)])))
        return bench.check(0, candidate)

    def drop_a_term(run, a, *others):
        a[:, 100] = 0
        run(a, *others)

    assert check(lambda run, *arrays: run(*arrays)) is None
    assert "are wrong" in check(drop_a_term)
    assert "are wrong" in check(lambda run, *arrays: None)


def test_a_large_output_is_sampled_in_every_tile_and_must_be_written_whole():
    case = case_of(forms.matmul(4096, forms.dense(2304, 8)).func)
    (a, b, _), (expected,) = arrays_of(case), case.expected
    rows, columns = np.divmod(expected.offsets, 2304)
    assert len(np.unique(rows // 16 * 1000 + columns // 16)) == 4096 // 16 * 2304 // 16
    result = (a.astype(np.float32) @ b.astype(np.float32).T).ravel()
    assert expected.fault(result) is None
    result[np.setdiff1d(np.arange(2304 * 16, 2304 * 32), expected.offsets)[0]] = np.nan
    assert expected.fault(result) == "1 outputs are NaN or were not written"


def test_a_single_term_is_not_left_to_be_zero():
    a, b, _ = arrays_of(case := case_of(forms.matmul(1, forms.dense(1, 1)).func))
    assert case.expected[0].values.tolist() == [a.item() * b.item()] != [0]


def test_4_bit_floats_reach_the_device_with_the_first_in_the_low_nibble(monkeypatch):
    monkeypatch.setattr(tvm, "cuda", tvm.cpu)
    pattern = np.array([0.5, 1, 6, -2], forms.numpy_type("float4_e2m1fn"))  # the codes 1, 2, 7 and 12
    tensor = Bench()._upload(Array(shape=[2, 4], strides=[4, 1], pattern=pattern))
    assert tensor.view._create_view([4], "uint8").numpy().tolist() == [0x21, 0xC7] * 2


def test_a_chain():
    inputs, outputs, numpy_form = chain_forms.gathered_and_masked(3)
    case = case_of(te.create_prim_func([*inputs, *outputs]))
    for expected, result in zip(case.expected, numpy_form(*arrays_of(case)[:4]), strict=True):
        assert expected.fault(result := result.astype(float).ravel()) is None
        assert "wrong" in expected.fault(result + 0.1)
