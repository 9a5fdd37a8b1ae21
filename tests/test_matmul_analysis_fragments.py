"""The permutations of a tile for ldmatrix, against the PTX ISA's fragments."""

import itertools

import numpy as np
import pytest
from analysis_forms import moved
from narrow_forms import E4M3

from carver import matmul_analysis as ma


def ldmatrix_x4(tile):
    """PTX ISA, ldmatrix: [lane, register, element], if each lane names its own 16 bytes of the tile."""
    return tile.reshape(4, 8, 4, -1).transpose(1, 2, 0, 3).reshape(32, 4, -1)


def fragments(tile, matrix):
    """PTX ISA, the fragments of mma.m16n8k16 and m16n8k32: A's four registers, or two each of two B."""
    run, result = tile.shape[1] // 8, []
    for lane, register in itertools.product(range(32), range(4)):
        lower, later = (register % 2, register // 2) if matrix == "A" else (register // 2, register % 2)
        start = (4 * later + lane % 4) * run
        result.append(tile[8 * lower + lane // 4, start : start + run])
    return np.reshape(result, (32, 4, run))


@pytest.mark.parametrize("matrix", ["A", "B"])
@pytest.mark.parametrize(
    ("dtype", "index_dtype"),
    [("float16", "int32"), ("bfloat16", "int64"), ("int8", "int64"), (E4M3, "int32"), ("float8_e4m3", "int32")],
)
def test_permuted_tiles_load_as_mmas_fragments(matrix, dtype, index_dtype):
    tile = np.arange(256 if "16" in dtype else 512).reshape(16, -1)
    forward, inverse = ma.get_propagate_map(matrix == "B", dtype, matrix, index_dtype)
    stored = moved(tile, inverse)
    np.testing.assert_array_equal(ldmatrix_x4(stored), fragments(tile, matrix))
    np.testing.assert_array_equal(moved(stored, forward), tile)

    third, back = ma.get_ladder_stage3_map(dtype, index_dtype)
    in_registers = moved(stored, third)
    np.testing.assert_array_equal(in_registers.reshape(32, 4, -1), fragments(tile, matrix))
    np.testing.assert_array_equal(moved(in_registers, back), stored)
    for index_map in (forward, inverse, third, back):
        assert {str(index.ty.dtype) for index in (*index_map.initial_indices, *index_map.final_indices)} == {
            index_dtype
        }


def test_for_halves_only_trans_chooses_the_permutation():
    tile = np.arange(256).reshape(16, 16)
    np.testing.assert_array_equal(ldmatrix_x4(moved(tile, ma.get_propagate_map()[1])), fragments(tile, "B"))
