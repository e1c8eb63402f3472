import shutil
import sys
import types

import onnx
import pytest

import gpufsa
from tests.harness import Model, floats


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """A stand-in for huggingface_hub that serves one model with external weights, and what it is asked."""
    model = Model()
    model.add("MatMul", model.input(floats(2, 32)), floats(32, 32))
    (tmp_path / "repo/onnx").mkdir(parents=True)
    onnx.save(model.proto(), tmp_path / "repo/onnx/m.onnx", save_as_external_data=True, location="m.data")
    asked = []

    def hf_hub_download(repo, file, revision, local_dir):
        asked.append((repo, revision, file))
        (local_dir / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / "repo" / file, local_dir / file)

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=hf_hub_download)
    )
    monkeypatch.setenv("GPUFSA_CACHE_DIR", str(tmp_path / "cache"))
    return asked


def test_a_model_comes_with_its_weights(asked):
    path = gpufsa.fetch("hf://owner/repo@v1/onnx/m.onnx")
    assert asked == [("owner/repo", "v1", "onnx/m.onnx"), ("owner/repo", "v1", "onnx/m.data")]
    assert (onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]) == floats(32, 32)).all()


@pytest.mark.parametrize("address", ["hf://owner/repo", "hf://../repo/m.onnx", "hf://owner/repo/../m.onnx"])
def test_a_bad_address_is_not_asked_for(asked, address):
    with pytest.raises(gpufsa.InputError, match="not of the form"):
        gpufsa.fetch(address)
    assert not asked


def test_a_failed_download_names_the_file(asked):
    with pytest.raises(gpufsa.InputError, match=r"'gone\.onnx' cannot be downloaded from 'owner/repo'"):
        gpufsa.fetch("hf://owner/repo/gone.onnx")


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gpufsa.InputError, match="pip install huggingface_hub"):
        gpufsa.fetch("hf://owner/repo/m.onnx")
