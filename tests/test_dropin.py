"""The drop-in's hints. tests/tilelang compares its interface with the original's, and lowers kernels with them."""

import pickle
import random
import subprocess
import sys
from dataclasses import dataclass
from math import prod
from pathlib import Path

import forms
import numpy as np
import pytest
import tvm
from tvm import te, tirx
from workloads import FORMS

import carver
from carver import (
    ConvTemplate,
    ElementwiseTemplate,
    FlashAttentionTemplate,
    GEMVTemplate,
    GeneralReductionTemplate,
    MatmulTemplate,
)
from carver.roller import Edge, Hint, OutputNode, PrimFuncNode
from carver.utils import get_roller_hints_from_func, get_roller_hints_from_output_nodes

H100 = carver.CUDA("h100")
WITH_T_GEMM = ["a100", "rtx3090", "rtx4090", "h100", "h200", "b200", "rtx5090", "mi300x", "mi355x", "rx9070xt"]


def warps(hint):
    assert hint.use_tc and all(side % part == 0 for side, part in zip(hint.block, hint.warp, strict=True))
    return prod(hint.block) // prod(hint.warp)


def ring_bytes(hint, element_bytes=2):
    return sum(hint.block) * hint.rstep[0] * hint.pipeline_stage * element_bytes


def test_the_base_install_plans_every_template_and_loads_the_layer_only_when_asked():
    script = f"""
import sys, carver
assert "carver._dropin" not in sys.modules
from carver.roller.rasterization import NoRasterization
from carver.arch.driver.cuda_driver import get_num_sms
for target in {WITH_T_GEMM}:
    products = carver.MatmulTemplate(512, 512, 512), carver.ConvTemplate(1, 64, 8, 8, 64, 1, 1, 1, 0)
    for made in (*products, carver.FlashAttentionTemplate(1, 8, 64, 512, 512)):
        assert made.with_arch(target).recommend_hints()[0].use_tc, target
for other in (carver.GEMVTemplate(64, 64), carver.ElementwiseTemplate([9]), carver.GeneralReductionTemplate("R", [9])):
    assert other.with_arch(carver.CUDA("nvidia/geforce-rtx-4090")).recommend_hints()[0].thread
try:
    made.equivalent_function()
except carver.Unavailable as error:
    print(error)
"""
    result = subprocess.run(
        [sys.executable, "-S", "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert "tvm extra" in result.stdout, result.stderr


def test_a_matmuls_hints_are_the_policys():
    half = carver.Operand(dtype="float16")
    problem = carver.Problem(m=4096, n=6144, k=4096, a=half, b=half, out_dtype="float16")
    found = MatmulTemplate(4096, 6144, 4096).with_arch(H100).recommend_hints(5)
    assert [(*h.block, *h.rstep, h.pipeline_stage, 32 * warps(h), h.rasterization_plan.panel_width) for h in found] == [
        (h.block_m, h.block_n, h.block_k, h.stages, h.threads, h.raster)
        for h in carver.hints(problem, "h100", top=5, compiler="tilelang")
    ]
    assert Hint.from_dict(found[0].to_dict()).to_dict() == found[0].to_dict()


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "gfx942"])
def test_small_ragged_and_symbolic_shapes_get_a_matrix_instruction(target):
    arch = carver.arch.get_arch(target)
    shapes = [
        *((m, 4096, 4096) for m in (1, 2, 17, 48, 100, 1009, 4095, None)),
        (16, 50257, 768),
        (1000,) * 3,
        (64, 64, 8),
    ]
    for i, shape in enumerate(shapes):
        dtype, size = (("bfloat16", 2), ("float8_e4m3", 1), ("float16", 2))[i % 3]
        hints = MatmulTemplate(*shape, in_dtype=dtype, with_bias=bool(i % 2)).with_arch(arch).recommend_hints(3)
        assert len(hints) == 3
        assert all(warps(h) * arch.warp_size <= 1024 and ring_bytes(h, size) <= arch.smem_cap for h in hints)


@pytest.mark.parametrize(
    ("target", "given", "expected"),
    [
        ("h100", "float8_e4m3fn float32", "float8_e4m3fn float32"),
        ("mi300x", "float8_e4m3 float", "float8_e4m3fnuz float32"),
        ("a100", "float8_e5m2 float32", "float16 float32"),
        ("a100", "half float16", "float16 float16"),
        ("a100", "bfloat16 float16", "bfloat16 float32"),
        ("a100", "int4 int", "int8 int32"),
        ("rtx5090", "float4_e2m1fn float32", "float8_e4m3fn float32"),
    ],
)
def test_a_hint_names_the_types_that_the_instruction_takes(target, given, expected):
    dtype, total = given.split()
    for hint in MatmulTemplate(256, 256, 256, in_dtype=dtype, accum_dtype=total).with_arch(target).recommend_hints(40):
        assert f"{hint.intrin_info.in_dtype} {hint.intrin_info.out_dtype}" == expected
        assert hint.rstep[0] * tvm.DataType(dtype.replace("half", "float16")).bits % 256 == 0


