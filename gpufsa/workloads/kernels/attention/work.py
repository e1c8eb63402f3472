"""What the attention families share. Each takes a tile of keys at a time, with an online softmax."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core import expr
from gpufsa.core.division import smaller
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import Size, Var, ceil_div, hint
from gpufsa.workloads.fusion.attention import Attention
from gpufsa.workloads.kernels.attention.masks import may_be_visible
from gpufsa.workloads.kernels.family import Context, Kernel, var
from gpufsa.workloads.kernels.matmul.work import MatmulWork


class AttentionWork(MatmulWork):
    """The hooks of attention. `depth` counts the keys, and `columns` the elements of a value."""

    kind = "attention"

    def __init__(self, group: Attention, context: Context) -> None:
        super().__init__(group, context)
        self.attention = group
        self.head = hint(group.depth.extent)

    @property
    def name(self) -> str:
        return f"attention {self.head} {super().name}"

    @property
    def has_few_queries(self) -> bool:
        """Whether the largest tiles of queries would leave compute units idle."""
        (batches, rows, *_), tiling = self.hints, self.profile.tiling
        assert tiling is not None
        groups = batches * ceil_div(rows, tiling.attention_tiles[0][0])
        return groups < tiling.attention_groups_per_unit * self.target.cores

    @property
    def flops(self) -> Size:
        return 2 * self.batches * self.rows * self.depth * (self.head + self.columns)

    def _in_head(self, e: Expr, d: Size) -> Expr:
        return expr.select(d < self.head, substitute(e, {self.attention.depth: d}), 0)

    def query(self, batch: Size, m: Size, d: Size) -> Expr:
        return self._in_head(self.matmul.at(self.attention.query, batch=batch, m=m), d)

    def key(self, batch: Size, k: Size, d: Size) -> Expr:
        return self._in_head(self.matmul.at(self.attention.key, batch=batch, k=k), d)

    def value(self, batch: Size, k: Size, n: Size) -> Expr:
        return self.b(batch, n, k)

    def score(self, batch: Size, m: Size, k: Size) -> Expr:
        """The score, from the C variable `dot`. Keys past the end score minus infinity."""
        own = self.attention.dot
        score = substitute(self.attention.score, {own: expr.named("dot", own.dtype, m, k)})
        # Clamping, unlike a branch, lets the loads of a mask be in flight together.
        score = self.matmul.at(score, batch=batch, m=m, k=smaller(k, self.depth - 1))
        return expr.where(k < self.depth, expr.select(m < self.rows, score, 0), -float("inf"))

    def may_see(self, batch: Size, queries: tuple[Size, Size], keys: tuple[Size, Size]) -> Expr:
        """A test that fails only if all is masked, from the first to the last of some queries and keys."""
        matmul = self.matmul
        # Queries of several heads count through their positions again and again.
        ranges: dict[Var, tuple[Size, Size] | None] = dict.fromkeys(matmul.m[:-1])
        ranges[matmul.k[0]], wraps = keys, expr.as_expr(False)
        if matmul.m:
            (first, last), positions = queries, matmul.m[-1].extent
            ranges[matmul.m[-1]] = first % positions, last % positions
            wraps = expr.as_expr(last // positions > first // positions)
        test: Expr = may_be_visible(matmul.at(self.attention.score, batch=batch), ranges) | wraps
        return test


@dataclass(frozen=True)
class Schedule:
    """A work-group takes so many queries, and so many keys at a step."""

    queries: int
    keys: int
    threads: int


class AttentionKernel(Kernel):
    """A kernel whose work-groups each take one block of queries.

    Its template has M queries and K keys in tiles of BM and BN, and defines the C variable `batch`.
    """

    work: AttentionWork

    def __init__(self, work: AttentionWork, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        self.batch, self.m = var("batch", work.batches), var("m", work.rows)
        self.blocks, self.steps = ceil_div(work.rows, schedule.queries), ceil_div(work.depth, schedule.keys)
        self.nan_is_zero = work.attention.nan_is_zero

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.blocks * self.work.batches,)

    @property
    def sizes(self) -> dict[str, Size]:
        tiles = {"BM": self.schedule.queries, "BN": self.schedule.keys, "THREADS": self.threads}
        return {"M": self.work.rows, "K": self.work.depth, "BLOCKS": self.blocks} | tiles

    @property
    def flops(self) -> Size:
        return self.work.flops

    @property
    def score(self) -> Expr:
        """The score of query `m` and key `k`, from their product `dot`."""
        return self.work.score(self.batch, self.m, var("k", self.steps * self.schedule.keys))

    @property
    def inner_score(self) -> Expr:
        """The same for a key that is not past the end."""
        return self.work.score(self.batch, self.m, var("k", self.work.depth))

    @property
    def visible(self) -> Expr | None:
        """Whether the queries of `block` may see any key of tile `step`. None if they always may."""

        def ends(name: str, count: Size, size: int, extent: Size) -> tuple[Size, Size]:
            first = var(name, count) * size
            return smaller(first, extent - 1), smaller(first + size - 1, extent - 1)

        s, work = self.schedule, self.work
        queries, keys = (
            ends("block", self.blocks, s.queries, work.rows),
            ends("step", self.steps, s.keys, work.depth),
        )
        test = work.may_see(self.batch, queries, keys)
        return None if test.op == "const" else test
