"""Parsing a model with its large weights set aside.

Protobuf copies a field of bytes as it parses, and again whenever the field is read, even for its length.
Here large weights are copied once. They are not mapped, since a model may be overwritten once it is open.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gpufsa.core.files import release_pages

MIN_BYTES = 1 << 16
# How protobuf encodes a field's value, and the bytes that the fixed-size kinds take.
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def parse(data: memoryview) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A model whose large initializers have empty `raw_data`, and the bytes of those, by name."""
    model, weights = onnx.ModelProto(), {}
    for graph in _merge_but("graph", model, data):
        for initializer in _merge_but("initializer", model.graph, graph):
            tensor = model.graph.initializer.add()
            for raw in list(_merge_but("raw_data", tensor, initializer)):
                tensor.raw_data, weights[tensor.name] = b"", np.array(raw)
                weights[tensor.name].flags.writeable = False
                release_pages(data)
    return model, weights


def _merge_but(field: str, message: Any, data: memoryview) -> Iterator[memoryview]:
    """Parse some bytes into a message, but yield the large values of one field in their turn instead."""
    wanted = message.DESCRIPTOR.fields_by_name[field].number << 3 | _SIZED
    merged = end = 0
    while end < len(data):
        start = end
        tag, value = _varint(data, start)
        if (kind := tag & 7) in _FIXED_BYTES:
            end = value + _FIXED_BYTES[kind]
        elif kind in (_VARINT, _SIZED) and tag >> 3:
            number, value = _varint(data, value)
            end = value + number * (kind == _SIZED)
        else:
            break  # Protobuf can say what is wrong with the rest.
        if tag == wanted and value + MIN_BYTES <= end <= len(data):
            message.MergeFromString(data[merged:start])
            yield data[value:end]
            merged = end
    message.MergeFromString(data[merged:])


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """A number of seven bits to a byte, and where it ends."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, start + place + 1
    raise DecodeError("a number has no end")
