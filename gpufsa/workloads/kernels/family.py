"""What a kernel family consists of.

`Work` is what has to be computed. A `Family` offers schedules for it, and makes `Kernel`s from the
one that is chosen. A kernel holds the arithmetic of its template; codegen/ turns both into source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Index, Size, Var, round_up, same
from gpufsa.core.target import Precision, Target
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.fusion.groups import layers_of
from gpufsa.workloads.kernels.space import Space, doublings
from gpufsa.workloads.kernels.storage import Storage

# A chain of "threads" runs on a CPU's threads, and one of "groups" on an NVIDIA GPU's work-groups.
ChainKind = Literal["threads", "groups"]


@dataclass(frozen=True)
class Context:
    """What all the kernels of a plan are made for."""

    target: Target
    storage: Storage
    precision: Precision = "fp32"

    def threads(self, wanted: int = 256) -> int:
        """A work-group size: `wanted`, or the largest power of two that the device allows and that pays."""
        limit = 1 << self.target.max_work_group.bit_length() - 1
        return min(wanted, limit, self.target.profile.max_threads)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """The work-group sizes that tuning may try. Where work-groups gain nothing, that is one."""
        most = self.target.max_work_group if self.target.profile.max_threads > 1 else 1
        return doublings(min(32, self.threads()), most)

    @property
    def items_to_fill(self) -> int:
        """The work-items that keep the whole device busy."""
        return self.target.cores * self.target.profile.items_per_unit

    def fits(self, threads: int, local_bytes: int) -> bool:
        """Whether the device can run a work-group of this size."""
        return threads <= self.target.max_work_group and local_bytes <= self.target.local_bytes


class Work:
    """One fusion group, as the families of its `kind` see it."""

    kind: str
    # Whether the model lets some schedules round an operand to bytes, so that their results differ more.
    may_round = False

    def __init__(self, group: Any, context: Context) -> None:
        self.group, self.context = group, context
        self.target, self.profile, self.storage = context.target, context.target.profile, context.storage
        self.layers = layers_of(group.members)

    @property
    def name(self) -> str:
        """A short description, for reports and tuning files."""
        return self.kind


class Store(NamedTuple):
    """tensor[index] = value, where the guard holds. With a lane in the index, it stores a vector."""

    tensor: Tensor
    at: Sequence[Size]
    value: Expr
    guard: Any = True


class LocalArray(NamedTuple):
    """An array in a work-group's local memory."""

    ctype: str
    name: str
    shape: tuple[int, ...]
    alignment: int = 0

    @property
    def nbytes(self) -> int:
        """With the padding to a multiple of 16 that a compiler may add."""
        scalar = self.ctype.rstrip("0123456789")
        size = {"char": 1, "short": 2, "half": 2, "long": 8, "double": 8}.get(scalar.removeprefix("u"), 4)
        return round_up(size * int(self.ctype.removeprefix(scalar) or 1) * math.prod(self.shape), 16)


def var(name: str, extent: Size) -> Size:
    """A C variable that a template keeps from 0 up to `extent`, for use in indices."""
    return 0 if same(extent, 1) else Index.of(Var(extent, name))


class Kernel:
    """One launch: a template, and the arithmetic that it needs. Subclasses override what differs.

    A template is a kernel's body. It has the C variables `group` and `thread`, the `sizes` and the
    `local_arrays`; in Jinja it has this object as `kernel`. A support report reads only `flops`,
    `reads` and `writes`, so anything slow to work out belongs in another property.

    Kernels with equal attributes share one text (codegen/twins.py). A tensor counts there by its class,
    type, shape and layout. What depends on more, such as a constant's values, must be kept in an attribute.
    """

    template: ClassVar[str]
    # Whether a work-group does so much that the profile's `group_spacing` applies.
    long_groups: ClassVar[bool] = False
    # Whether nearly all its time goes to a `shared_function`, so that the rest is best kept small.
    calls_its_hot_loop: ClassVar[bool] = False
    on_tensor_cores: ClassVar[bool] = False
    # Whether it is the attention of a decoder's token.
    decodes: ClassVar[bool] = False
    # The OpenCL extensions that its template needs enabled.
    extensions: ClassVar[tuple[str, ...]] = ()
    # The size that it requires of its sub-groups, if any.
    sub_group_size = 0

    def __init__(self, work: Any, schedule: Any) -> None:
        self.work, self.schedule = work, schedule

    @property
    def threads(self) -> int:
        """The work-items of a work-group."""
        return 1

    @property
    def grid(self) -> tuple[Size, ...]:
        """The work-groups along each dimension of the launch. `group` counts along the first."""
        raise NotImplementedError

    @property
    def repeats(self) -> Size | None:
        """If set, the kernel is launched so many times in a row, and the C variable `repeat` counts them."""
        return None

    @property
    def sizes(self) -> dict[str, Size]:
        """Numbers that the template uses by name. Fixed ones become constants, and the others arguments."""
        return {}

    @property
    def local_arrays(self) -> list[LocalArray]:
        return []

    @property
    def local_bytes(self) -> int:
        return sum(array.nbytes for array in self.local_arrays)

    @property
    def flops(self) -> Size:
        return 0

    @cached_property
    def reads(self) -> list[Tensor]:
        return self.work.group.sources

    @cached_property
    def writes(self) -> list[Tensor]:
        return self.work.group.results

    def streams(self, tensor: Tensor) -> bool:
        """Whether a tensor is large and read once, so that it should push nothing out of the caches."""
        return False

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.reads, *self.writes]))


@dataclass(frozen=True, eq=False)
class Family:
    """One way to compute work of one `kind`.

    `schedules` gives those that are legal for a piece of work, cheapest first; each is a frozen
    dataclass. `kernels` makes the launches for one of them. Where `pays` says no, the family
    comes after all others, so that it serves only if they are rejected or tuning finds it faster.
    """

    name: str
    kind: str
    schedules: Callable[[Any], Sequence[Any]]
    kernels: Callable[[Any, Any], Sequence[Kernel]]
    pays: Callable[[Any], bool] = lambda work: True
    # The chains that its kernels may join. Their templates then use neither `return` nor `get_*_id`.
    chains: tuple[ChainKind, ...] = ()
    # For tuning: all its schedules for a piece of work, whatever the profile thinks of them.
    space: Callable[[Any], Space | None] = lambda work: None


def single(kernel: Callable[[Any, Any], Kernel]) -> Callable[[Any, Any], Sequence[Kernel]]:
    """`Family.kernels` for a family whose work takes one launch."""
    return lambda work, schedule: [kernel(work, schedule)]


class Candidate(NamedTuple):
    """A schedule, with the family that offers it."""

    family: Family
    schedule: Any

    def __str__(self) -> str:
        settings = (f"{field.name}={getattr(self.schedule, field.name)}" for field in fields(self.schedule))
        return f"{self.family.name}({', '.join(settings)})"
