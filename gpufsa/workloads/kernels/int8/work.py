"""A matmul of bytes, summed exactly in int32. Scales and zero points move to the epilogue."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from gpufsa.core import expr
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import Index, Size
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.folding import is_constant, stack_tables, tabulate
from gpufsa.workloads.fusion.groups import Group, Matmul
from gpufsa.workloads.fusion.int8 import F32, S32, Factor, byte_factors
from gpufsa.workloads.kernels.matmul.work import MatmulWork


def is_int8(group: Group) -> bool:
    matmul = group.matmul
    return matmul is not None and byte_factors(matmul.a, matmul.b, matmul.k) is not None


class Int8Work(MatmulWork):
    kind = "int8"

    @property
    def name(self) -> str:
        return Int8Operands(self, centred=True).name


class Int8Operands(MatmulWork):
    """The hooks of a template that sums products of bytes: `centred` on their zero points, or else signed.

    For signed bytes, the zero points are made up for afterwards:
    sum (a - za)(b - zb) = sum ab - za * sum b - zb * (sum a - K * za).
    The template then keeps `row_sum` and `column_sum` if this object asks for them. With `unsigned_a`, the
    bytes of a and their zero point are 128 higher.
    """

    def __init__(self, work: Int8Work, centred: bool, unsigned_a: bool = False) -> None:
        group, original = work.group, work.matmul
        factors = byte_factors(original.a, original.b, original.k)
        assert factors is not None
        a, b = factors
        self.factors, self._a_shift = {"a": a, "b": b}, 128 * unsigned_a
        total = expr.named("total", S32, *original.total.args)
        matmul = replace(original, a=a.padded, b=expr.cast(b.signed(b.padded), DataType.S8), total=total)
        self.b_zero = None if _always_zero(b.signed(b.zero)) else b.signed(b.zero)
        self.row_sums = self.column_sums = False
        value = total if centred else self._corrected(matmul, a, b)
        if original.total.dtype.is_float:
            value = expr.cast(expr.cast(value, F32) * (a.scale * b.scale), original.total.dtype)
        body = substitute(group.body, {original.total: value})
        super().__init__(replace(group, matmul=matmul, body=body), work.context)

    @property
    def name(self) -> str:
        return f"integer {super().name}"

    @cached_property
    def _epilogue(self) -> Expr:
        """A column has a sum and a scale beside its bias. Together they take one argument."""
        return stack_tables(super()._epilogue)

    def _corrected(self, matmul: Matmul, a: Factor, b: Factor) -> Expr:
        total, a_zero = matmul.total, a.signed(a.zero) + self._a_shift
        if not _always_zero(a_zero):
            columns = [*matmul.batch, *matmul.n]
            self.column_sums = not _is_static(matmul)
            if self.column_sums:
                column_sum = expr.named("column_sum", S32, *map(Index.of, columns))
            else:
                sums = expr.reduction("sum", [(v, v.extent) for v in matmul.k], b.signed(b.padded))
                column_sum = tabulate(sums, columns)[[Index.of(v) for v in columns]]
            total = total - a_zero * column_sum
        if self.b_zero is not None:
            self.row_sums = True
            row_sum = expr.named("row_sum", S32, *map(Index.of, matmul.m))
            total = total - self.b_zero * (row_sum - a_zero * expr.as_expr(matmul.sizes[3], S32))
        return total

    def at(self, name: str, e: Expr, batch: Size, i: Size, k: Size) -> Any:
        """An expression of operand "a" or "b" at row or column i."""
        return self.matmul.at(e, batch=batch, k=k, **{"m" if name == "a" else "n": i})

    def byte_of_a(self, batch: Size, m: Size, k: Size) -> Expr:
        """The byte as an int that is not centred, and zero past the matrix's edges."""
        a = self.factors["a"]
        value = self.at("a", a.signed(a.padded) + self._a_shift, batch, m, k)
        return expr.select(expr.all_of(m < self.rows, k < self.depth), value, 0)

    def centred(self, name: str, batch: Size, i: Size, k: Size) -> Expr:
        """byte - zero as an int, and zero past the matrix's edges."""
        factor = self.factors[name]
        value = expr.select(factor.inside, expr.cast(factor.byte, S32) - expr.cast(factor.zero, S32), 0)
        within = expr.all_of(i < (self.rows if name == "a" else self.columns), k < self.depth)
        return expr.select(within, self.at(name, value, batch, i, k), 0)


def _is_static(matmul: Matmul) -> bool:
    batches, _, columns, depth = matmul.sizes
    return is_constant(matmul.b) and all(isinstance(n, int) for n in (batches, columns, depth))


def _always_zero(e: Expr) -> bool:
    return is_constant(e) and not evaluate(tabulate(e, list(e.free))).any()  # type: ignore[arg-type]
