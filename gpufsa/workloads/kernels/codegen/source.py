"""A rendered kernel, in parts that can be put together as a kernel or as a function."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpufsa.core.expr import Check
from gpufsa.core.sizes import Index, Size
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.kernels.family import Kernel, LocalArray

# Unless told the width, LLVM splits 512-bit vectors in a function that is not a kernel.
OUT_OF_LINE = "static __attribute__((noinline, min_vector_width(512)))"


@dataclass(frozen=True)
class SizeArgument:
    size: Index
    wide: bool


@dataclass(frozen=True)
class ImageArgument:
    """A tensor's buffer as an image, whose texels are four of its elements."""

    tensor: Tensor


@dataclass(frozen=True)
class StatusArgument:
    """The word in which kernels report a failed `Check`."""


# A check stands for the code that a kernel writes to the status word if it fails.
Argument = Tensor | ImageArgument | SizeArgument | StatusArgument | Check


def underlying(argument: Argument) -> Argument:
    """The tensor behind an image, or any other argument itself."""
    return argument.tensor if isinstance(argument, ImageArgument) else argument


class Parameter(NamedTuple):
    ctype: str
    name: str
    restrict: bool = False

    def __str__(self) -> str:
        return (
            f"{self.ctype}{'' if self.ctype.endswith('*') else ' '}{'restrict ' * self.restrict}{self.name}"
        )


@dataclass(frozen=True, eq=False)
class Source:
    """`body` expects the parameters, the kernel's local arrays, and the variables `group` and `thread`.

    `helpers` are the functions that it calls, by name. `grid` is the kernel's, and each of its work-groups
    is launched as `spacing` of them.
    """

    kernel: Kernel
    parameters: Mapping[Argument, Parameter]
    body: str
    helpers: Mapping[str, str]
    grid: tuple[Size, ...]
    spacing: int

    @cached_property
    def _definition(self) -> str:
        parameters = [*map(str, self.parameters.values())]
        if self.kernel.repeats is not None:
            parameters.append("const int repeat")
        group = "get_group_id(0)"
        lines = []
        if self.spacing > 1:
            lines.append(f"if (({group} + 1) % {self.spacing}) return;")
            group += f" / {self.spacing}"
        lines.append(f"const uint group = {group}, thread = get_local_id(0);")
        lines += [f"local {declaration(array)};" for array in self.kernel.local_arrays]
        return function_text(parameters, [*lines, self.body])

    @cached_property
    def name(self) -> str:
        """Equal kernels have equal names, and so are built once."""
        digest = hashlib.sha256(f"{self.kernel.threads}{self._definition}".encode()).hexdigest()
        return f"{self.kernel.template}_{digest[:12]}"

    @property
    def text(self) -> str:
        """The source as a kernel."""
        attribute = f"__attribute__((reqd_work_group_size({self.kernel.threads}, 1, 1)))"
        if self.kernel.sub_group_size:
            attribute += f" __attribute__((intel_reqd_sub_group_size({self.kernel.sub_group_size})))"
        return f"kernel {attribute}\nvoid {self.name}{self._definition}"


def declaration(array: LocalArray) -> str:
    aligned = f" __attribute__((aligned({array.alignment})))" if array.alignment else ""
    return f"{array.ctype} {array.name}{dimensions(array.shape)}{aligned}"


def dimensions(shape: Iterable[int]) -> str:
    return "".join(f"[{n}]" for n in shape)


def function_text(parameters: Iterable[object], statements: Iterable[str]) -> str:
    """What follows a function's name."""
    listed = ",".join(f"\n    {parameter}" for parameter in parameters)
    return f"({listed}) {{\n" + indented("\n".join(statements), 1) + "}\n"


@lru_cache(64)
def indented(text: str, depth: int = 0) -> str:
    """Lines of C, indented by their braces, with no empty ones."""
    lines: list[str] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("else") and lines[-1].endswith("}"):
            lines[-1] += f" {line}"
        else:
            lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
