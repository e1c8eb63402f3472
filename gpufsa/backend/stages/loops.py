"""The steps that run a body again and again: Loop, Scan and SequenceMap.

A body has stages of its own, so its iterations share variants as the runs of a model do.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from gpufsa.backend.stages import copies
from gpufsa.backend.stages.call import Call
from gpufsa.backend.stages.values import RunValue, dtype_of, on_device, on_host
from gpufsa.core.host import MAX_ELEMENTS
from gpufsa.core.sizes import require
from gpufsa.layer_support.tools import axis_of, per_value, replaced
from gpufsa.opencl.handles import TensorHandle


class _Body:
    """A step's body, with what it reads from outside and the step's own `inputs` moved to the device."""

    def __init__(self, call: Call) -> None:
        assert call.step.body is not None
        self._call, self.queue = call, call.queue
        self.ranks, self.outputs = call.step.body.ranks, call.step.body.outputs
        self._outer, self.inputs = ([*map(self._resident, values)] for values in (call.outer, call.inputs))

    def _resident(self, value: RunValue) -> RunValue:
        """Data goes to the device once. What may be a shape or a condition is needed here."""
        if not isinstance(value, np.ndarray) or dtype_of(value).kind == "o":
            return value
        return self.queue.upload(value) if dtype_of(value).is_float or value.size > MAX_ELEMENTS else value

    def __call__(self, arguments: Sequence[RunValue]) -> list[RunValue]:
        return self._call.run_body([*self._outer, *arguments])

    def stacks(
        self, rows: list[list[RunValue]], first: int, axes: Sequence[int], arguments: Sequence[RunValue]
    ) -> list[TensorHandle]:
        """The outputs from `first` on, each stacked over the iterations in `rows`.

        `arguments` have the shapes and types that an iteration would get, in case there was none.
        """
        if rows or not axes:
            return [copies.stack(self.queue, [row[i] for row in rows], a) for i, a in enumerate(axes)]
        from gpufsa.backend.stages.zero_trips import item_types  # It imports the planner.

        items, empties = item_types(self._call.lowered().body(), [*self._outer, *arguments], first), []
        for (shape, dtype), axis in zip(items, axes, strict=True):
            shape.insert(axis_of(axis, len(shape) + 1), 0)
            empties.append(self.queue.empty(shape, dtype))
        return empties


def loop(call: Call) -> Sequence[RunValue]:
    body = _Body(call)
    count, condition = on_host(call.queue, [*body.inputs, None, None][:2])
    carried, rows = body.inputs[2:], []
    # Some exporters declare the iteration number and the condition as [1].
    number_shape, condition_shape = ((1,) * rank for rank in body.ranks[:2])
    going = condition is None or bool(condition.item())
    # With a trip count alone it is a for loop, and the body's condition is not even read.
    conditional = condition is not None or count is None
    true, first = np.ones(condition_shape, bool), 1 + len(carried)
    for number in itertools.count() if count is None else range(count.item()):
        if not going:
            break
        results = body([np.full(number_shape, number, np.int64), true, *carried])
        going = not conditional or bool(on_host(call.queue, results[0]).item())
        carried = results[1:first]
        rows.append(results[first:])
    arguments = [np.zeros(number_shape, np.int64), true, *carried]
    return [*carried, *body.stacks(rows, first, [0] * (body.outputs - first), arguments)]


def scan(call: Call) -> Sequence[RunValue]:
    body = _Body(call)
    if call.step.version == 8:
        return _scan_batch(call, body, body.inputs[0], body.inputs[1:])
    return _scan(call, body, body.inputs, call.step.attributes.get("scan_input_directions"))


def _scan(
    call: Call,
    body: _Body,
    inputs: list[RunValue],
    directions: Sequence[int] | None,
    length: int | None = None,
) -> list[RunValue]:
    attributes, queue = call.step.attributes, call.queue
    count = attributes["num_scan_inputs"]
    states, first = inputs[:-count], len(inputs) - count
    scanned = [on_device(queue, x) for x in inputs[first:]]
    given = per_value("scan_input_axes", attributes.get("scan_input_axes"), count)
    axes = [axis_of(axis, len(x.shape)) for axis, x in zip(given, scanned, strict=True)]
    walks = list(zip(scanned, axes, per_value("directions", directions, count), strict=True))
    length = scanned[0].shape[axes[0]] if length is None else length
    rows = []
    for i in range(length):
        results = body(
            [*states, *(copies.slice_at(queue, x, a, length - 1 - i if back else i) for x, a, back in walks)]
        )
        states = results[:first]
        rows.append(results[first:])
    out_axes, prepended = (
        per_value(name, attributes.get(name), body.outputs - first)
        for name in ("scan_output_axes", "scan_output_directions")
    )
    rows = [[rows[-1 - i if back else i][k] for k, back in enumerate(prepended)] for i in range(length)]
    arguments = [*states, *(TensorHandle(None, replaced(x.shape, a), x.dtype) for x, a, _ in walks)]
    return [*states, *body.stacks(rows, first, out_axes, arguments)]


def _scan_batch(call: Call, body: _Body, lengths: RunValue, inputs: list[RunValue]) -> list[RunValue]:
    """Opset 8: one scan for each item of a batch. Shorter results are padded with zeros."""
    queue, attributes = call.queue, call.step.attributes
    wholes = [on_device(queue, x) for x in inputs]
    (batch, longest), first = wholes[-1].shape[:2], len(inputs) - attributes["num_scan_inputs"]
    rows = []
    for i, length in enumerate([longest] * batch if lengths is None else on_host(queue, lengths).tolist()):
        require(0 <= length <= longest, f"a sequence length of {length} is outside 0 to {longest}")
        items = [copies.slice_at(queue, x, 0, i) for x in wholes]
        row = _scan(call, body, items, attributes.get("directions"), length)
        for k, x in enumerate(row[first:], first):
            row[k] = copies.join(queue, [x, np.zeros((longest - length, *x.shape[1:]), x.dtype.numpy)], 0)
        rows.append(row)
    return [copies.stack(queue, [row[k] for row in rows], 0) for k in range(body.outputs)]


def sequence_map(call: Call) -> Sequence[RunValue]:
    body = _Body(call)
    lengths = sorted({len(given) for given in body.inputs if isinstance(given, list)})
    require(len(lengths) == 1, f"its sequences have different lengths, {lengths}")
    rows = [
        body([given[i] if isinstance(given, list) else given for given in body.inputs])
        for i in range(lengths[0])
    ]
    return [[row[k] for row in rows] for k in range(body.outputs)]
