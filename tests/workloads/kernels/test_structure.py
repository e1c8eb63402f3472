"""Which kernels have equal structures, and may so share a text."""

import numpy as np
import pytest

from gpufsa.core import expr
from gpufsa.core.sizes import Scope, variable
from gpufsa.core.target import Target
from gpufsa.core.tensor import Input, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.codegen.structure import Structure
from gpufsa.workloads.kernels.family import Context, Kernel
from gpufsa.workloads.kernels.storage import Layout, Storage

F16, F32 = DataType.F16, DataType.F32
CONTEXT = Context(Target(), Storage())
ROWS, COLUMNS = (Scope().symbol("n", 8) for _ in range(2))


def tensor(kind=Tensor, shape=(8, 8), dtype=F32, constant=False, layout=None):
    made = kind(shape, dtype)
    made.constant = constant
    if layout:
        CONTEXT.storage[made] = layout
    return made


def two(make, which):
    """Two new things, in some order."""
    made = make(), make()
    return [made[position] for position in which]


# Each function makes an attribute of a kernel from either of its two arguments.
DIFFERENCES = {
    "operation": (lambda op: expr.apply(op, tensor()[0, 0], 2), "add", "sub"),
    "literal": (lambda number: tensor()[0, 0] * number, 0.0, -0.0),
    "cast": (lambda dtype: expr.cast(tensor()[0, 0], dtype), F16, DataType.S32),
    "stride": (lambda step: tensor()[variable(2) * step, 0], 2, 3),
    "division": (lambda divide: divide(variable(64)), lambda i: i // 8, lambda i: i % 8),
    "divisor": (lambda n: variable(64) // n, 4, 8),
    "extent": (variable, 4, 8),
    "variable's name": (lambda name: variable(4, name), "m", "n"),
    "lane": (lambda make: make(4), variable, lane),
    "dynamic size": (lambda n: variable(n) + 1, ROWS, COLUMNS),
    "class": (lambda kind: tensor(kind), Tensor, Input),
    "shape": (lambda shape: tensor(shape=shape), (8, ROWS), (ROWS, 8)),
    "type": (lambda dtype: tensor(dtype=dtype), F32, F16),
    "constant": (lambda constant: tensor(constant=constant), False, True),
    "layout": (lambda order: tensor(layout=Layout(order, F32)), (0, 1), (1, 0)),
    "one tensor or two": (lambda which: two(tensor, which), (0, 0), (0, 1)),
    "age of tensors": (lambda which: two(tensor, which), (0, 1), (1, 0)),
    "age of variables": (lambda which: two(lambda: variable(4), which), (0, 1), (1, 0)),
    "number": (lambda number: {"n": number}, 1, True),
    "unknown object": (lambda array: array, np.zeros(1), np.ones(1)),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_structures_are_equal_but_for_a_difference(difference):
    make, one, other = DIFFERENCES[difference]
    kernels = [Kernel(make(argument), None) for argument in (one, one, other)]
    first, twin, different = (Structure(kernel, CONTEXT).key for kernel in kernels)
    assert first == twin
    assert first != different


def test_an_expression_may_be_of_any_depth():
    x = tensor()
    e = x[0, 0]
    for _ in range(5000):
        e = e * e
    assert Structure(Kernel(e, None), CONTEXT).open == [x]
