"""Integers under 32 bits wrap in TIR and in NumPy. C computes with them as `int`, where they do not."""

import shutil

import forms
import numpy as np
import pytest
import tvm
from tvm import te, tirx

from carver._api import resolve_target
from carver.schedules.codegen import for_codegen

# Each takes the stored integer, and a function that gives a number its type.
EXPRESSIONS = {
    "sign by shifts": ("int8", lambda q, c: q << c(4) >> c(4)),
    "field by shifts": ("uint8", lambda q, c: q << c(3) >> c(5)),
    "field of a short": ("int16", lambda q, c: q << c(9) >> c(12)),
    "sign by products": ("int8", lambda q, c: q * c(16) // c(16)),
    "inverted": ("uint8", lambda q, c: ~q >> c(4)),
    "sum": ("uint8", lambda q, c: (q + c(200)) >> c(4)),
    "difference": ("uint16", lambda q, c: (c(3) - q) >> c(12)),
    "square": ("uint16", lambda q, c: q * q >> c(12)),
    "remainder": ("int8", lambda q, c: (q - c(100)) % c(7)),
    "negated truth": ("int8", lambda q, c: ~(q > c(5))),
}


def weights(name):
    dtype, expression = EXPRESSIONS[name]
    array = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (24, 64), dtype, endpoint=True)
    (q,) = forms.placeholders(Q=array)
    tensor = te.compute(array.shape, lambda *i: expression(q[i], lambda x: tirx.const(x, dtype)).astype("float32"))
    halves = te.compute(array.shape, lambda *i: tensor[i].astype("float16"))
    return forms.Weights([q], [array], halves, expression(array, np.dtype(dtype).type).astype(float))


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_weights_wrap(check, name, repack):
    check(forms.matmul(5, weights(name)), repack=repack)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_they_wrap_in_the_c_that_tvm_prints(tmp_path):
    """The emulator runs TIR, and so cannot show this. CUDA's generator prints arithmetic as C's does."""
    cases, functions = list(map(weights, EXPRESSIONS)), {}
    for i, case in enumerate(cases):
        func = te.create_prim_func([*case.placeholders, *case.tensor.op.input_tensors])
        functions[f"f{i}"] = for_codegen(func, resolve_target("h100")).with_attr("global_symbol", f"f{i}")
    tvm.compile(tvm.IRModule(functions), "c").export_library(str(tmp_path / "c.so"))
    library = tvm.runtime.load_module(str(tmp_path / "c.so"))
    for i, (name, case) in enumerate(zip(EXPRESSIONS, cases, strict=True)):
        library[f"f{i}"](case.arrays[0], out := np.empty(case.values.shape, "float32"))
        np.testing.assert_array_equal(out, case.values, err_msg=name)
