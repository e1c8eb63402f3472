"""Integer polynomials: the one algebra for symbolic sizes and for index arithmetic.

A `Size` is an int or an `Index`, a sum of products of atoms. Equal polynomials are the
same object. A size that holds no loop variable may be compared like an int: when the
answer cannot be proved, it comes from the sizes at hand and is recorded as a guard, and
whatever was planned holds for all sizes that pass the guards.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from gpufsa.core.errors import ModelError, Undetermined
from gpufsa.core.formulas import TESTS
from gpufsa.core.weak import Interned

Size: TypeAlias = "int | Index"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Bounds: TypeAlias = "tuple[Size | None, Size | None]"
NOTHING: frozenset[Any] = frozenset()

_serials = itertools.count()
_interned: Interned[Index] = Interned()
_by_serial = operator.attrgetter("serial")


class Scope:
    """The current values of some symbols, and the guards met while planning with them.

    In a nominal scope the values are stand-ins, good for describing a model only, and its
    guards are guesses. `least` is the smallest value that proofs allow for a symbol.
    """

    def __init__(self, nominal: bool = False, least: int | None = None) -> None:
        self.nominal = nominal
        # A stand-in serves for the runs in which the size is 1, too.
        self.least = (1 if nominal else 2) if least is None else least
        # Whether a guess has decided how many axes a tensor has.
        self.rank_guessed = False
        self.values: dict[Symbol, int] = {}
        self.guards: dict[tuple[str, Index], bool] = {}

    def symbol(self, name: str, value: int) -> Index:
        """A new size of at least 2. Callers keep 0 and 1 as ints: they change what ops mean."""
        symbol = Symbol(name, self)
        self.values[symbol] = value
        return Index.of(symbol)


class Atom:
    """An integer that polynomials treat as indivisible."""

    free: frozenset[Atom] = NOTHING
    scope: Scope | None = None
    # Varying atoms differ between work-items; the others are known on the host.
    varying = False
    # Whether there is an expression inside, as in an index that is read from a tensor.
    from_data = False
    # The tensors that those expressions load.
    tensors: frozenset[Any] = NOTHING
    # Its atoms written out as a tree: what evaluating it costs.
    cost = 1
    least: int | None = None
    bounds: Bounds = (None, None)

    def __init__(self, args: tuple[Any, ...] = ()) -> None:
        self.serial = next(_serials)
        self.args = args
        for a in args:
            if not isinstance(a, int):
                self.free, self.tensors = self.free | a.free, self.tensors | a.tensors
                self.scope = self.scope or a.scope
                self.varying, self.from_data = self.varying or a.varying, self.from_data or a.from_data
            if isinstance(a, Index):
                self.cost += sum(atom.cost for atom in a.atoms())

    def rebuild(self, args: tuple[Any, ...]) -> Size:
        """The same operation on other arguments."""
        raise NotImplementedError

    def compute(self, values: Mapping[Any, Any]) -> Any:
        """The atom's value, given those of symbols and variables."""
        return values[self]


class Symbol(Atom):
    """A size that a run provides."""

    def __init__(self, name: str, scope: Scope) -> None:
        super().__init__()
        self.name, self.scope, self.least = name, scope, scope.least

    def __repr__(self) -> str:
        return self.name


class Var(Atom):
    """A loop variable from 0 up to `extent`. Kernel templates name theirs."""

    def __init__(self, extent: Size, name: str = "") -> None:
        super().__init__()
        self.extent, self.name = extent, name
        self.free, self.varying, self.bounds = frozenset([self]), True, (0, extent - 1)

    def __repr__(self) -> str:
        return self.name or f"i{self.serial}"


