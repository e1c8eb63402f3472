import itertools
import json
import math

import numpy as np
import pytest

import gpufsa
from gpufsa.cli.main import main
from gpufsa.core import expr
from gpufsa.workloads.kernels.matmul.work import MatmulKernel, MatmulWork
from gpufsa.workloads.tuner.trial import Trial
from tests.harness import Model, as_gpu, floats, launches
from tests.workloads.kernels.test_spaces import every_kind_of_work


@pytest.fixture
def model():
    model = Model()
    model.add("MatMul", model.input(floats(40, 64), ["rows", 64]), floats(64, 48))
    return model


def schedule_of(model, **options):
    return launches(model.check(atol=1e-4, **options), model.feeds)[0].schedule


def script_times(monkeypatch, kernel_ms, run_ms=lambda schedule: 100):
    """Stand in for the clocks. Both functions get a schedule as text: timed alone, and in a whole run."""

    def timed(run):
        return None, run_ms(launches(*run.args)[0].schedule)

    monkeypatch.setattr(Trial, "milliseconds", lambda trial: kernel_ms(str(trial.candidate)))
    monkeypatch.setattr("gpufsa.reports.tune.timed", timed)


@pytest.mark.parametrize("whole_ms", [90, 110])
def test_winners_are_stored_and_used_unless_they_slow_the_whole_model(model, monkeypatch, whole_ms):
    default = schedule_of(model)
    script_times(monkeypatch, lambda s: 2 if s == default else 1, lambda s: 100 if s == default else whole_ms)
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2)
    (winner,) = report.winners
    assert (winner.candidates, winner.default_ms, winner.default) == (2, 2, default)
    assert (report.default_run_ms, report.tuned_run_ms) == (100, whole_ms)
    assert schedule_of(model) == winner.schedule
    if whole_ms < 100:
        assert (winner.tuned_ms, report.rejected) == (1, []) and winner.schedule != default
    else:
        assert (winner.tuned_ms, winner.schedule) == (2, default)
        assert report.rejected == ["the winners, with which a run takes 110 ms instead of 100"]


@pytest.mark.parametrize("delays", [(0, 10), (10, 0)])
def test_another_program_that_delays_every_second_run_costs_no_winner(model, monkeypatch, delays):
    default, delay = schedule_of(model), itertools.cycle(delays)
    script_times(monkeypatch, lambda s: 2 if s == default else 1, lambda s: 9 + (s == default) + next(delay))
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2)
    assert (report.default_run_ms, report.tuned_run_ms, report.rejected) == (10, 9, [])


def test_whole_runs_are_timed_without_their_copies(model, monkeypatch):
    default, fed = schedule_of(model), []
    script_times(monkeypatch, lambda s: 2 if s == default else 1)
    monkeypatch.setattr(
        "gpufsa.reports.tune.timed", lambda run: (fed.append(run.args[1]["x0"]) or run(), 100)
    )
    gpufsa.tune(model.proto(), {"x0": np.asfortranarray(model.feeds["x0"])}, runs=1, candidates=2)
    assert fed and all((array.get() == model.feeds["x0"]).all() for array in fed)


def test_equal_layers_are_tuned_once_and_others_of_their_sizes_apart(monkeypatch):
    """One strided convolution, and then three that are not. The last is stored in another layout."""
    model, device = Model(), as_gpu(compute_units=2, local_bytes=48 << 10)
    x = model.add("Transpose", model.input(floats(1, 16, 16, 32)), perm=[0, 3, 1, 2])
    for stride in (2, 1, 1, 1):
        x = model.add("Conv", x, floats(32, 32, 3, 3) / 16, pads=[1] * 4, strides=[stride] * 2)
    script_times(monkeypatch, lambda s: 2)
    winners = gpufsa.tune(model.proto(), model.feeds, device, runs=1, candidates=1).winners
    assert len({winner.work for winner in winners}) == 1
    assert [(winner.launches, winner.default_ms) for winner in winners] == [(1, 2), (2, 4), (1, 2)]


