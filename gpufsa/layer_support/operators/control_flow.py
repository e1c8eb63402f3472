"""Operators that hold graphs."""

from __future__ import annotations

from gpufsa.core.graph import Graph, Layer
from gpufsa.core.sizes import require
from gpufsa.layer_support.registry import Array, Context, Expansion, operator


@operator("If")
def branch(condition: Array, *, then_branch: Graph, else_branch: Graph, context: Context) -> Expansion:
    """The branch taken joins the enclosing graph, so it fuses with what surrounds it."""
    taken, layer = then_branch if condition.item() else else_branch, context.layer
    require(len(taken.outputs) == context.outputs, "its branches yield a different number of values")
    pairs = zip(taken.outputs, layer.outputs, strict=True)
    return Expansion(taken.layers + [Layer("Identity", (a,), (b,), parent=layer) for a, b in pairs])
