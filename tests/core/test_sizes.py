"""The size algebra against Python's ints."""

import math
import operator
import random

import numpy as np
import pytest

from gpufsa.core import division
from gpufsa.core.errors import ModelError
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import TESTS, Scope, atom_of, bounds, hint, least, same, value_of, variable

COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt)


class World:
    """Symbols and loop variables, with many sets of values for them. Terms come with their values."""

    def __init__(self, seed, samples=60):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.scope, self.values, self.samples = Scope(), {}, samples
        self.symbols = []
        for name in "NM":
            values = self.numbers.integers(2, 13, samples)
            self.symbols.append(self.bind(self.scope.symbol(name, int(values[0])), values))
        self.variables = [self.variable(*self.positive()) for _ in range(3)]

    def bind(self, size, values):
        self.values[atom_of(size)] = values.astype(object)
        return size, values.astype(object)

    def variable(self, extent, extents):
        # Mistakes show at the ends of a range.
        extents = extents.astype(int)
        values = np.clip(self.numbers.integers(-1 - extents // 4, extents * 5 // 4 + 1), 0, extents - 1)
        return self.bind(variable(extent), values)

    def number(self, *choices):
        number = self.random.choice(choices)
        return number, np.full(self.samples, number, object)

    def positive(self):
        (n, ns), (m, ms) = self.random.sample(self.symbols, 2)
        c, cs = self.number(2, 3, 4, 6, 8, 12)
        symbolic = [(n, ns), (n * c, ns * cs), (n * m, ns * ms), (n + c, ns + cs), (n // 2 + 1, ns // 2 + 1)]
        return self.random.choice([(c, cs)] * 5 + symbolic)

    def term(self, depth, leaves):
        if not depth:
            return self.random.choice([*leaves, self.number(*range(-5, 9))])
        (a, xs), (b, ys) = self.term(depth - 1, leaves), self.term(self.random.randrange(depth), leaves)
        d, ds = self.positive()
        if self.random.random() < 0.1:
            d, ds = -d, -ds
        return self.random.choice(
            [
                lambda: (a + b, xs + ys),
                lambda: (a - b, xs - ys),
                lambda: (a * b, xs * ys),
                lambda: (a * d + b, xs * ds + ys),
                lambda: (a // d, xs // ds),
                lambda: (a % d, xs % ds),
                lambda: (a // d * d + a % d + b, xs + ys),
                lambda: (division.smaller(a, b), np.minimum(xs, ys)),
                lambda: (division.larger(a, b), np.maximum(xs, ys)),
            ]
        )()

    def value(self, size):
        return np.broadcast_to(value_of(size, self.values), self.samples)

    def served(self):
        """The samples that pass the guards left so far."""
        tests = [TESTS[op](self.value(size), 0) == answer for (op, size), answer in self.scope.guards.items()]
        return np.all([np.ones(self.samples, bool), *tests], axis=0)


@pytest.mark.parametrize("block", range(4))
def test_terms_keep_their_values_and_their_bounds(block):
    for seed in range(block * 200, block * 200 + 200):
        world = World(seed)
        size, expected = world.term(4, world.variables * 2 + world.symbols)
        joined, (low, high), lowest = division.rejoin(size), bounds(size), least(size)
        served = world.served()
        assert served[0], seed
        assert (world.value(size) == expected)[served].all(), seed
        assert (world.value(joined) == expected)[served].all(), seed
        assert low is None or (world.value(low) <= expected)[served].all(), seed
        assert high is None or (world.value(high) >= expected)[served].all(), seed
        assert lowest is None or (lowest <= expected)[served].all(), seed


def test_a_comparison_holds_for_all_sizes_that_pass_its_guards():
    for seed in range(400):
        world = World(seed)
        (a, xs), (b, ys) = world.term(3, world.symbols), world.term(1, world.symbols)
        compare = world.random.choice(COMPARISONS)
        answer = bool(compare(a, b))
        assert hint(a) == xs[0] and (compare(xs, ys) == answer)[world.served()].all(), seed


def test_substitution_agrees_with_evaluation():
    for seed in range(300):
        world = World(seed)
        size, _ = world.term(3, world.variables)
        atom = atom_of(world.variables[0][0])
        inner, values = world.term(2, world.variables[1:])
        result = substitute(size, {atom: inner % atom.extent})
        expected = value_of(size, world.values | {atom: values % world.value(atom.extent)})
        assert (world.value(result) == expected)[world.served()].all(), seed


def test_a_reshape_and_its_inverse_leave_no_division():
    for seed in range(200):
        world = World(seed)
        shape = [world.random.choice([1, 2, 3, 4, 6, *(n for n, _ in world.symbols)]) for _ in range(4)]
        offset = variable(math.prod(shape))
        assert same(division.flatten(division.unflatten(offset, shape), shape), offset), seed
        index = [variable(n) for n in shape]
        assert all(map(same, division.unflatten(division.flatten(index, shape), shape), index)), seed


def test_chains_of_views_keep_every_dividend_small():
    """Kernels divide in 32 bits."""

    def dividends(size):
        calls = [atom for atom in getattr(size, "atoms", list)() if isinstance(atom, division.Call)]
        return [found for atom in calls for found in (atom.args[0], *dividends(atom.args[0]))]

    for seed in range(60):
        world = World(seed)
        count, counts = world.symbols[0] if seed % 2 else world.number(5)
        sides = [(count, counts), world.number(2), world.number(48)]
        total, totals = count * 96, counts * 96
        offset, expected = world.variable(total, totals)
        for _ in range(5):
            world.random.shuffle(sides)
            side, lengths = sides[0]
            rest, rests = sides[1][0] * sides[2][0], totals // lengths
            row, column = division.unflatten(offset, (side, rest))
            rows, columns = expected // rests, expected % rests
            if world.random.random() < 0.3:
                row, rows = side - 1 - row, lengths - 1 - rows
            offset, expected = division.flatten((column, row), (rest, side)), columns * lengths + rows
        assert (world.value(offset) == expected).all(), seed
        assert all((abs(world.value(x)) <= 2 * totals).all() for x in set(dividends(offset))), seed


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod])
def test_a_divisor_that_may_be_zero_is_guarded(divide):
    scope = Scope()
    n, m = scope.symbol("N", 6), scope.symbol("M", 5)
    divide(n, m - 2)
    values = {atom_of(n): 6, atom_of(m): 2}
    assert any(TESTS[op](value_of(size, values), 0) != answer for (op, size), answer in scope.guards.items())
    with pytest.raises(ModelError, match="divided by zero"):
        divide(n, m - 5)
