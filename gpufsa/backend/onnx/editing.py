"""Models in onnx-ir's form, for the few tasks that rewrite them.

Import this only for such a task: onnx-ir imports SymPy, which takes longer than loading most models.
"""

from __future__ import annotations

import logging

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from gpufsa.layer_support.onnx_types import type_text

# onnx-ir logs, with tracebacks, what our errors go on to say. This keeps it from stderr by default.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def editable(model: onnx.ModelProto) -> ir.Model:
    """It takes the place of `model`. Maps, which onnx-ir cannot hold, are left undeclared."""
    for info in _maps(model):
        info.ClearField("type")
    return ir.from_proto(model)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the bodies of the model's functions in place of their calls."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy = ir.to_proto(InlinePass()(editable(copy)).model)
    maps = {info.name: info.type for info in _maps(model)}
    for info in (*copy.graph.input, *copy.graph.output):
        if info.name in maps:
            info.type.CopyFrom(maps[info.name])
    return copy


def _maps(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    declarations = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    return [info for info in declarations if "map(" in type_text(info.type)]