@pytest.mark.parametrize("as_a_gpu", [False, True])
def test_every_kernel_of_a_run_is_timed_alone(as_a_gpu):
    model, device = every_kind_of_work(), as_gpu() if as_a_gpu else None
    report = gpufsa.tune(model.proto(), model.feeds, device, runs=1, candidates=1)
    ran = launches(model.session(device=device, chains=False), model.feeds)
    timed = [(winner.work, winner.default) for winner in report.winners for _ in range(winner.launches)]
    assert sorted(timed) == sorted((k.work, k.schedule) for k in ran if k.template != "attention_merge")
    assert not report.rejected


@pytest.mark.parametrize("fault", ["wrong weights", "no last row"])
def test_a_candidate_with_wrong_answers_never_wins(model, monkeypatch, fault):
    default, start, store, seen = schedule_of(model), MatmulKernel.__init__, MatmulWork.store, []

    def faulty(self, work, schedule):
        start(self, work, schedule)
        seen.append(schedule)
        if schedule != seen[0] and fault == "wrong weights":
            packed = work.packed
            work.packed = lambda n, k, arrange, _, *more: packed(
                n, k, lambda b: arrange(np.flip(b, 1)), "wrong", *more
            )
        elif schedule != seen[0]:
            # The default has just left the right answer in the same memory.
            work.store = lambda batch, m, n: (whole := store(work, batch, m, n))._replace(
                guard=expr.all_of(whole.guard, m < work.rows - 1)
            )

    monkeypatch.setattr(MatmulKernel, "__init__", faulty)
    script_times(monkeypatch, lambda s: 2 if s == default else 1)
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2)
    assert [winner.schedule for winner in report.winners] == [default]
    (cause,) = report.rejected
    assert cause.endswith("its result is not the default's")


def test_work_that_takes_roots_is_checked_on_positive_inputs():
    model = Model()
    model.add("ReduceSum", model.add("Sqrt", model.input(abs(floats(8, 256)))), np.int64([1]))
    report = gpufsa.tune(model.proto(), model.feeds, as_gpu(), runs=1, candidates=1)
    assert len(report.winners) == 1 and not report.rejected


def test_ctrl_c_keeps_the_winners_and_the_next_search_starts_from_them(model, monkeypatch, tmp_path, capsys):
    default, timed = schedule_of(model), []

    def kernel_ms(schedule):
        timed.append(schedule)
        if len(set(timed)) == 4:
            raise KeyboardInterrupt
        return 1 / (1 + list(dict.fromkeys(timed)).index(schedule))

    script_times(monkeypatch, kernel_ms)
    (tmp_path / "m.onnx").write_bytes(model.proto().SerializeToString())
    with pytest.raises(SystemExit) as ended:
        main(["tune", str(tmp_path / "m.onnx"), "--shape", "rows=40", "--runs", "1"])
    assert ended.value.code == 130 and "Interrupted" in capsys.readouterr().err
    third = list(dict.fromkeys(timed))[2]
    assert schedule_of(model) == third
    script_times(monkeypatch, lambda s: 2 if s == default else 1)
    assert gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2).winners[0].schedule == third


def test_the_budget_ends_the_search(model, monkeypatch):
    timed = set()
    script_times(monkeypatch, lambda s: timed.add(s) or 1)
    clock = type("Clock", (), {"monotonic": lambda: 10.0 * len(timed)})
    monkeypatch.setattr("gpufsa.reports.tune.time", clock)
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, budget=25)
    assert (report.winners[0].candidates, report.search_seconds) == (3, 30)


@pytest.mark.parametrize("budget", [0, -1, math.nan])
def test_a_budget_must_be_positive(model, budget):
    with pytest.raises(gpufsa.InputError, match="more than 0 seconds"):
        gpufsa.tune(model.proto(), budget=budget)


def test_the_command(model, tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(model.proto().SerializeToString())
    with pytest.raises(SystemExit) as ended:
        main(
            [
                "tune",
                str(tmp_path / "m.onnx"),
                "--shape",
                "rows=40",
                "--candidates",
                "2",
                "--runs",
                "1",
                "--json",
            ]
        )
    report = json.loads(capsys.readouterr().out)
    assert ended.value.code == 0 and report["format"] == "gpufsa.tune"
    with open(report["file"]) as file:
        stored = json.load(file)
    assert stored["version"] == 2
    assert [winner["work"] for winner in stored["winners"]] == [w["work"] for w in report["winners"]]
