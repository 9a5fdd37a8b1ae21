"""Graphs whose dequantize or product lies in an unusual place. Expected values are NumPy's or PyTorch's."""

from forms import integers, powers_of_two
from graphs import check, module_of
from tvm import relax, tirx
from tvm.relax import op

N = K = 32
X, CODES, SCALES = integers((5, K), "float16", 0), integers((N, K), "int8", 1), powers_of_two((N, 1), "float16", 2)
WEIGHT = CODES * SCALES.astype(float)


def test_a_cast_of_any_number_of_tokens_that_is_also_the_residual():
    def body(builder, x, codes, scales):
        wide = builder.emit(x.astype("float32"))
        return wide + op.linear(wide, (codes.astype("float16") * scales).astype("float32"))

    x = relax.Var("x", relax.TensorType((tirx.Var("tokens", "int64"), K), "float16"))
    check(module_of(body, [x], [CODES, SCALES]), [X], [CODES, SCALES], X + X @ WEIGHT.T, "emulator", kernels=["f16"])
