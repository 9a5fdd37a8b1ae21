"""The names and parameters of carver.matmul_analysis, and how it refuses bad input."""

import inspect

import forms
import pytest
from analysis_forms import of, operand, tiles
from tvm import tirx
from tvm.s_tir import Schedule

import carver
from carver import matmul_analysis as ma
from carver.matmul_analysis import IterKind, IterTrait


def test_names_and_parameters_are_tilelangs():
    expected = {
        "collect_vars_from_expr": "prim_expr",
        "auto_inline_producers": "sch block skip_blocks=None",
        "auto_inline_consumers": "sch block",
        "auto_inline_consumer_chain": "sch block",
        "find_first_similar_region": "regions buffer",
        "find_first_similar_buffer": "regions buffer",
        "find_last_producer_from_buffer": "sch main_block buffer",
        "find_arg_idx_from_buffer_chain": "sch main_block buffer",
        "IterTrait": "kind extent",
        "make_iter_fusion_index_map": "traits kind_order",
        "detect_iter_traits": "block",
        "get_index_map": "block layout=None",
        "get_in_out_dtypes": "block",
        "get_dequantize_block": "sch blocks",
        "is_identity_or_transpose_block": "block_stmt",
        "is_identity_block": "block_stmt",
        "is_transpose_block": "block_stmt",
        "inline_transpose_block": "sch blocks",
        "normalize_to_matmul": "sch main_block layout=None",
        "get_tensorized_func_and_tags": "func target layout=None skip_normalize=False allow_gemv=False",
        "get_propagate_map": "trans=True dtype=float16 matrix_name=A index_dtype=int32",
        "get_ladder_stage3_map": "dtype=float16 index_dtype=int32",
        "layout_propagate_chain": "sch start_block start_buffer end_block index_map",
    }
    assert sorted(carver.matmul_analysis.__all__) == sorted([*expected, "IterKind"])
    for name, text in expected.items():
        parameters = inspect.signature(getattr(ma, name)).parameters.values()
        assert " ".join(p.name + f"={p.default}" * (p.default is not p.empty) for p in parameters) == text
    assert {kind.name: kind.value for kind in IterKind} == {f"kIter_{x}": i for i, x in enumerate("SIJKT")}


def test_variables_come_once_in_order_and_without_buffers():
    i, j, size = (tirx.Var(name, "int32") for name in ("i", "j", "size"))
    load = tirx.decl_buffer((size, 4), "int32")[j, i]
    assert [var.name for var in ma.collect_vars_from_expr(load + i * j)] == ["j", "i"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sch, block: ma.detect_iter_traits(block), "block's statement"),
        (lambda sch, block: ma.is_identity_block(None), "block's statement"),
        (lambda sch, block: ma.normalize_to_matmul(sch, sch.get(block)), "block's handle"),
        (lambda sch, block: ma.auto_inline_consumers(sch.mod, block), "a Schedule"),
        (lambda sch, block: ma.auto_inline_producers(Schedule(sch.mod), block), "not in this schedule"),
        (lambda sch, block: ma.get_dequantize_block(sch, block), "a list of blocks"),
        (lambda sch, block: ma.get_index_map(sch.get(block), ["n", "x", "n"]), "layout must be"),
        (lambda sch, block: ma.get_in_out_dtypes(sch.get(sch.get_sblock("root"))), "read and write"),
        (lambda sch, block: ma.find_last_producer_from_buffer(sch, block, "B"), "a buffer"),
        (lambda sch, block: ma.find_first_similar_buffer([block], sch.mod["main"].params[0]), "regions"),
        (lambda sch, block: ma.layout_propagate_chain(sch, block, None, block, tiles), "an IndexMap"),
        (
            lambda sch, block: ma.make_iter_fusion_index_map([IterTrait(IterKind.kIter_J, 4)], [IterKind.kIter_I]),
            "kind_order lacks",
        ),
        (lambda sch, block: ma.collect_vars_from_expr("i + j"), "a TIR expression"),
        (lambda sch, block: ma.get_tensorized_func_and_tags(sch, "h100"), "a PrimFunc"),
        (lambda sch, block: ma.get_tensorized_func_and_tags(sch.mod["main"], "h10"), "Did you mean 'h100'"),
        (lambda sch, block: ma.get_propagate_map(dtype="float32"), "fragment type 'float32'"),
        (lambda sch, block: ma.get_propagate_map(True, "int8", "A"), "cannot transpose int8"),
        (lambda sch, block: ma.get_propagate_map(matrix_name="C"), "matrix 'C'"),
        (lambda sch, block: ma.get_ladder_stage3_map(index_dtype="float32"), "index type"),
    ],
)
def test_bad_input_is_named(call, message):
    sch, block, _ = operand(of(forms.dense, 16, 16)())
    with pytest.raises(carver.InvalidArgument, match=message):
        call(sch, block)
