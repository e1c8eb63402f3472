"""Files that version 0.1.0 wrote, which every later version must open whole."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpufsa
from gpufsa.backend.onnx.loader import load
from gpufsa.core.files import cache_folder
from gpufsa.core.target import Target
from gpufsa.layer_support.analysis import Analysis
from gpufsa.reports.devices import target_for
from gpufsa.workloads.options import Options
from gpufsa.workloads.planning.plan import make_plan
from gpufsa.workloads.planning.tuning import Tuning
from tests.released.models import TARGETS, tuned_model

HERE = Path(__file__).parent
WINNERS = {
    "a CPU": [
        "matmul_cpu(rows=6, vectors=2, row_tiles=22, column_tiles=4, depth=288, rows_outermost=True)",
        "matmul_cpu(rows=4, vectors=3, row_tiles=5, column_tiles=2, depth=64, rows_outermost=False)",
    ],
    "a GPU": [
        "winograd_gpu(rows=16, columns=32, depth=8)",
        "matmul_gpu(rows=32, columns=32, depth=32, item_rows=4, item_columns=4, split_k=2)",
        "attention_gpu(queries=32, keys=32, threads=64)",
        "int8_gpu(rows=8, columns=16, chunks=2, item_rows=1, item_columns=4)",
    ],
    "a GPU without local memory": [
        "matmul_direct(rows=16, columns=16, item_rows=4, item_columns=4)",
        "attention_gpu(queries=64, keys=32, threads=128)",
    ],
    "a GPU with tensor cores": [
        "matmul_mma(rows=32, columns=32, warp_rows=16, warp_columns=32, chunks=16, stages=5, slices=1)",
        "matmul_mma(rows=32, columns=64, warp_rows=16, warp_columns=32, chunks=8, stages=6, slices=1)",
        "attention_mma(queries=64, keys=64, threads=128)",
    ],
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_winners_of_a_tuning_file_still_change_the_schedules(name):
    limits, precision = TARGETS[name]
    target = Target(name=name, **limits)

    def schedules():
        graph, analysis = load(tuned_model()).graph, Analysis(target)
        analysis.graph(graph)
        plan = make_plan(analysis.stored(graph), target, Options(precision, chooser=Tuning(target)))
        return set(map(str, plan.kernels.values()))

    defaults = schedules()
    shutil.copytree(HERE / "tuning", cache_folder() / "tuning")
    assert set(WINNERS[name]) <= schedules() and not set(WINNERS[name]) <= defaults


def test_a_device_file_keeps_all_its_limits():
    limits = json.loads((HERE / "devices.json").read_text())["devices"][0]["limits"]
    target = target_for(HERE / "devices.json")
    assert {name: getattr(target, name) for name in limits} == limits and target.profile.name == "cpu"
    assert gpufsa.support_report(tuned_model(), HERE / "devices.json").ok


def test_a_pickled_session_runs_with_its_options():
    session = pickle.loads((HERE / "session.pickle").read_bytes())
    x = np.float32([[1, 2, 3, 4], [-4, 3, -2, 1]])
    expected = np.maximum(x @ (np.arange(12).reshape(4, 3) - 5), 0)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)
    options = session.get_provider_options()["GpuFsaExecutionProvider"]
    assert (options["precision"], options["seed"]) == ("tf32", "3")
