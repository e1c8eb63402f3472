import gc
import shlex
import shutil
from collections import namedtuple

import pytest

from gpufsa.cli.main import main
from tests.reports.models import ROOT

Result = namedtuple("Result", "status out err")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a gpufsa command line in a folder that holds a copy of models/."""
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        return Result(stopped.value.code, *capsys.readouterr())

    thresholds = gc.get_threshold()
    yield run
    gc.set_threshold(*thresholds)