class Index:
    """A polynomial that is not a constant. Build it with the usual operators."""

    __slots__ = (
        "__weakref__",
        "_bounds",
        "_compared",
        "_least",
        "free",
        "from_data",
        "interned_as",
        "scope",
        "tensors",
        "terms",
        "varying",
    )
    __array_priority__ = 100

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        free, tensors, varying, from_data, scope = NOTHING, NOTHING, False, False, None
        for monomial, _ in terms:
            for atom in monomial:
                scope = scope or atom.scope
                if atom.varying:
                    free, varying = free | atom.free if free else atom.free, True
                    if atom.from_data:
                        tensors, from_data = tensors | atom.tensors, True
        self.free: frozenset[Atom] = free
        self.varying: bool = varying
        self.from_data: bool = from_data
        self.tensors: frozenset[Any] = tensors
        self.scope: Scope | None = scope
        self._bounds: Bounds | None = None
        self._least: tuple[int | None] | None = None
        self._compared: dict[tuple[str, int, int, int], bool | Condition] | None = None

    @staticmethod
    def of(atom: Atom) -> Index:
        return _intern((((atom,), 1),))

    def atoms(self) -> list[Atom]:
        return [atom for monomial, _ in self.terms for atom in monomial]

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Index):
            return polynomial(self.terms + other.terms)
        if not isinstance(other, int):
            return NotImplemented
        # The constant is the first term, so the order stays.
        number, rest = (0, self.terms) if self.terms[0][0] else (self.terms[0][1], self.terms[1:])
        return _intern((((), number + other), *rest) if number + other else rest)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self if other == 1 else other and _intern(tuple([(m, c * other) for m, c in self.terms]))
        if not isinstance(other, Index):
            return NotImplemented
        if len(self.terms) == len(other.terms) == 1:
            (m, c), (n, d) = self.terms[0], other.terms[0]
            return _intern(((tuple(sorted(m + n, key=_by_serial)), c * d),))
        return polynomial(
            (tuple(sorted(m + n, key=_by_serial)) if n else m, c * d)
            for m, c in self.terms
            for n, d in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Index):
            return polynomial([*self.terms, *((m, -c) for m, c in other.terms)])
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return polynomial([((), other), *((m, -c) for m, c in self.terms)])
        return -self + other

    def __floordiv__(self, other: Size) -> Any:
        return division.floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Any:
        return division.floordiv(other, self)

    def __mod__(self, other: Size) -> Any:
        return division.mod(self, other)

    def __rmod__(self, other: Size) -> Any:
        return division.mod(other, self)

    def _compare(self, op: str, other: Any, sign: int = 1, margin: int = 0) -> Any:
        if not isinstance(other, int | Index):
            return NotImplemented
        if self.varying or isinstance(other, Index):
            return condition(op, (self - other) * sign - margin)
        # Every tensor asks the same of the same few sizes.
        known = self._compared = self._compared or {}
        if (key := (op, other, sign, margin)) not in known:
            known[key] = condition(op, (self - other) * sign - margin)
        return known[key]

    def __ge__(self, other: Any) -> Any:
        return self._compare(">=", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare(">=", other, 1, 1)

    def __le__(self, other: Any) -> Any:
        return self._compare(">=", other, -1)

    def __lt__(self, other: Any) -> Any:
        return self._compare(">=", other, -1, 1)

    def __eq__(self, other: object) -> Any:
        return self is other or self._compare("==", other)

    def __ne__(self, other: object) -> Any:
        return self is not other and self._compare("!=", other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        """Pin the size to its present value: the plan then serves that value alone."""
        assert self.scope is not None and not self.varying, f"{self} varies inside a kernel"
        if self.scope.nominal:
            raise Undetermined
        value = hint(self)
        bool(self == value)
        return value

    def __repr__(self) -> str:
        parts = (
            "*".join(([str(c)] if c != 1 or not m else []) + [repr(a) for a in m])
            for m, c in reversed(self.terms)
        )
        text = "+".join(parts).replace("+-", "-")
        return f"({text})" if len(self.terms) > 1 else text


class Condition:
    """`index op 0`, where neither answer can be proved."""

    def __init__(self, op: str, index: Index) -> None:
        self.op, self.index = op, index

    def __bool__(self) -> bool:
        scope = self.index.scope
        assert scope is not None and not self.index.varying, f"use select() on {self.index}"
        answer = bool(TESTS[self.op](hint(self.index), 0))
        scope.guards[self.op, self.index] = answer
        return answer


def condition(op: str, size: Size) -> bool | Condition:
    """`size op 0`, as a bool wherever that can be proved."""
    if isinstance(size, int):
        return bool(TESTS[op](size, 0))
    if below(size, 0):
        return op == "!="
    if (low := least(size)) is not None and low >= (op != ">="):
        return op != "=="
    return Condition(op, size)


def guard(holds: Any) -> None:
    """Keep the plan that is being made to sizes for which a comparison comes out as it does now."""
    bool(holds)


def require(holds: Any, problem: str | Callable[[], str]) -> None:
    """Refuse a layer unless a condition holds. What only a run can tell is left to the run."""
    if isinstance(holds, Condition) and holds.index.scope and holds.index.scope.nominal:
        return
    if not holds:
        raise ModelError(problem if isinstance(problem, str) else problem())


def is_negative(size: Size) -> bool:
    """The sign that index arithmetic is simplified by. No shape depends on it, so it is never a guess."""
    if isinstance(size, Index) and size.scope and size.scope.nominal:
        return hint(size) < 0
    return bool(size < 0)


def squeezes(size: Size) -> bool:
    """Whether an axis is 1, for an operator that then drops it."""
    is_one = size == 1
    if isinstance(is_one, Condition) and is_one.index.scope:
        is_one.index.scope.rank_guessed = True
    return bool(is_one)


def _intern(terms: tuple[tuple[Monomial, int], ...]) -> Index:
    return _interned.get(terms, Index, terms)


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in term[0]]


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of some terms, in canonical form."""
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if not kept or (len(kept) == 1 and not kept[0][0]):
        return kept[0][1] if kept else 0
    return _intern(tuple(sorted(kept, key=_term_order) if len(kept) > 1 else kept))


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def atom_of(size: Size) -> Atom | None:
    """The atom that a size consists of, if it is nothing more."""
    if isinstance(size, Index) and len(size.terms) == 1:
        monomial, coefficient = size.terms[0]
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def by_varying(size: Size) -> dict[Monomial, Size]:
    """A polynomial as {product of varying atoms: its coefficient, known on the host}."""
    if isinstance(size, Index) and size.scope is None:
        return dict(size.terms)
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, coefficient in terms_of(size):
        varying = tuple(a for a in monomial if a.varying)
        fixed = tuple(a for a in monomial if not a.varying)
        groups.setdefault(varying, []).append((fixed, coefficient))
    return {monomial: polynomial(terms) for monomial, terms in groups.items()}


def bounds(size: Size) -> Bounds:
    """Least and greatest value over all loop iterations; None where unknown."""
    if isinstance(size, int) or not size.varying:
        return size, size
    if size._bounds is None:
        lows: list[Any] = []
        highs: list[Any] = []
        for monomial, coefficient in by_varying(size).items():
            low, high = _product_bounds(monomial)
            if monomial and is_negative(coefficient):
                low, high = high, low
            lows.append(None if low is None else low * coefficient)
            highs.append(None if high is None else high * coefficient)
        low, high = (None if any(end is None for end in ends) else sum(ends) for ends in (lows, highs))
        size._bounds = low, high
    return size._bounds


def _product_bounds(monomial: Monomial) -> Bounds:
    if len(monomial) == 1:
        return monomial[0].bounds
    ends: list[Any] = [atom.bounds for atom in monomial]
    if not all(low is not None and non_negative(low) for low, _ in ends):
        return None, None
    known = all(high is not None for _, high in ends)
    return math.prod(e[0] for e in ends), math.prod(e[1] for e in ends) if known else None


def least(size: Size) -> int | None:
    """A number that the size is never below, if one is evident."""
    low = bounds(size)[0]
    if low is None or isinstance(low, int):
        return low
    if low._least is None:
        low._least = (_least_of(low),)
    return low._least[0]


def _least_of(size: Index) -> int | None:
    # Write each atom as its least value plus something non-negative, and multiply out.
    shifted: dict[Monomial, int] = {}
    for monomial, coefficient in size.terms:
        if len(monomial) > 8 or any(atom.least is None for atom in monomial):
            return None
        for keep in itertools.product((False, True), repeat=len(monomial)):
            kept = tuple(itertools.compress(monomial, keep))
            rest = math.prod(a.least or 0 for a, k in zip(monomial, keep, strict=True) if not k)
            shifted[kept] = shifted.get(kept, 0) + coefficient * rest
    constant = shifted.pop((), 0)
    return constant if all(c >= 0 for c in shifted.values()) else None


def non_negative(size: Size) -> bool:
    """Whether the size is provably at least zero."""
    low = least(size)
    return low is not None and low >= 0


def below(size: Size, limit: Size) -> bool:
    """Whether the size is provably less than a limit that does not vary."""
    high = bounds(size)[1]
    low = None if high is None else least(limit - high)
    return low is not None and low > 0


def value_of(size: Size, values: Mapping[Any, Any]) -> Any:
    """Evaluate a size; the values may be ints or arrays."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            term = term * atom.compute(values)
        total = total + term
    return total


def hint(size: Size) -> int:
    """The size's value in the run being planned. Fit for choices of speed, not of meaning."""
    if isinstance(size, int):
        return size
    assert size.scope is not None
    return int(value_of(size, size.scope.values))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are the same polynomial. Leaves no guard."""
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)


def variable(extent: Size, name: str = "") -> Size:
    """A new loop variable; a loop of one step needs none."""
    return 0 if same(extent, 1) else Index.of(Var(extent, name))


def ceil_div(a: Any, b: Any) -> Any:
    """a / b, rounded up. It is an int if both are, and else a size."""
    return (a + b - 1) // b


def round_up(a: Any, step: Any) -> Any:
    """The least multiple of `step` that is not below `a`."""
    return ceil_div(a, step) * step


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


# Division builds on polynomials, and their // and % operators lead back to it.
from gpufsa.core import division  # noqa: E402
