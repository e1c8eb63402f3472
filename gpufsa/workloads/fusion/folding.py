"""Moving constant work out of groups and into their weights."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpufsa.core import expr
from gpufsa.core.division import Call
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr, Lifted
from gpufsa.core.rewrite import Rewriter, loads, operands_first, replace_loads, substitute, walk
from gpufsa.core.sizes import Atom, Index, Var, hint
from gpufsa.core.tensor import SMALL, Constant, Map, Tensor, ancestors
from gpufsa.core.types import DataType
from gpufsa.core.weak import WeakKeys
from gpufsa.workloads.fusion.groups import Group, extents, points
from gpufsa.workloads.fusion.int8 import byte_factors
from gpufsa.workloads.fusion.steps import steps_after, users_in

# A scale moves only if its largest value is within this factor of 1.
MAX_SCALE, MAX_HALF_SCALE = 2.0**20, 2.0**14
# A bias merges with what follows only up to this size, where float32 rounds by 3e-5.
MAX_BIAS = 2.0**9
# Two biases cancel if their sum is less than this part of the first.
CANCELLED = 2.0**-14

_fingerprints: WeakKeys[Tensor, str] = WeakKeys()
_literals: WeakKeys[Tensor, Expr | None] = WeakKeys()


def is_constant(e: Expr) -> bool:
    """Whether an expression can be tabulated at load."""
    if e.scope or not all(isinstance(v, Var) and isinstance(v.extent, int) for v in e.free):
        return False
    return all(n.op != "named" and (n.op != "load" or n.attr.constant) for n in walk(e))


def is_packable(e: Expr) -> bool:
    """Whether weights can be tabulated at load. Quantised ones would grow, so kernels decode them."""
    coded = (load.dtype.bits <= 8 or load.dtype is DataType.U32 for load in loads(e))
    return is_constant(e) and not (e.dtype.is_float and any(coded))


def tabulate(e: Expr, axes: Sequence[Var]) -> Map:
    """A constant expression as a tensor with one axis per variable."""
    table = Map(extents(axes), lambda i: substitute(e, dict(zip(axes, i, strict=True))))
    table.constant = True
    return table


def with_literals(e: Expr) -> Expr:
    """An expression in which small constants that hold one value throughout are that number."""

    def literal(load: Expr) -> Expr:
        tensor = load.attr
        if not (tensor.constant and hint(tensor.size) <= SMALL) or tensor.dtype.kind not in "fiub":
            return load
        if tensor not in _literals:
            values = np.ascontiguousarray(evaluate(tensor)).ravel()
            uniform = values.tobytes() == values[:1].tobytes() * values.size
            _literals[tensor] = expr.const(values[0], tensor.dtype) if uniform else None
        return load if (number := _literals[tensor]) is None else number

    return replace_loads(e, literal) if any(tensor.constant for tensor in e.tensors) else e


def inlined(e: Expr, tensor: Map) -> Expr:
    """An expression that computes a map's elements where it loaded them."""

    def inline(item: Expr) -> Expr:
        return with_literals(tensor.at(item.args)) if item.attr is tensor else item

    return Rewriter({}, inline, reading=tensor)(e)


def fold_scales(group: Group) -> None:
    """Fold scales per column, such as a batch norm's, into a matmul's constant weights.

    The additions among them gather into one bias. Numbers that multiply an operand leave
    its load hook too. All this rounds differently, so it stops wherever that could show.
    """
    matmul = group.matmul
    if matmul is None or not matmul.total.dtype.is_float:
        return
    users = users_in(group.body)
    steps = steps_after(matmul.total, users)
    # A quantised model's ties move anyway, since its exact integer sum replaces a float one.
    if steps and not (steps == {"round"} and byte_factors(matmul.a, matmul.b, matmul.k)):
        return
    (a, scale_a), (b, scale_b) = _unscaled(matmul.a), _unscaled(matmul.b)
    scale = expr.const(1, matmul.total.dtype)
    if all(map(_is_moderate, (scale_a, scale_b, scale_a * scale_b))):
        matmul.a, matmul.b, scale = a, b, scale_a * scale_b
    bias = no_bias = expr.const(-0.0, matmul.total.dtype)
    top, columns = matmul.total, {*matmul.batch, *matmul.n}
    while len(users[top]) == 1 and users[top][0].op in ("add", "sub", "mul", "div"):
        user = users[top][0]
        other = user.args[user.args[0] is top]
        if not (is_constant(other) and other.free <= columns):
            break
        if user.op in ("sub", "div") and user.args[0] is not top:
            break
        scales = user.op in ("mul", "div")
        new_scale = expr.apply(user.op, scale, other) if scales else scale
        new_bias = bias if scales and bias is no_bias else expr.apply(user.op, bias, other)
        if scales and not _is_moderate(new_scale):
            break
        if bias is not no_bias and not _may_merge(bias, new_bias, added=not scales):
            break
        scale, bias, top = new_scale, new_bias, user
    # Half-precision weights would be rounded a second time.
    if is_constant(matmul.b) and matmul.b.dtype.bits >= 32 and not matmul.quantised:
        matmul.b, scale = matmul.b * scale, expr.const(1, scale.dtype)
    group.body = substitute(group.body, {top: matmul.total * scale + bias})


def _magnitudes(*constants: Expr) -> list[Any]:
    """The absolute values of some constant expressions, as arrays of one shape."""
    axes = _in_order(frozenset().union(*(e.free for e in constants)))
    return [np.abs(e.value if e.op == "const" else evaluate(tabulate(e, axes))) for e in constants]


