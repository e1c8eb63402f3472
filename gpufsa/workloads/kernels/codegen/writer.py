"""Rendering a kernel's template, with hooks for the expressions that are fused into it."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from gpufsa.core.expr import Check, Expr
from gpufsa.core.sizes import Size
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.kernels.codegen import c_types, rough
from gpufsa.workloads.kernels.codegen.block import Block
from gpufsa.workloads.kernels.codegen.source import (
    OUT_OF_LINE,
    Argument,
    ImageArgument,
    Parameter,
    SizeArgument,
    Source,
    StatusArgument,
    function_text,
    indented,
)
from gpufsa.workloads.kernels.family import Context, Kernel, Store

_KERNELS = Path(__file__).parent.parent
_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted({path.parent for path in _KERNELS.glob("*/*.cl")})),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    autoescape=False,
    auto_reload=False,
    optimized=False,  # Folding constants takes longer than it saves.
)
_templates.globals.update(lanes=c_types.lanes, ctype=c_types.register)
# The methods of the writer that templates call.
_HOOKS = ("assign", "buffer", "element", "helper", "shared_function", "store", "vector_at")


def helper_macros() -> jinja2.Template:
    """The largest template, which is compiled when it is first asked for."""
    return _templates.get_template("helpers.cl")


def _add_helper(helpers: dict[str, str], macro: str, *arguments: Any) -> str:
    name, needed = _helper(macro, *arguments)
    helpers.update(needed)
    return name


@functools.lru_cache(maxsize=None, typed=True)
def _helper(macro: str, *arguments: Any) -> tuple[str, dict[str, str]]:
    """A helper's name, and its text after that of the helpers which it calls."""
    name, needed = "_".join(["fsa", macro, *map(str, arguments)]).lower(), dict[str, str]()
    module = helper_macros().make_module({"helper": functools.partial(_add_helper, needed)})
    needed[name] = indented(getattr(module, macro)(name, *arguments))
    return name, needed


