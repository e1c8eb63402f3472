import json

import numpy as np
import pytest

import gpufsa
from gpufsa.cli.main import main
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.kinds.operands import Operands
from gpufsa.workloads.tuning import Tuning
from tests.harness import Model, floats, launches


@pytest.fixture
def model():
    model = Model()
    model.add("MatMul", model.input(floats(40, 64)), floats(64, 48))
    return model


def schedule_of(model):
    return repr(launches(model.check(atol=1e-4), model.feeds)[0].choices[0])


def test_winners_are_stored_and_later_sessions_use_them(model):
    default = schedule_of(model)
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2)
    (winner,) = report.winners
    assert (winner.candidates, report.rejected) == (2, []) and winner.tuned_ms <= winner.default_ms
    assert schedule_of(model) == winner.schedule

    offered, session = [], model.session()
    session._factory.options.__dict__["chooser"] = lambda work, schedules: offered.extend(schedules) or 0
    session.run(None, model.feeds)
    Tuning(open_device().target).save({winner.work: repr(offered[1])})
    assert schedule_of(model) == repr(offered[1]) != default


def test_a_candidate_with_wrong_answers_never_wins(model, monkeypatch):
    default, packed = schedule_of(model), Operands.packed

    def faulty(self, columns, depth, arrange, name, *more, **named):
        if repr(self.builder.choices[-1]) == default:
            return packed(self, columns, depth, arrange, name, *more, **named)
        return packed(self, columns, depth, lambda b: arrange(np.flip(b, 1)), "wrong", *more, **named)

    monkeypatch.setattr(Operands, "packed", faulty)
    report = gpufsa.tune(model.proto(), model.feeds, runs=1, candidates=2)
    assert [w.schedule for w in report.winners] == [default] and len(report.rejected) == 1


@pytest.mark.parametrize("content", ["", "{", "[1]", '{"winners": {"product": "Gone(1)"}}'])
def test_a_damaged_file_leaves_the_defaults(model, content):
    default, path = schedule_of(model), Tuning(open_device().target).path
    path.parent.mkdir()
    path.write_text(content)
    assert schedule_of(model) == default


def test_a_file_of_version_1_is_read(model):
    path = Tuning(open_device().target).path
    path.parent.mkdir()
    path.write_text('{"format": "gpufsa.tuning", "version": 1, "winners": {"work": "2"}}')
    assert path.name.startswith("v1-") and Tuning(open_device().target)("work", [1, 2]) == 1


def test_the_command(model, tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(model.proto().SerializeToString())
    with pytest.raises(SystemExit) as ended:
        main(["tune", str(tmp_path / "m.onnx"), "--candidates", "1", "--runs", "1", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert ended.value.code == 0 and report["format"] == "gpufsa.tune"
    with open(report["file"]) as file:
        assert json.load(file)["winners"] == {w["work"]: w["schedule"] for w in report["winners"]}
