"""What every family in the table must keep to."""

import re
from pathlib import Path

import pytest

from gpufsa.workloads import kernels
from gpufsa.workloads.kernels.families import FAMILIES

# The families that use another's template.
BORROWED = {"matmul_cpu_thin": "matmul_cpu", "int8_vnni": "int8_cpu", "matmul_mma_groups": "matmul_mma"}


def test_names_are_distinct():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)


@pytest.mark.parametrize("name", [family.name for family in FAMILIES if family.chains])
def test_a_template_that_joins_chains_neither_returns_nor_asks_where_it_runs(name):
    """In a chain its body is in a loop over work-groups, or in a work-group with another number."""
    (template,) = Path(kernels.__file__).parent.glob(f"*/{BORROWED.get(name, name)}.cl")
    assert not re.findall(r"\breturn\b|\bget_(?!\w*sub_group)\w+\(", template.read_text())
