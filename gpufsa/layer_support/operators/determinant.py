"""The determinants of a batch of matrices."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.sizes import require
from gpufsa.core.tensor import Map, Tensor, routine
from gpufsa.layer_support.registry import FLOATS, operator
from gpufsa.layer_support.routines import working_type


@operator("Det", types=FLOATS)
def determinant(x: Tensor) -> Tensor:
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"it needs square matrices, not {x.info}")
    if x.empty:
        return Map(x.shape[:-2], lambda _: expr.const(1, x.dtype))
    return routine("determinant", [x], [(x.shape[:-2], x.dtype)], dtype=working_type(x.dtype))[0]
