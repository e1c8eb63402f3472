"""A kernel's structure: all that its text can depend on, with the tensors that it takes left open."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from gpufsa.core.expr import Check, Expr
from gpufsa.core.graph import Layer
from gpufsa.core.rewrite import operands_first
from gpufsa.core.sizes import Atom, Index
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.kernels.family import Context, Kernel, Work

_serial = operator.attrgetter("serial")


class Structure:
    """`key` describes every attribute of a kernel, and theirs in turn. It lasts as long as the kernel does.

    Variables, tensors and checks are numbered as they are met, and `open` lists the last two. An object
    of a kind that is unknown here equals only itself, so at worst two equal kernels get different keys.
    """

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._storage = context.storage
        # The number of each object that has been met, by its identity. All kernels share the first few.
        shared = context, context.storage, context.target, context.target.profile
        self._numbers = {id(item): number for number, item in enumerate(shared)}
        self._lines: list[object] = []
        self._atoms: list[Atom] = []
        self.open: list[Tensor | Check] = []
        self._name(kernel)
        # Sums and tables put their parts in the order of their age.
        aged = self._atoms, [item for item in self.open if isinstance(item, Tensor)]
        ages = (tuple(self._numbers[id(item)] for item in sorted(items, key=_serial)) for items in aged)
        self.key: object = (tuple(self._lines), *ages)

    def _name(self, item: Any) -> object:
        """A plain value itself, or else the number of the line that describes an object."""
        if item is None or type(item) in (int, str, bytes):
            return item
        if id(item) not in self._numbers:
            if isinstance(item, tuple | list):
                return type(item), *map(self._name, item)
            if isinstance(item, bool | float):
                return type(item), repr(item)
            if isinstance(item, Layer):
                return Layer
            for part in operands_first(item, self._new_operands) if isinstance(item, Expr) else [item]:
                if id(part) not in self._numbers:
                    number = self._numbers[id(part)] = len(self._numbers)
                    self._lines.append((number, type(part), self._facts(part)))
        return (self._numbers[id(item)],)

    def _new_operands(self, e: Expr) -> list[Expr]:
        return [a for a in e.args if isinstance(a, Expr) and id(a) not in self._numbers]

    def _facts(self, item: Any) -> object:
        name = self._name
        match item:
            case Expr():
                return item.op, item.dtype.code, name(item.attr), *map(name, item.args)
            case Index(varying=True):
                return tuple([(coefficient, *map(name, monomial)) for monomial, coefficient in item.terms])
            case Atom(varying=True):
                self._atoms.append(item)
                return name([getattr(item, fact, None) for fact in ("op", "name", "extent", "args")])
            case Tensor():
                self.open.append(item)
                return item.constant, item.dtype.code, self._storage.get(item), name(item.shape)
            case Check():
                self.open.append(item)
                return None
            case dict():
                return name([*item.items()])
            case frozenset() if all(isinstance(member, Atom) for member in item):
                return name(sorted(item, key=_serial))
            case _ if isinstance(item, Kernel | Work) or dataclasses.is_dataclass(item):
                return name([*vars(item).items()])
        return id(item)