class KernelWriter:
    """Renders one kernel, and collects its parameters and helpers on the way.

    Without `restrict`, the buffers that the kernel writes may be the same.
    """

    def __init__(self, kernel: Kernel, context: Context, restrict: bool = True) -> None:
        self.kernel, self.storage, self.target = kernel, context.storage, context.target
        self._context, self._restrict = context, restrict
        self._arguments: dict[Argument, str] = {}
        self._written: set[Tensor] = set()
        self._helpers: dict[str, str] = {}
        self._numbers, self._roles = itertools.count(), Counter[str]()

    def fresh(self, prefix: str) -> str:
        """The name of a new variable."""
        return f"{prefix}{next(self._numbers)}"

    def _argument(self, argument: Argument, role: str) -> str:
        if argument not in self._arguments:
            self._arguments[argument] = f"{role}{self._roles[role]}"
            self._roles[role] += 1
        return self._arguments[argument]

    def buffer(self, tensor: Tensor, write: bool = False, role: str = "") -> str:
        """The pointer to a tensor's elements."""
        if write:
            self._written.add(tensor)
        role = role or ("output" if tensor in self.kernel.writes else "input")
        return self._argument(tensor, "weights" if tensor.constant else role)

    def image(self, tensor: Tensor) -> str:
        """The image through which a tensor of floats or halves can be read."""
        return self._argument(ImageArgument(tensor), "image")

    def element(self, tensor: Tensor) -> str:
        """The C type of a tensor's elements in memory."""
        return c_types.stored(self.storage[tensor].dtype)

    def vector_at(self, tensor: Tensor, pointer: str, width: int) -> str:
        """The aligned vector at a pointer into a tensor, as it is computed with."""
        return c_types.load(pointer, self.storage[tensor].dtype, width, True, self.helper)

    def size(self, size: Size, wide: bool = False) -> str:
        """A size in C: a number, or an argument."""
        return str(size) if isinstance(size, int) else self._argument(SizeArgument(size, wide), "size")

    def passed(self, argument: Argument) -> str:
        """The parameter that holds an argument other than a tensor."""
        if isinstance(argument, SizeArgument):
            return self.size(argument.size, argument.wide)
        return self._argument(argument, "check" if isinstance(argument, Check) else "status")

    def report(self, check: Check) -> str:
        """The statement that ends the run in a check's error."""
        return f"atomic_max({self.passed(StatusArgument())}, {self.passed(check)});"

    def helper(self, macro: str, *arguments: Any) -> str:
        """The name of a function that a macro in helpers.cl defines."""
        return _add_helper(self._helpers, macro, *arguments)

    def shared_function(self, parameters: Iterable[str], body: str) -> str:
        """The name of a procedure that is compiled once, however many kernels call it."""
        text = function_text(parameters, [body])
        name = f"fsa_shared_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        self._helpers[name] = f"{OUT_OF_LINE}\nvoid {name}{text}"
        return name

    def assign(self, destination: str, value: Any, width: int = 1) -> str:
        """Statements that assign an expression or index. "{}" in `destination` marks the value.

        `value` may also be a function that adds statements to a `Block`, and returns the C for its result.
        """
        block = Block(self)
        if callable(value):
            text = value(block)
        else:
            text = block.value(value, width) if isinstance(value, Expr) else block.index(value)
        last = destination.replace("{}", text) if "{}" in destination else f"{destination} = {text}"
        return "\n".join([*block.lines, f"{last};"])

    def store(self, *stores: Store) -> str:
        """Statements that do some stores, which share their common subexpressions."""
        block = Block(self)
        block.rough = rough.operations(stores, self._context)
        for store in stores:
            block.store(*store)
        return "\n".join(block.lines)

    def render(self, **values: Any) -> Source:
        """The kernel's source. Its template gets `values` too."""
        kernel, hooks = self.kernel, {name: getattr(self, name) for name in _HOOKS}
        sizes = self._declare_sizes()
        template = _templates.get_template(f"{kernel.template}.cl")
        body = "\n".join(
            [*sizes, template.render(kernel=kernel, schedule=kernel.schedule, **hooks, **values)]
        )
        parameters = {argument: self._parameter(argument, name) for argument, name in self._arguments.items()}
        if "double" in body or any("double" in parameter.ctype for parameter in parameters.values()):
            self._helpers = {"fp64": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable", **self._helpers}
        for name in kernel.extensions:
            self._helpers[name] = f"#ifdef {name}\n#pragma OPENCL EXTENSION {name} : enable\n#endif"
        spacing = self.target.profile.group_spacing if kernel.long_groups else 1
        return Source(kernel, parameters, body, self._helpers, kernel.grid, spacing)

    def _declare_sizes(self) -> list[str]:
        """Make parameters of the kernel's dynamic sizes, and return the declarations of the others."""
        fixed, lines = [], []
        for name, size in self.kernel.sizes.items():
            if isinstance(size, int):
                fixed.append(f"{name} = {size}")
            elif (first := self._arguments.setdefault(SizeArgument(size, False), name)) != name:
                lines.append(f"const int {name} = {first};")
        return [f"enum {{ {', '.join(fixed[i : i + 7])} }};" for i in range(0, len(fixed), 7)] + lines

    def _parameter(self, argument: Argument, name: str) -> Parameter:
        if isinstance(argument, StatusArgument):
            return Parameter("global int *", name)
        if isinstance(argument, ImageArgument):
            return Parameter("read_only image1d_buffer_t", name)
        if not isinstance(argument, Tensor):
            wide = isinstance(argument, SizeArgument) and argument.wide
            return Parameter("const long" if wide else "const int", name)
        if argument in self._written:
            return Parameter(f"global {self.element(argument)} *", name, self._restrict)
        return Parameter(f"global const {self.element(argument)} *", name, restrict=True)