def _is_moderate(scale: Expr) -> bool:
    """Whether a scale can move without making a weight or a sum of ordinary size overflow or vanish."""
    largest, limit = (
        float(np.max(_magnitudes(scale)[0])),
        MAX_HALF_SCALE if scale.dtype.bits < 32 else MAX_SCALE,
    )
    return largest == 0 or 1 / limit <= largest <= limit


def _may_merge(bias: Expr, merged: Expr, added: bool) -> bool:
    """Whether the rounding of sum + bias may be skipped. (y + 2²³) - 2²³ is how models round y."""
    before, after = _magnitudes(bias, merged)
    small = np.all(before <= MAX_BIAS) and np.all(after <= MAX_BIAS)
    return bool(small and not (added and np.any(after < before * CANCELLED)))


def _unscaled(operand: Expr) -> tuple[Expr, Expr]:
    scale = expr.const(1, operand.dtype)
    while operand.op == "mul" and any(a.op == "const" for a in operand.args):
        number, operand = sorted(operand.args, key=lambda a: a.op != "const")
        scale = scale * number
    return operand, scale


def _in_order(free: Any) -> list[Var]:
    return sorted(free, key=lambda v: v.serial)


def tabulate_constants(body: Expr, innermost: Var | None) -> Expr:
    """Replace arithmetic on constants by tables, laid out for reading along `innermost`."""
    tables: dict[Expr, Expr] = {}
    stack, seen = [body], set()
    while stack:
        e = stack.pop()
        if e in seen:
            continue
        seen.add(e)
        read = loads(e) if is_constant(e) else []
        if not read or e.dtype.itemsize * points(e.free) > sum(_bytes(r.attr) for r in read):
            stack.extend(a for a in e.args if isinstance(a, Expr))
            continue
        moving = [i for i in e.args if isinstance(i, Index)]
        if e.op != "load" or (innermost in e.free and innermost not in moving[-1].free):
            axes = sorted(_in_order(e.free), key=lambda v: v is innermost)
            tables[e] = tabulate(e, axes)[[Index.of(v) for v in axes]]
    return substitute(body, tables) if tables else body


def stack_tables(body: Expr) -> Expr:
    """Make one table of the 32-bit ones that are read at the same index, since each takes an argument."""
    alike: dict[Any, list[Expr]] = {}
    for load in loads(body):
        if load.attr.constant and load.dtype.bits == 32 and is_constant(load):
            axes = tuple((n, i) for n, i in zip(load.attr.shape, load.args, strict=True) if n != 1)
            alike.setdefault(axes, []).append(load)
    rows: dict[Expr, Expr] = {}
    for axes, read in alike.items():
        if len(read) > 1:
            table, index = _stacked([load.attr for load in read], [n for n, _ in axes]), [i for _, i in axes]
            rows |= {load: expr.bitcast(table[[row, *index]], load.dtype) for row, load in enumerate(read)}
    return substitute(body, rows)


def _stacked(tables: Sequence[Tensor], shape: Sequence[int]) -> Constant:
    def read() -> Any:
        return np.stack([evaluate(table).view(np.uint32).reshape(shape) for table in tables])

    return Constant((len(tables), *shape), DataType.U32, read, ("bits", *map(fingerprint, tables)))


def _bytes(tensor: Tensor) -> int:
    return hint(tensor.size) * tensor.dtype.itemsize


def fingerprint(tensor: Tensor) -> str:
    """Equal for constants that are computed in the same way from the same data."""
    for current in ancestors([tensor], _fingerprints.__contains__):
        if current not in _fingerprints:
            if isinstance(current, Map):
                parts: list[Any] = [current.shape, signature([*current.index, current.body])]
            else:
                assert isinstance(current, Constant)
                parts = [current.key]
            _fingerprints[current] = hashlib.sha256(repr([current.dtype, *parts]).encode()).hexdigest()
    return _fingerprints[tensor]


def signature(items: Sequence[Any]) -> list[Any]:
    """A description of expressions that is the same whatever their variables are called."""
    numbers: dict[int, int] = {}
    lines: list[Any] = []

    def number(item: Any) -> Any:
        if isinstance(item, int):
            return str(item)
        if id(item) not in numbers:
            for part in operands_first(item, unnumbered):
                if id(part) not in numbers:
                    line = describe(part)
                    numbers[id(part)] = len(lines)
                    lines.append(line)
        return numbers[id(item)]

    def unnumbered(item: Any) -> list[Expr]:
        operands = item.args if isinstance(item, Expr) else ()
        return [a for a in operands if isinstance(a, Expr) and id(a) not in numbers]

    def describe(item: Any) -> Any:
        if isinstance(item, Index):
            return [([number(atom) for atom in monomial], c) for monomial, c in item.terms]
        if isinstance(item, Var):
            return "var", number(item.extent)
        if isinstance(item, Atom):
            kind = item.op if isinstance(item, Call) else "data" if isinstance(item, Lifted) else item.serial
            return kind, [number(a) for a in item.args]
        attribute = item.attr
        if item.op == "load":
            attribute = fingerprint(attribute) if attribute.constant else attribute.serial
        elif item.op == "reduce":
            attribute = attribute[0], [number(v) for v in attribute[1]]
        return item.op, item.dtype, attribute, [number(a) for a in item.args]

    return [[number(item) for item in items], lines]
