"""Dividing what is negated, as in packed weights that are read in reverse.

TVM's simplifier turns `-(i % 8) // 2` into a division by -2, and then gives that a wrong value. It cannot see that
`~x + 1` is `-x`, and so leaves that alone.
"""

from collections.abc import Collection

from tvm import tirx

from carver._tir import Expr, Var, cast, constant, dtype_of, find, rewrite, uses


def with_hidden_signs(value: Expr) -> Expr:
    return rewrite(value, (tirx.FloorDiv, tirx.FloorMod), _division)


def with_hidden_offsets(value: Expr, remainders: Collection[Var] = ()) -> Expr:
    """TVM also misplaces the offset in the division of a remainder: `(k % 64 + 1) // 8` becomes `(k + 1) % 64 // 8`.

    `remainders` are variables that will be replaced by such.
    """

    def hidden(node: Expr) -> Expr:
        if not dtype_of(node).startswith("int") or find(node.a, tirx.BitwiseNot):
            return node
        inner, divisor = find(node.a, tirx.FloorMod), constant(node.b) or 1
        sums = set(find(node.a, (tirx.Add, tirx.Sub))) - set(find(inner, (tirx.Add, tirx.Sub)))
        has_offset = any((constant(side) or 0) % divisor for term in sums for side in (term.a, term.b))
        return _negated(_negated(node.a)) // node.b if has_offset and (inner or uses(node.a, *remainders)) else node

    return rewrite(value, tirx.FloorDiv, hidden)


def _division(node: Expr) -> Expr:
    dividend = rewrite(node.a, (tirx.Sub, tirx.Mul), _term)
    if (divisor := constant(node.b) or 0) < 0:
        result = type(node)(_negated(dividend), cast(dtype_of(node), -divisor))
        return result if isinstance(node, tirx.FloorDiv) else _negated(result)
    return node if dividend.same_as(node.a) else type(node)(dividend, node.b)


def _term(node: Expr) -> Expr:
    if not dtype_of(node).startswith("int"):
        return node
    if isinstance(node, tirx.Sub):
        return node if constant(node.b) is not None else node.a + _negated(node.b)
    for other, factor in ((node.a, constant(node.b) or 0), (node.b, constant(node.a) or 0)):
        if factor < 0:
            return _negated(other) * cast(dtype_of(node), -factor)
    return node


def _negated(value: Expr) -> Expr:
    return ~value + cast(dtype_of(value), 1)