def test_a_product_that_gets_threads_in_place_of_an_instruction_says_why(caplog):
    (hint,) = MatmulTemplate(256, 256, 256).with_arch("mi455x").recommend_hints(1)
    assert not hint.use_tc and "no matrix instruction for float16 x float16 on mi455x" in caplog.text
    assert not MatmulTemplate(256, 256, 256, accum_dtype="float64").with_arch(H100).recommend_hints(1)[0].use_tc


def test_a_tight_budget_still_offers_a_large_tile_with_fewer_stages():
    arch = carver.CUDA("a100")
    arch.smem_cap = 32 * 1024
    hints = MatmulTemplate(4096, 4096, 4096).with_arch(arch).recommend_hints(20)
    assert max(map(ring_bytes, hints)) <= 32 * 1024
    assert any(min(hint.block) >= 64 and prod(hint.block) >= 128 * 64 and hint.pipeline_stage == 2 for hint in hints)


def test_warpgroups_do_not_divide_a_narrow_tile_of_transposed_b():
    """tilelang's wgmma cannot describe 8 columns of a tile that is 16 wide."""
    hints = MatmulTemplate(256, 16, 1024, trans_B=False).with_arch(H100).recommend_hints(1000)
    assert {hint.warp[1] for hint in hints if hint.block[0] >= 64 and hint.block[1] == 16} == {16}


@pytest.mark.parametrize("channels", [16, 48, 96, 160, 256])
def test_a_step_of_a_convolution_stays_within_a_pixel(channels):
    hints = ConvTemplate(8, channels, 30, 30, 200, 3, 1, 1, 1).with_arch(H100).recommend_hints(10)
    assert len(set(map(repr, hints))) == 10
    assert all(warps(hint) and channels % hint.rstep[0] == 0 and ring_bytes(hint) <= H100.smem_cap for hint in hints)


def reduction(a, b, total="float32", combine=lambda x, y, r: te.sum(x * y, r), m=128):
    a, b, r = te.placeholder((m, 256), a, "A"), te.placeholder((128, 256), b, "B"), te.reduce_axis((0, 256))
    return te.create_prim_func(
        [a, b, te.compute((m, 128), lambda i, j: combine(a[i, r].astype(total), b[j, r].astype(total), r))]
    )


@pytest.mark.parametrize(
    ("func", "expected"),
    [
        (lambda: reduction("float16", "int8"), "float16"),
        (lambda: reduction("int8", "float16"), "float16"),
        (lambda: reduction("int8", "int8", "int32"), "int8"),
        (lambda: FORMS["AWQ"](16, 256, 256).func, "float16"),
        (lambda: FORMS["fp8 block-scaled"](16, 256, 256).func, "float8_e4m3fn"),
        (lambda: reduction("float16", "float32"), None),
        (lambda: reduction("int8", "uint8", "int32"), None),  # T.gemm has no such instruction.
        (lambda: reduction("float16", "float16", combine=lambda x, y, r: te.max(x + y, r)), None),
        (lambda: reduction("float16", "float16", m=1), None),
    ],
)
def test_a_function_gets_an_instruction_only_if_it_is_exact(func, expected):
    hint = get_roller_hints_from_func(tvm.IRModule({"main": func()}), H100)[0]
    assert (hint.use_tc and hint.intrin_info.in_dtype) == expected
    assert (get_roller_hints_from_func(func(), H100, tensorcore_only=True) is None) == (expected is None)


def test_the_policies_read_a_normalized_function_and_the_expected_sizes():
    func = reduction("float16", "float16", m=tirx.Var("m", "int32"))
    normalized, tags = carver.utils.get_tensorized_func_and_tags(
        func.with_attr("weight_transform_kind", 2), H100.target
    )
    (hint,) = carver.TensorCorePolicy.from_prim_func(normalized, H100, tags | {"opt_shapes": {"m": 9}}).emit_config(1)
    (static,) = MatmulTemplate(9, 128, 256, out_dtype="float32").with_arch(H100).recommend_hints(1)
    assert (hint.to_dict(), hint.intrin_info.smooth_b) == (static.to_dict(), True)
    (plain,) = carver.DefaultPolicy.from_prim_func(func, H100).emit_config(1)
    assert (plain.use_tc, len(plain.thread), len(plain.rstep)) == (None, 2, 1)


