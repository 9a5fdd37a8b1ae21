"""Functions for the tests of carver.matmul_analysis, and ways to check a map or a schedule against NumPy."""

import forms
import numpy as np
import tvm
from forms import field
from tvm import te, tirx
from tvm.s_tir import Schedule


def function(shape, formula, name="out", **buffers):
    """One block over buffers that are given as (shape, dtype)."""
    tensors = [te.placeholder(*spec, name) for name, spec in buffers.items()]
    return te.create_prim_func([*tensors, te.compute(shape, lambda *i: formula(*tensors, *i), name)])


def blocks_of(sch):
    return sch.get_child_blocks(sch.get_sblock("root"))


def names(sch, blocks=None):
    return [sch.get(block).name_hint for block in (blocks_of(sch) if blocks is None else blocks)]


def statement(func, name="sums"):
    sch = Schedule(func)
    return sch.get(sch.get_sblock(name))


def check(func, case):
    arrays = [tvm.runtime.tensor(array) for array in (*case.inputs, case.poisoned())]
    # Unoptimised, LLVM takes a fraction of the time.
    tvm.compile(func, {"kind": "llvm", "opt-level": 0})(*arrays)
    case.check(arrays[-1].numpy())


def moved(array, index_map):
    """Send each element to its place, and insist that the map is a permutation."""
    grid = dict(zip(index_map.initial_indices, np.indices(array.shape), strict=True))
    places = [np.broadcast_to(value_of(index, grid), array.shape) for index in index_map.final_indices]
    result = np.zeros([place.max() + 1 for place in places], array.dtype)
    offsets = np.ravel_multi_index(places, result.shape)
    assert sorted(offsets.ravel()) == list(range(result.size))
    result[tuple(places)] = array
    return result


def value_of(index, grid):
    if isinstance(index, tirx.IntImm | tirx.Cast):
        return index.value if isinstance(index, tirx.IntImm) else value_of(index.value, grid)
    if isinstance(index, tirx.Var):
        return grid[index]
    operation = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "FloorDiv": np.floor_divide, "FloorMod": np.mod}
    return operation[type(index).__name__](value_of(index.a, grid), value_of(index.b, grid))


def einsum(spec, dtypes=("float32", "float32"), out="float32", index="int32", **sizes):
    """A contraction whose block has the result's iterators and then the summed ones in alphabetical order."""
    (left, right), result = spec.split("->")[0].split(","), spec.split("->")[1]
    arrays = [
        forms.integers([sizes[x] for x in axes], dtype, seed, low=0 if "uint" in dtype else -2)
        for seed, (axes, dtype) in enumerate(zip((left, right), dtypes, strict=True))
    ]
    extent = {x: tirx.const(size, index) for x, size in sizes.items()}
    a, b = (
        te.placeholder([extent[x] for x in axes], *rest)
        for axes, *rest in zip((left, right), dtypes, "AB", strict=True)
    )
    summed = {x: te.reduce_axis((0, extent[x]), x) for x in sorted(set(left + right) - set(result))}

    def term(*i):
        at = dict(zip(result, i, strict=True)) | summed
        x, y = (tensor[tuple(at[x] for x in axes)].astype(out) for tensor, axes in ((a, left), (b, right)))
        return te.sum(x * y, list(summed.values()))

    func = te.create_prim_func([a, b, te.compute([extent[x] for x in result], term, "sums")])
    return forms.Case(func, arrays, np.einsum(spec, *(array.astype(float) for array in arrays)).astype(out))


def convolution(size, dtype="float32", batch=2, channels=16):
    """Unpadded, with NHWC images and HWIO weights."""
    x, w = forms.integers((batch, 6, 6, channels), dtype, 0), forms.integers((size, size, channels, 16), dtype, 1)
    image, weights = forms.placeholders(X=x, W=w)
    p, q, c = (te.reduce_axis((0, extent)) for extent in w.shape[:3])
    sums = te.compute(
        (batch, 7 - size, 7 - size, 16),
        lambda n, i, j, o: te.sum(image[n, i + p, j + q, c] * weights[p, q, c, o], [p, q, c]),
        "sums",
    )
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (size, size), (1, 2))
    expected = np.einsum("nijcpq,pqco->nijo", windows, w.astype(float)).astype(dtype)
    return forms.Case(te.create_prim_func([image, weights, sums]), [x, w], expected)


def inlined(case):
    sch = Schedule(case.func)
    for name in ("unpacked", "weight"):
        if name in names(sch):
            sch.compute_inline(name)
    return forms.Case(sch.mod["main"], case.inputs, case.expected)


def half(value):
    return value.astype("float16")


def mixed_index_types():
    """The tokens count in int64 and the other axes in int32, as TE leaves them."""
    case, m = forms.matmul(3, forms.gptq(16, 64)), tirx.Var("m", "int64")
    a, r, b = te.placeholder((m, 64), "float16"), te.reduce_axis((0, 64)), forms.gptq(16, 64)
    sums = te.compute((m, 16), lambda i, j: te.sum(a[i, r].astype("float32") * b.tensor[j, r], r), "sums")
    case.func = te.create_prim_func([a, *b.placeholders, te.compute((m, 16), lambda i, j: half(sums[i, j]))])
    return case


def shapes_of(block):
    return [[int(size) for size in region.source.shape] for region in (*block.reads, *block.writes)]


def weights(formula, n=16, k=128, **buffers):
    """A matmul by weights that one block defines. Every name is noise, so that only meaning can find it."""
    tensors = [te.placeholder(*spec, f"t{i}") for i, spec in enumerate(buffers.values())]
    weight = te.compute((n, k), lambda j, r: formula(*tensors, j, r), "weight")
    return forms.matmul(4, forms.Weights(tensors, [], weight, np.zeros((n, k)))).func


def of(make, *args, **options):
    return lambda: forms.matmul(4, make(*args, **options)).func


GROUPS, FULL = ((16, 4), "float16"), ((16, 128), "float16")


def indexed_gptq():
    return weights(
        lambda q, z, s, g, j, r: half(field(q[r // 8, j], r % 8) - field(z[g[r], j // 8], j % 8) - 1) * s[g[r], j],
        q=((16, 16), "int32"),
        z=((4, 2), "int32"),
        s=((4, 16), "float16"),
        g=((128,), "int32"),
    )


def gathered_rows():
    return weights(lambda x, at, j, r: x[at[j], r], x=FULL, at=((16,), "uint32"))


def operand(func, i=1):
    sch = Schedule(func)
    block = sch.get_sblock("sums")
    return sch, block, sch.get(block).reads[i].source


def tiles(i, j):
    return i // 16, j // 16, i % 16, j % 16
