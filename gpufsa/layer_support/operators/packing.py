"""Pack and Unpack: small codes as a stream of bits, lowest first."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.errors import UnsupportedError
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, ceil_div, require
from gpufsa.core.tensor import Map, Tensor, constant
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import Sizes, operator
from gpufsa.layer_support.tools import axis_of, replaced, single

WORDS = (DataType.U8, DataType.U32)


class _Groups:
    """`size` digits of base `radix` form one number of `width` bits."""

    def __init__(self, bits: int | None, radix: int | None, size: int | None) -> None:
        if bits is not None:
            require(radix is None and size is None, "bits excludes radix and group_size")
            require(1 <= bits <= 8, f"bits is {bits}, not from 1 to 8")
            radix, size = 1 << bits, 1
        require(radix is not None and size is not None, "it needs bits, or radix and group_size")
        assert radix is not None and size is not None
        fits = 2 <= radix <= 256 and 1 <= size < 63 and radix**size < 2**63
        require(fits, f"radix {radix} and group_size {size} are out of range")
        self.radix, self.size, self.width = radix, size, (radix**size - 1).bit_length()
        self.dtype = DataType.U32 if self.width < 32 else DataType.U64
        self.powers = constant([radix**j for j in range(size)], self.dtype)

    def words(self, codes: Size, word: DataType) -> Size:
        bits = ceil_div(codes, self.size) * self.width
        if bits >= 2**31 - 64:
            raise UnsupportedError("a row has more bits than kernels can index")
        return ceil_div(bits, word.bits)

    def moved(self, value: Expr, up: Size) -> Expr:
        """A value shifted up by so many bits, or down if they are negative."""
        value, steps = expr.cast(value, self.dtype), expr.as_expr(up, DataType.S32)
        size = expr.cast(abs(steps), self.dtype)
        return expr.where(steps < 0, value >> size, value << size)


def _overlapping(span: int, piece: int) -> int:
    """The most pieces of a stream that a span of it can touch."""
    return span // piece if span % piece == 0 else (span + piece - 2) // piece + 1


@operator("Pack", types=[DataType.U8])
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Tensor:
    groups, axis, word = (
        _Groups(bits, radix, group_size),
        axis_of(axis, x.rank),
        DataType.from_onnx(output_type),
    )
    require(word in WORDS, f"output_type is {word}, not uint8 or uint32")

    def element(i: Shape) -> Expr:
        first_bit = i[axis] * word.bits

        def part(step: Shape) -> Expr:
            group = first_bit // groups.width + step[0]

            def digit(j: Shape) -> Expr:
                position = group * groups.size + j[0]
                code = expr.select(position < x.shape[axis], x[replaced(i, axis, position)], 0)
                return expr.cast(code, groups.dtype) * groups.powers[j]

            return groups.moved(expr.reduce("sum", [groups.size], digit), group * groups.width - first_bit)

        return expr.cast(expr.reduce("sum", [_overlapping(word.bits, groups.width)], part), word)

    return Map(replaced(x.shape, axis, groups.words(x.shape[axis], word)), element)


@operator("Unpack", types=WORDS)
def unpack(
    x: Tensor,
    count: Sizes,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    groups, axis, codes = _Groups(bits, radix, group_size), axis_of(axis, x.rank), single("count", count)
    words = groups.words(codes, x.dtype)
    # A count that only a run can tell is taken to be two or more until then.
    undecided = x.empty and not isinstance(codes, int)
    require(
        undecided or x.shape[axis] == words, f"{codes} codes take {words} words, but the input is {x.info}"
    )

    def element(i: Shape) -> Expr:
        first_bit = i[axis] // groups.size * groups.width
        number = expr.const(0, groups.dtype)
        for step in range(_overlapping(groups.width, x.dtype.bits)):
            position = first_bit // x.dtype.bits + step
            word = expr.select(position < x.shape[axis], x[replaced(i, axis, position)], 0)
            number = number + groups.moved(word, step * x.dtype.bits - first_bit % x.dtype.bits)
        digits = (number & (1 << groups.width) - 1) / groups.powers[i[axis] % groups.size]
        return expr.cast(expr.apply("rem", digits, groups.radix), DataType.U8)

    return Map(replaced(x.shape, axis, codes), element)