@pytest.mark.parametrize("target", ["h100", "rtx4090", "mi300x", "rx9070xt"])
@pytest.mark.parametrize("depth", [40, 64, 128, 256])
def test_attention_fits_the_fused_kernel(target, depth):
    template = FlashAttentionTemplate(2, 16, depth, 2000, 3000, is_causal=depth == 64).with_arch(target)
    for hints in template.recommend_hints(50):
        assert [node.name for node in hints] == ["MMA0", "MMA1"] and repr(pickle.loads(pickle.dumps(hints))) == repr(
            hints
        )
        (rows, keys), (width,), (_, output) = hints.block, hints.rstep, hints.values()
        assert (output.block, output.rstep, hints.warp[1]) == ([rows, width], [keys], keys) and width >= depth
        assert 2 * width * (rows + 2 * keys * hints.pipeline_stage) <= template.arch.smem_cap
        assert rows * (1.5 * keys + width) / (warps(hints) * template.arch.warp_size) < (512 if "mi" in target else 255)


def test_two_joined_functions_are_planned_as_attention_is():
    template = FlashAttentionTemplate(2, 4, 64, 512, 1024).with_arch(H100)
    first, second = map(PrimFuncNode, template.equivalent_function())
    second.set_inputs(0, Edge(first, second, 0, 0))
    (hints,) = get_roller_hints_from_output_nodes([OutputNode(second)], H100, 1)
    assert [hints[node].to_dict() for node in (first, second)] == [
        x.to_dict() for x in template.recommend_hints(1)[0].values()
    ]
    first.set_inputs(0, Edge(PrimFuncNode(first.prim_func), first, 0, 0))
    with pytest.raises(carver.Unsupported, match="one by one"):
        get_roller_hints_from_output_nodes([OutputNode(second)], H100)


@pytest.mark.parametrize("seed", range(12))
def test_threads_share_any_nest_evenly(seed):
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 64, 100, 1009, 4096]) for _ in range(rng.randint(1, 4))]
    structure, dtype = "S" + "".join(rng.choice("SR") for _ in shape[1:]), rng.choice(["int8", "float16", "float64"])
    template = GeneralReductionTemplate(structure, shape, dtype).with_arch(rng.choice(["h100", "mi300x"]))
    hints = template.recommend_hints(5)
    for hint in hints:
        assert (len(hint.block), len(hint.rstep)) == (structure.count("S"), structure.count("R"))
        threads = hint.thread + hint.reduce_thread
        assert min(template.arch.warp_size, prod(shape)) <= prod(threads) <= 256
        assert all(side % count == 0 for side, count in zip(hint.block + hint.rstep, threads, strict=True))
    read = carver.DefaultPolicy.from_prim_func(template.equivalent_function(), template.arch).emit_config(5)
    assert list(map(repr, read)) == list(map(repr, hints)) != []


@pytest.mark.parametrize(
    ("template", "inner"),
    [
        (ElementwiseTemplate([4096, 4096]), "block"),
        (GeneralReductionTemplate("SR", [4096, 4096]), "rstep"),
        (GeneralReductionTemplate("SRS", [512, 512, 512]), "block"),
        (GEMVTemplate(4096, 4096), "rstep"),
        (GEMVTemplate(28672, 4096, trans_B=False), "block"),
    ],
)
def test_a_stream_is_read_in_whole_lines_by_every_sm(template, inner):
    (hint,) = template.with_arch(H100).recommend_hints(1)
    outputs = prod(map(int, template.equivalent_function().params[-1].shape))
    assert 2 * getattr(hint, inner)[-1] >= 128 and max(hint.vectorize.values()) == 8
    assert outputs / prod(hint.block) >= 0.9 * 132


def convolved(x, w, stride, dilation, padding):
    x = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, [dilation * (len(w) - 1) + 1] * 2, (1, 2))
    return np.einsum("nijcpq,pqco->nijo", windows[:, ::stride, ::stride, :, ::dilation, ::dilation], w)


TYPES = {"in_dtype": "float16", "accum_dtype": "float32", "out_dtype": "float16"}


