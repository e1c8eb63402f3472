"""Reductions in which a sub-group takes a row. They need neither local memory nor barriers."""

from __future__ import annotations

from gpufsa.core.sizes import Size, ceil_div, hint
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.family import Family, LocalArray, single
from gpufsa.workloads.kernels.maps.reduction import Pass, Reduction, Schedule, row_reductions
from gpufsa.workloads.kernels.maps.reduction import schedules as work_group_schedules
from gpufsa.workloads.kernels.maps.work import MapWork

_BUILT_INS = {"sum": "add", "max": "max", "min": "min"}


def schedules(work: MapWork) -> list[Schedule]:
    size = work.profile.sub_group
    if not (work.target.sub_groups and 0 < size <= work.context.threads()):
        return []
    if not all(e.attr[0] in _BUILT_INS and e.dtype is DataType.F32 for e in row_reductions(work.group)):
        return []
    return [Schedule(max(work.context.threads(work.profile.maps.threads), size), size)]


def _pays(work: MapWork) -> bool:
    """Whether rows are long enough to keep a sub-group busy, and a whole work-group would do no better."""
    if not work.target.sub_groups:
        return False
    other, size = Reduction(work, work_group_schedules(work)[0]), work.profile.sub_group
    if other.loops.passes[0].across_rows:
        return False
    fills = hint(other.loops.rows) * size >= work.context.items_to_fill
    return other.row_threads >= size and (fills or other.row_threads <= 2 * size)


class SubGroupReduction(Reduction):
    """The schedule's `row_threads` is the size that sub-groups should have. Any other size is right too."""

    template = "reduction_sub_group"
    extensions = ("cl_khr_subgroups",)

    def _rows_in_a_vector(self) -> int:
        return 1

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def _rows_of_a_group(self) -> int:
        return self.threads // self.schedule.row_threads

    @property
    def grid(self) -> tuple[Size, ...]:
        return (ceil_div(self.loops.rows, self._rows_of_a_group),)

    @property
    def sizes(self) -> dict[str, Size]:
        steps = {f"STEPS{i}": p.steps for i, p in enumerate(self.loops.passes)}
        return {
            "ROWS": self.loops.rows,
            "VECTORS": self.loops.vectors,
            "TAKEN": self._rows_of_a_group,
        } | steps

    @property
    def local_arrays(self) -> list[LocalArray]:
        return []

    @staticmethod
    def across_members(reduction: Pass) -> str:
        """The C for a pass's result. The built-in maximum and minimum would pass over a NaN."""
        whole = f"sub_group_reduce_{_BUILT_INS[reduction.kind]}({reduction.name})"
        return whole if reduction.kind == "sum" else f"sub_group_any(isnan({reduction.name})) ? NAN : {whole}"


FAMILY = Family("reduction_sub_group", "reduction", schedules, single(SubGroupReduction), _pays)
