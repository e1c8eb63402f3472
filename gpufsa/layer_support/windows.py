"""Sliding windows: the geometry that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpufsa.core.division import larger
from gpufsa.core.sizes import Shape, Size, ceil_div, require
from gpufsa.core.types import show_shape
from gpufsa.layer_support.tools import one_of

PADDING_RULES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> list[int]:
    """An attribute that has `count` entries, none below its default."""
    values = list(values) if values else [default] * count
    require(len(values) == count, f"{name} has {len(values)} entries, but needs {count}")
    require(min(values, default=default) >= default, f"{name} {values} has an entry below {default}")
    return values


@dataclass(frozen=True)
class Window:
    """Where each output position reads."""

    output: Shape
    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape

    def source(self, position: Sequence[Size], tap: Sequence[Size]) -> Shape:
        """The input position, which may lie in the padding."""
        parts = zip(position, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(o * stride + t * dilation - pad for o, stride, t, dilation, pad in parts)


def window(
    spatial: Shape,
    kernel: Sequence[Size],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Window:
    """Apply ONNX's padding rules."""
    rank = len(spatial)
    require(len(kernel) == rank, f"the kernel has {len(kernel)} axes, but the input has {rank}")
    require(all(k >= 1 for k in kernel), f"the kernel {show_shape(kernel)} is empty")
    auto_pad = one_of("auto_pad", auto_pad or "NOTSET", PADDING_RULES)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    axes = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before: Size = pads[axis]
        after: Size = pads[axis + rank]
        if auto_pad.startswith("SAME"):
            output = ceil_div(size, stride)
            total = larger((output - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            room = size + before + after - span
            output = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
            # A window may overhang the padding, but may not start in it.
            if ceil_mode and (output - 1) * stride >= size + before:
                output -= 1
            require(output >= 0, f"the kernel spans {span}, but axis {axis + 2} has only {size}")
        axes.append((output, before, after))
    outputs, befores, afters = zip(*axes, strict=True) if axes else ((), (), ())
    return Window(outputs, tuple(kernel), strides, dilations, befores, afters)
