"""Statements that compute expressions, on scalars or on vectors.

An expression that depends on a `Lane` stands for several neighbouring elements. It becomes
vector code where loads are contiguous and the operations have vector forms, and a short
loop over the lanes where not.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpufsa.core import expr
from gpufsa.core.division import Call
from gpufsa.core.expr import Expr, Lifted
from gpufsa.core.rewrite import Rewriter, operands_first, substitute, walk
from gpufsa.core.sizes import Atom, Index, Size, Var, by_varying, non_negative, same
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.code_size import MAX_BLENDED
from gpufsa.workloads.kernels.codegen import c_types, rough
from gpufsa.workloads.kernels.codegen.lanes import (
    Lane,
    holds_in_all_lanes,
    is_multiple,
    is_vector_index,
    lane_of,
    row_of_gather,
    run_start,
    same_in_all_lanes,
    width_of,
)
from gpufsa.workloads.kernels.codegen.saturation import saturation

if TYPE_CHECKING:
    from gpufsa.workloads.kernels.codegen.writer import KernelWriter

# The vectors of 16 bytes that weights are read in.
_CHUNKS = ((DataType.F16, 8), (DataType.F32, 4), (DataType.U32, 4))


def _as_where(e: Expr) -> Expr:
    return expr.where(*e.args) if e.op == "select" else e


def _multiply_add(e: Expr) -> list[Expr]:
    """a, b and c if an expression is a * b + c on floats, else nothing."""
    if e.op == "add" and e.dtype.is_float:
        for product, other in (e.args, e.args[::-1]):
            if product.op == "mul":
                return [*product.args, other]
    return []


class Block:
    """A run of statements. Equal subexpressions are computed once per C scope."""

    def __init__(self, kernel: KernelWriter) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self._unrolls_lanes = kernel.target.profile.unroll_lanes
        self._known: ChainMap[Any, str] = ChainMap()
        # The operations whose last bits do not matter.
        self.rough: Collection[Expr] = ()

    @contextlib.contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        self.lines.append(f"{opening} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append("}")

    @contextlib.contextmanager
    def each_lane(self, found: Lane, unroll: bool = False) -> Iterator[tuple[str, Rewriter]]:
        name = self.kernel.fresh("lane")
        if unroll or self._unrolls_lanes:
            self.lines.append("#pragma unroll")
        with self.scope(f"for (int {name} = 0; {name} < {found.extent}; ++{name})"):
            yield name, Rewriter({found: Index.of(Var(found.extent, name))})

    def _define(self, ctype: str, text: str, prefix: str = "t") -> str:
        name = self.kernel.fresh(prefix)
        self.lines.append(f"const {ctype} {name} = {text};")
        return name

    def index(self, size: Size) -> str:
        """An index as a C expression: an int, or a vector of them if it holds a lane."""
        parts = []
        for monomial, coefficient in reversed(by_varying(size).items()):
            factors = [self._atom(atom) for atom in monomial]
            negative = isinstance(coefficient, int) and coefficient < 0
            coefficient = -coefficient if negative else coefficient
            if not (factors and same(coefficient, 1)):
                factors.append(self.kernel.size(coefficient))
            parts.append(("- " if negative else "+ ") + " * ".join(factors))
        return " ".join(parts).removeprefix("+ ")

    def _atom(self, atom: Atom) -> str:
        width = width_of(atom)
        if isinstance(atom, Lane):
            return f"(int{width})({', '.join(map(str, range(width)))})"
        if isinstance(atom, Var):
            assert atom.name, "a loop variable was left unbound"
            return atom.name
        if atom not in self._known:
            if isinstance(atom, Lifted):
                text = c_types.converted(self.value(atom.args[0]), "int", width)
            else:
                assert isinstance(atom, Call)
                text = self._call(atom)
            self._known[atom] = self._define(f"int{c_types.lanes(width)}", text, "i")
        return self._known[atom]

    def _call(self, atom: Call) -> str:
        a, b = map(self.index, atom.args)
        if n := c_types.lanes(width_of(atom)):
            a, b = f"(int{n})({a})", f"(int{n})({b})"
        if atom.op in ("min", "max"):
            return f"{atom.op}({a}, {b})"
        if n:
            return f"as_int{n}(as_uint{n}({a}) {atom.op[0]} as_uint{n}({b}))"
        if non_negative(atom.args[0]):
            return f"(uint)({a}) {atom.op[0]} {b if b.isalnum() else f'({b})'}"
        return f"{self.kernel.helper('floor_div' if atom.op == '//' else 'floor_mod')}({a}, {b})"

    def value(self, e: Expr, width: int = 1) -> str:
        """The name of a variable that holds an expression, spread to `width` if it is scalar."""
        if e.op == "const":
            text = c_types.literal(e.value, e.dtype)
        elif e.op == "named":
            text = e.attr
        else:
            if e not in self._known:
                for part in operands_first(e, self._missing_operands):
                    if part not in self._known:
                        self._known[part] = self._compute(part, width_of(part))
            text = self._known[e]
        if width_of(e) >= width:
            return text
        if not e.dtype.is_float and e.op != "const" and any(n.dtype is DataType.BOOL for n in walk(e)):
            text = c_types.opaque(text, e.dtype, self.kernel.helper)
        return f"(({c_types.register(e.dtype, width)})({text}))"

    def _missing_operands(self, e: Expr) -> list[Expr]:
        """The values that an expression needs in this scope, and that have no variable yet."""
        if e.op in ("select", "reduce") or (lane_of(e) and not self._has_vector_form(e)):
            return []
        operands = _multiply_add(e) or [a for a in e.args if isinstance(a, Expr)]
        if found := saturation(e, self.kernel.target):
            operands = [found.value]
        return [a for a in operands if a.op not in ("const", "named") and a not in self._known]

    def _compute(self, e: Expr, width: int) -> str:
        if width > 1 and not self._has_vector_form(e):
            return self._lane_by_lane(e)
        if e.op == "select":
            return self._select(e, width)
        if e.op == "reduce":
            return self._reduce(e, width)
        if e.op == "check":
            holds = self.value(e.args[0])
            fails = f"any({holds} == 0)" if lane_of(e.args[0]) else f"!{holds}"
            self.lines.append(f"if ({fails}) {self.kernel.report(e.attr)}")
            return self.value(e.args[1], width)
        return self._define(c_types.register(e.dtype, width), self._formula(e, width))

    def _has_vector_form(self, e: Expr) -> bool:
        if not self.kernel.target.wide_built_ins and e.op not in c_types.WITHOUT_CALLS:
            bits = max(32, *(a.dtype.bits for a in (e, *e.args) if isinstance(a, Expr)))
            if bits * width_of(e) > 256:
                return False
        if e.op == "load":
            offset = self.kernel.storage.offset(e.attr, e.args)
            if run_start(offset) is not None:
                return c_types.computes_vectors(self.kernel.storage[e.attr].dtype)
            # Strided offsets fold away in an unrolled loop. Those from data are worth a vector.
            gathers = any(lane_of(n) for n in walk(offset)) and is_vector_index(offset)
            return gathers and c_types.computes_vectors(e.dtype)
        if e.op in ("index", "test") and not is_vector_index(e.args[0]):
            return False
        if (e.op == "reduce" and lane_of(*e.args[1:])) or not c_types.has_vector_form(e.op, e.dtype):
            return False
        return all(c_types.computes_vectors(a.dtype) for a in (e, *e.args) if isinstance(a, Expr))

    def _lane_by_lane(self, e: Expr) -> str:
        found, name = lane_of(e), self.kernel.fresh("lanes")
        self.lines.append(f"{c_types.register(e.dtype)} {name}[{found.extent}];")
        # Left to itself, LLVM 14 can take minutes over a few dozen loops of strided loads.
        with self.each_lane(found, unroll=e.op == "load") as (position, scalar):
            self.lines.append(f"{name}[{position}] = {self.value(self._unnamed(e, scalar, position))};")
        return self._define(c_types.register(e.dtype, found.extent), f"vload{found.extent}(0, {name})")

    def _unnamed(self, e: Expr, scalar: Rewriter, position: str) -> Expr:
        """An expression at one lane, taking that lane of the template's vector variables."""
        vectors = [n for n in walk(e) if n.op == "named" and lane_of(n)]
        picks = {
            n: expr.named(f"(({c_types.register(n.dtype)} *)&{n.attr})[{position}]", n.dtype) for n in vectors
        }
        return scalar(substitute(e, picks) if picks else e)

    def _formula(self, e: Expr, width: int) -> str:
        kernel = self.kernel
        if e in self.rough:
            return self._roughly(e, width)
        match e.op:
            case "load":
                return self._load(e.attr, kernel.storage.offset(e.attr, e.args), width)
            case "index":
                size = e.args[0]
                text = f"({self.index(size)})" if size.varying else kernel.size(size, wide=True)
                return self._cast(text, DataType.S32 if size.varying else DataType.S64, e.dtype, width)
            case "test":
                return c_types.truth(
                    f"{self.index(e.args[0])} {e.attr} 0", DataType.S32, width, kernel.helper
                )
            case "cast" if found := saturation(e, kernel.target):
                return found.in_c(self.value(found.value, width), width, kernel.helper)
            case "cast":
                return self._cast(self.value(e.args[0]), e.args[0].dtype, e.dtype, width)
            case "bitcast":
                return c_types.bitcast(self.value(e.args[0]), e.args[0].dtype, e.dtype, width, kernel.helper)
            case "where":
                a, b = (self.value(a, width) for a in e.args[1:])
                test = self.value(e.args[0])
                if lane_of(e.args[0]) and e.dtype.bits == 64:
                    test = c_types.converted(test, "long", width)
                return f"{test} != 0 ? {a} : {b}"
            case "add" if parts := _multiply_add(e):
                # One C expression, so that the compiler may fuse the multiplication.
                a, b, c = (self.value(part, width) for part in parts)
                return f"{a} * {b} + {c}"
            case "div" | "sqrt" if c_types.register(e.dtype) == "float" and not kernel.target.exact_division:
                # A floor, a comparison or a tie may hang on the last bit, here or in a later kernel.
                arguments = ", ".join(self.value(a, width) for a in e.args)
                return f"{kernel.helper(f'rounded_{e.op}', width)}({arguments})"
            case "maximum" | "minimum" if e.args[1].op == "const" and e.args[1].value == e.args[1].value:
                a, b = (self.value(a, width) for a in e.args)
                return f"{a} {'<' if e.op == 'maximum' else '>'} {b} ? {b} : {a}"
        operands = [self.value(a, width) for a in e.args]
        return c_types.operation(
            e.op, e.args[0].dtype, operands, width, kernel.helper, kernel.target.profile.slow_functions
        )

    def _roughly(self, e: Expr, width: int) -> str:
        op, operands = e.op, e.args
        if op == "div" and (reciprocal := rough.reciprocal(operands[1])) is not None:
            return f"{self.value(operands[0], width)} * {self.value(reciprocal, width)}"
        if op == "div" and operands[0] is expr.const(1, e.dtype):
            op, operands = "inverse", operands[1:]
        function = self.kernel.helper(f"rough_{op}", width, "ptx" if self.kernel.target.ptx else "c")
        return f"{function}({', '.join(self.value(a, width) for a in operands)})"

    def _cast(self, text: str, source: DataType, to: DataType, width: int) -> str:
        widens = c_types.register(source) == "int" and to.is_integer and to.bits == 64
        if widens and not self.kernel.target.sound_widening:
            text, source = f"upsample({text} >> 31, as_uint{c_types.lanes(width)}({text}))", DataType.S64
        return c_types.cast(text, source, to, width, self.kernel.helper)

    def _place(self, tensor: Tensor, offset: Size, width: int, write: bool) -> tuple[str, str, bool]:
        """The buffer, the first element's offset, and whether a vector there is aligned."""
        start = offset if width == 1 else run_start(offset)
        assert start is not None
        kernel = self.kernel
        # Intermediates count as inputs, so that a kernel can serve both.
        nbytes = width * kernel.storage[tensor].dtype.itemsize
        starts_aligned = write or tensor.constant or nbytes <= kernel.target.profile.input_alignment
        return kernel.buffer(tensor, write), self.index(start), starts_aligned and is_multiple(start, width)

    def _load(self, tensor: Tensor, offset: Size, width: int) -> str:
        dtype = self.kernel.storage[tensor].dtype
        if width == 1:
            return c_types.element(self.kernel.buffer(tensor), self.index(offset), dtype, self.kernel.helper)
        if run_start(offset) is None:
            return self._gather(tensor, offset, width)
        buffer, at, aligned = self._place(tensor, offset, width, write=False)
        if self._is_streamed(tensor, width, aligned):
            words = f"{self.kernel.helper('streamed')}((global const uint4 *)({buffer} + ({at})))"
            is_half = dtype is DataType.F16
            unpack = self.kernel.helper("unpack_halves", 8) if is_half else f"as_{c_types.register(dtype, 4)}"
            return f"{unpack}({words})"
        if self._in_words(dtype, width, aligned):
            words = f"*(global const uint{c_types.lanes(width // 2)} *)({buffer} + ({at}))"
            return f"{self.kernel.helper('unpack_halves', width)}({words})"
        return c_types.load(f"{buffer} + ({at})", dtype, width, aligned, self.kernel.helper)

    def _gather(self, tensor: Tensor, offset: Size, width: int) -> str:
        """A vector, element by element. Gathers from several rows at the same columns share those."""
        buffer, dtype = self.kernel.buffer(tensor), self.kernel.storage[tensor].dtype
        if not same(row := row_of_gather(offset), 0):
            buffer, offset = f"({buffer} + ({self.index(row)}))", offset - row
        places = self._define(f"int{width}", self.index(offset), "i")
        parts = (c_types.element(buffer, f"{places}.s{i:x}", dtype, self.kernel.helper) for i in range(width))
        return f"({c_types.register(dtype, width)})({', '.join(parts)})"

    def _is_streamed(self, tensor: Tensor, width: int, aligned: bool) -> bool:
        writer = self.kernel
        is_chunk = aligned and (writer.storage[tensor].dtype, width) in _CHUNKS
        return is_chunk and writer.target.has_tensor_cores and writer.kernel.streams(tensor)

    def _in_words(self, dtype: DataType, width: int, aligned: bool) -> bool:
        return dtype is DataType.F16 and width > 1 and aligned and self.kernel.target.has_tensor_cores

    def _select(self, e: Expr, width: int) -> str:
        test = same_in_all_lanes(e.args[0])
        whole = holds_in_all_lanes(test)
        if whole is None:
            return self._lane_by_lane(e)
        name = self.kernel.fresh("t")
        self.lines.append(f"{c_types.register(e.dtype, width)} {name};")
        with self.scope(f"if ({self.value(whole)})"):
            self.lines.append(f"{name} = {self.value(e.args[1], width)};")
        with self.scope("else"):
            if not lane_of(test):
                self.lines.append(f"{name} = {self.value(e.args[2], width)};")
            elif self._unrolls_lanes or (in_bounds := self._loads_in_bounds(e)) is None:
                self.lines.append(f"{name} = {self._lane_by_lane(e)};")
            else:
                with self.scope(f"if ({self.value(in_bounds)})"):
                    self.lines.append(f"{name} = {self.value(Rewriter({}, _as_where)(e), width)};")
                with self.scope("else"):
                    self.lines.append(f"{name} = {self._lane_by_lane(e)};")
        return name

    def _loads_in_bounds(self, e: Expr) -> Expr | None:
        """A test for its being safe to compute all branches in all lanes, where that is cheap.

        A vector that overhangs the end of a row mostly still lies within its tensor.
        """
        nodes = list(itertools.islice(walk(e), MAX_BLENDED + 1))
        if len(nodes) > MAX_BLENDED or any(n.op in ("reduce", "check") for n in nodes):
            return None
        tests = []
        for load in (n for n in nodes if n.op == "load"):
            offset = self.kernel.storage.offset(load.attr, load.args)
            start = run_start(offset) if lane_of(offset) else offset
            if start is None or (isinstance(offset, Index) and offset.from_data):
                return None
            tests += [start >= 0, start + width_of(offset) <= load.attr.size]
        return expr.all_of(*tests)

    def _reduce(self, e: Expr, width: int) -> str:
        kind, name = e.attr[0], self.kernel.fresh("acc")
        start = self.value(expr.identity(kind, e.dtype), width)
        self.lines.append(f"{c_types.register(e.dtype, width)} {name} = {start};")
        counts = [self.index(count) for _, count in expr.loops_of(e)]
        renamed = {v: Var(v.extent, self.kernel.fresh("r")) for v, _ in expr.loops_of(e)}
        tiling = self.kernel.target.profile.tiling
        if len(counts) > 1 and tiling and tiling.unroll:
            # A compiler that unrolled a whole window would load it all first, into too few registers.
            self.lines.append("#pragma unroll 1")
        with contextlib.ExitStack() as loops:
            for v, count in zip(renamed.values(), counts, strict=True):
                loops.enter_context(self.scope(f"for (int {v.name} = 0; {v.name} < {count}; ++{v.name})"))
            term = substitute(e.args[0], {old: Index.of(new) for old, new in renamed.items()})
            so_far = expr.named(name, e.dtype, *([Index.of(lane_of(e))] if width > 1 else []))
            self.lines.append(f"{name} = {self.value(expr.apply(expr.COMBINE[kind], term, so_far), width)};")
        return name

    def store(self, tensor: Tensor, index: Sequence[Size], e: Expr, guard: Any = True) -> None:
        """tensor[index] = e, in the lanes where the guard holds. Nothing is read in the others."""
        offset = self.kernel.storage.offset(tensor, index)
        guard = same_in_all_lanes(expr.as_expr(guard))
        dtype = self.kernel.storage[tensor].dtype
        found = lane_of(offset, guard, e)
        whole = holds_in_all_lanes(guard)
        if found and not (whole is not None and lane_of(offset) and c_types.has_vectors(dtype)):
            return self._store_lanes(tensor, index, e, guard)
        assert whole is not None
        with self.scope(f"if ({self.value(whole)})") if whole.op != "const" else contextlib.nullcontext():
            if whole.op != "const" or whole.value:
                self._write(tensor, offset, self.value(e, width_of(offset)))
        if lane_of(guard) and whole.op == "const" and not whole.value:
            self._store_lanes(tensor, index, e, guard)
        elif lane_of(guard):
            with self.scope("else"):
                self._store_lanes(tensor, index, e, guard)
        return None

    def _store_lanes(self, tensor: Tensor, index: Sequence[Size], e: Expr, guard: Expr) -> None:
        with self.each_lane(lane_of(*index, guard, e)) as (position, scalar):
            self.store(tensor, [scalar(i) for i in index], self._unnamed(e, scalar, position), scalar(guard))

    def _write(self, tensor: Tensor, offset: Size, text: str) -> None:
        dtype, width = self.kernel.storage[tensor].dtype, width_of(offset)
        if width > 1 and run_start(offset) is None:
            # The values are a vector, but their places are not neighbours.
            name = self.kernel.fresh("lanes")
            self.lines.append(f"{c_types.register(dtype)} {name}[{width}];")
            self.lines.append(f"vstore{width}({text}, 0, {name});")
            with self.each_lane(lane_of(offset)) as (position, scalar):
                self._write(tensor, scalar(offset), f"{name}[{position}]")
            return
        buffer, at, aligned = self._place(tensor, offset, width, write=True)
        if self._in_words(dtype, width, aligned):
            words = f"*(global uint{c_types.lanes(width // 2)} *)({buffer} + ({at}))"
            self.lines.append(f"{words} = {self.kernel.helper('pack_halves', width)}({text});")
            return
        if dtype is DataType.F16:
            form = f"vstore{'a' * (aligned and width > 1)}_half{c_types.lanes(width)}_rte"
            self.lines.append(f"{form}({text}, 0, {buffer} + ({at}));")
            return
        text = c_types.encoded(text, dtype, width, self.kernel.helper)
        if width == 1:
            self.lines.append(f"{buffer}[{at}] = {text};")
        elif aligned:
            self.lines.append(f"*(global {c_types.stored(dtype)}{width} *)({buffer} + ({at})) = {text};")
        else:
            self.lines.append(f"vstore{width}({text}, 0, {buffer} + ({at}));")
