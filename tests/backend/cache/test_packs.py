"""Weights go into a pack piece by piece, and equal ones only once."""

import tracemalloc

import numpy as np
import pytest

from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.cache.packs import Packs
from gpufsa.workloads.runtime.program import Weights
from tests.harness import floats


@pytest.fixture
def open_packs():
    cache = Cache.configured()
    return lambda: Packs(cache, cache.folder / "entry", in_place=False)


def add(packs, arrays):
    return packs.add([Weights(name, array.nbytes) for name, array in arrays.items()], arrays.get)


def test_views_of_any_shape_are_read_back_in_row_major_order(open_packs):
    arrays = {
        "transposed": floats(301, 997).T,
        "long rows": floats(2, 150_001, 3).swapaxes(1, 2),
        "bytes": np.arange(700_001).astype(np.int8)[::-1],
        "broadcast": np.broadcast_to(floats(5), (40_000, 5)),
        "scalar": np.array(3, np.float16),
        "empty": floats(0, 4),
    }
    keys, later = add(open_packs(), arrays), open_packs()
    assert later.has(list(keys.values()))
    for name, array in arrays.items():
        assert later.read(keys[name]).tobytes() == array.tobytes(), name


def test_equal_bytes_are_stored_once_however_they_lay(open_packs, folder):
    table, bias = floats(512, 512), floats(1024)
    add(open_packs(), {"table": table, "twin": np.asfortranarray(table)})
    packs = open_packs()
    keys = add(packs, {"before": table.T.copy().T, "bias": bias, "after": table.reshape(-1)})
    assert keys["before"] == keys["after"]
    assert packs.read(keys["bias"]).tobytes() == bias.tobytes()
    assert sorted(path.stat().st_size for path in folder.rglob("*.weights")) == [bias.nbytes, table.nbytes]


def test_a_large_view_is_never_copied_whole(open_packs):
    table, packs = floats(2048, 2048).T, open_packs()
    tracemalloc.start()
    try:
        add(packs, {"table": table})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 8