@pytest.mark.parametrize(
    ("template", "formula"),
    [
        (MatmulTemplate(3, 4, 5, True, False, **TYPES, with_bias=True), lambda a, b, bias: a.T @ b + bias),
        (GEMVTemplate(4, 5), lambda a, b: a @ b.T),
        (ConvTemplate(2, 3, 7, 6, 4, 3, 2, 2, 1, **TYPES), lambda x, w: convolved(x, w, 2, 2, 1)),
        (ConvTemplate(2, 3, 4, 5, 6, 1, 1, 1, 0, with_bias=True), lambda x, w, bias: x @ w[0, 0] + bias),
        (ElementwiseTemplate((3, 4), np.int8), lambda a: a + 1),
        (GeneralReductionTemplate("rsr", np.array([2, 3, 4]), "float32"), lambda a: a.sum((0, 2))),
    ],
)
def test_the_equivalent_function_computes_the_templates_formula(template, formula):
    func = template.equivalent_function()
    arrays = [forms.integers(tuple(map(int, x.shape)), str(x.ty.dtype), seed) for seed, x in enumerate(func.params)]
    tensors = list(map(tvm.runtime.tensor, arrays))
    tvm.compile(func, {"kind": "llvm", "opt-level": 0})(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), formula(*(array.astype(float) for array in arrays[:-1])))


def test_a_condition_on_the_product_is_padding_unless_it_guards_the_other_operand(check):
    """tilelang's ConvTemplate pads this way."""
    arrays = forms.integers((2, 5, 6, 16), "float16", 0), forms.integers((3, 3, 16, 24), "float16", 1)

    def function(shift):
        (x, w), (p, q, c) = forms.placeholders(X=arrays[0], W=arrays[1]), (te.reduce_axis((0, n)) for n in (3, 3, 16))

        def term(n, i, j, o):
            product = x[n, i + p - 1, j + q - 1, c].astype("float32") * w[p + shift, q, c, o].astype("float32")
            inside = tirx.all(i + p >= 1, i + p < 6, j + q >= 1, j + q < 7)
            return te.sum(tirx.if_then_else(inside, product, tirx.const(0, "float32")), [p, q, c])

        return te.create_prim_func([x, w, te.compute((2, 5, 6, 24), term)])

    expected = convolved(*(array.astype(np.float32) for array in arrays), 1, 1, 1)
    assert check(forms.Case(function(0), list(arrays), expected)).hint.instruction != "scalar"
    assert carver.analyze(function(-1)) is None


def test_a_template_of_ones_own():
    @dataclass
    class Mixed(carver.template.BaseTemplate):
        weights: str = "int8"

        def initialize_function(self):
            self.set_function(reduction("bfloat16", self.weights))

        def get_hardware_aware_configs(self, arch=None, topk=10):
            return get_roller_hints_from_func(self._func, arch, topk)

    given = ElementwiseTemplate([8]).set_function(Mixed().equivalent_function())
    assert [x.with_arch(H100).recommend_hints()[0].intrin_info.in_dtype for x in (Mixed(), given)] == ["bfloat16"] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MatmulTemplate(0, 8, 8), "M must be an integer of at least 1"),
        (lambda: MatmulTemplate(8, 8.0, 8), "N must be an integer"),
        (lambda: MatmulTemplate(np.ones(2), 8, 8), "M must be an integer"),
        (lambda: GEMVTemplate(8), "K must be an integer"),
        (lambda: MatmulTemplate(8, 8, 8, accum_dtype="float17"), "accum_dtype must be a type"),
        (lambda: ConvTemplate(1, 8, 4, 4, 8, 5, 1, 1, 0), "spans 5 pixels"),
        (lambda: ConvTemplate(1, 8, 4, 4, 8, 1, 1, 1, -1), "P must be an integer of at least 0"),
        (lambda: ElementwiseTemplate(), "shape must be a list"),
        (lambda: ElementwiseTemplate([8], "gptq"), "dtype must be a type"),
        (lambda: ElementwiseTemplate([10**400]), "at most 2147483647"),
        (lambda: ElementwiseTemplate([2] * 9), "limit is 8"),
        (lambda: GeneralReductionTemplate("SX", [4, 4]), "an S or an R for each axis"),
        (lambda: FlashAttentionTemplate(head_dim=1024).with_arch(H100).recommend_hints(), "plan each product alone"),
        (lambda: GEMVTemplate(8, 8).with_arch(H100).recommend_hints(0), "topk must be"),
        (lambda: get_roller_hints_from_func("main", H100), "expected a PrimFunc"),
        (lambda: carver.DefaultPolicy(H100).emit_config(1), "from_prim_func"),
        (lambda: carver.DefaultPolicy(H100, tags="opt_shapes"), "tags must be a dict"),
        (lambda: Hint.from_dict({"blocks": [8]}), "Did you mean 'block'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(carver.CarverError, match=message):
        call()
