"""Whatever changes, and whatever happens to the cache, the answer is right."""

import os
import shutil
from collections import namedtuple

import numpy as np
import onnx
import pytest

import gpufsa
from gpufsa.backend.cache import keys
from tests.harness import Model, as_gpu, assert_close, floats


def hits(path, model, **options):
    session = gpufsa.InferenceSession(path, **options)
    assert_close(session.run(None, model.feeds), model.expected())
    return session.startup.cache_hit


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_weight_of_the_same_size_and_date_is_a_miss(dense, tmp_path, external):
    path = tmp_path / "model.onnx"
    onnx.save(dense.proto(), path, save_as_external_data=external, location="data")
    assert [hits(path, dense), hits(path, dense)] == [False, True]
    file, weights = tmp_path / "data" if external else path, floats(32, 48)
    before, data = file.stat(), file.read_bytes()
    changed = np.where(np.arange(48) == 3, 9, weights).astype(np.float32)
    file.write_bytes(data.replace(weights.tobytes(), changed.tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    dense.initializers[0].CopyFrom(onnx.numpy_helper.from_array(changed, "c0"))
    assert [hits(path, dense), hits(path, dense)] == [False, True]


def test_missing_external_data_is_an_error_though_the_cache_has_it(dense, tmp_path):
    onnx.save(dense.proto(), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    hits(tmp_path / "model.onnx", dense)
    (tmp_path / "data").unlink()
    with pytest.raises(gpufsa.ModelError, match="is missing"):
        gpufsa.InferenceSession(tmp_path / "model.onnx")


def test_options_device_tuning_and_code_are_part_of_the_key(dense, path, monkeypatch):
    hits(path, dense)
    assert not hits(path, dense, fusion=False)
    assert not hits(path, dense, chains=False)
    narrow = gpufsa.InferenceSession(path, precision="tf32")
    narrow.run(None, dense.feeds)
    assert not narrow.startup.cache_hit
    assert not hits(path, dense, device=as_gpu())
    assert not hits(path, dense, device=as_gpu(driver="another"))
    assert hits(path, dense)
    tuning = type(gpufsa.WorkloadFactory().options.chooser)
    for owner, name, value in ((tuning, "digest", "tuned"), (keys, "_code_digest", lambda: "edited")):
        monkeypatch.setattr(owner, name, value)
        assert [hits(path, dense), hits(path, dense)] == [False, True]


def test_a_model_with_a_registered_operator_is_not_cached(own_operators):
    model = Model()
    model.add("Scale", model.input(floats(4)), domain="org.example.tests")
    factor = 2

    @gpufsa.register_operator("Scale", domain="org.example.tests")
    def scale(x: gpufsa.Tensor) -> gpufsa.Tensor:
        return x * factor

    assert_close(model.session().run(None, model.feeds), [floats(4) * 2])
    factor = 3
    assert_close(model.session().run(None, model.feeds), [floats(4) * 3])


def _flipped(data):
    return data[:40] + bytes([data[40] ^ 1]) + data[41:]


@pytest.mark.parametrize("damage", [_flipped, lambda data: data[: len(data) // 2], lambda data: b""])
@pytest.mark.parametrize("pattern", ["outline", "interface", "*.variant", "*.index", "*.weights"])
def test_a_damaged_file_is_a_miss_and_is_mended(dense, path, folder, pattern, damage):
    hits(path, dense)
    (file,) = folder.glob(f"models-*/*/{pattern}")
    data = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(data)
    session = gpufsa.InferenceSession(path)
    assert_close(session.run(None, dense.feeds), dense.expected())
    assert session.startup.phases_ms["load"] > 0
    assert hits(path, dense)


def test_another_entrys_files_are_a_miss(dense, path, folder):
    hits(path, dense)
    (theirs,) = folder.glob("models-*/*/about")
    dense.initializers[0].CopyFrom(onnx.numpy_helper.from_array(floats(32, 48, seed=1), "c0"))
    onnx.save(dense.proto(), path)
    hits(path, dense)
    (ours,) = set(folder.glob("models-*/*/about")) - {theirs}
    shutil.rmtree(ours.parent)
    shutil.copytree(theirs.parent, ours.parent)
    assert not hits(path, dense)


def test_a_cache_that_is_full_still_serves_and_warns_of_what_it_lacks(dense, path, monkeypatch):
    hits(path, dense)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(64 << 20))
    assert hits(path, dense)
    with pytest.warns(gpufsa.CacheWarning, match="nearly full"):
        assert not hits(path, dense, fusion=False)


def test_a_folder_that_cannot_be_written_is_a_warning(dense, path, monkeypatch):
    monkeypatch.setenv("GPUFSA_CACHE_DIR", str(path / "under a file"))
    with pytest.warns(gpufsa.CacheWarning, match="Not a directory"):
        assert not hits(path, dense)


def test_the_model_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setenv("GPUFSA_CACHE_MB", "1")
    models = [Model() for _ in range(3)]
    for seed, model in enumerate(models):
        model.add("Add", model.input(floats(100_000)), floats(100_000, seed=seed + 1))
    order = [(0, False), (1, False), (0, True), (2, False), (0, True), (1, False)]
    assert [(i, hits(models[i].proto(), models[i])) for i, _ in order] == order
    assert gpufsa.list_cache().bytes <= 1 << 20


def test_a_cache_cleared_under_a_session_costs_it_nothing(dense, path):
    hits(path, dense)
    session = gpufsa.InferenceSession(path)
    session.run(None, dense.feeds)
    assert not gpufsa.clear_cache().models
    for feeds in (dense.feeds, {"x0": floats(1, 32)}):
        assert_close(session.run(None, feeds), dense.expected(feeds))


def test_the_cache_can_be_turned_off(dense, path, folder, monkeypatch):
    assert not hits(path, dense, cache=False)
    monkeypatch.setenv("GPUFSA_CACHE_MB", "0")
    assert not hits(path, dense)
    assert not list(folder.glob("models-*"))
    monkeypatch.setenv("GPUFSA_CACHE_MB", "lots")
    with pytest.raises(gpufsa.InputError, match="GPUFSA_CACHE_MB"):
        gpufsa.InferenceSession(path)


def large():
    model = Model()
    model.add("Add", model.input(floats(2, 300_000), ["rows", 300_000]), floats(300_000))
    return model


def overwrite(path, shorter):
    with path.open("r+b") as file:
        file.seek(5000)
        file.write(b"1234")
        file.truncate(5004 if shorter else path.stat().st_size)


@pytest.mark.parametrize("shorter", [False, True])
def test_a_model_overwritten_in_place_under_a_warm_session_is_an_error(tmp_path, shorter):
    model, path = large(), tmp_path / "large.onnx"
    onnx.save(model.proto(), path)
    hits(path, model)
    session = gpufsa.InferenceSession(path)
    overwrite(path, shorter)
    assert_close(session.run(None, model.feeds), model.expected())
    with pytest.raises(gpufsa.ModelError, match="overwritten"):
        session.run(None, {"x0": floats(0, 300_000)})


@pytest.mark.parametrize("shorter", [False, True])
def test_weights_overwritten_before_the_first_run_are_not_stored_as_the_old_ones(tmp_path, shorter):
    model, path, data = large(), tmp_path / "large.onnx", tmp_path / "data"
    onnx.save(model.proto(), path, save_as_external_data=True, location="data")
    session, before = gpufsa.InferenceSession(path), data.read_bytes()
    overwrite(data, shorter)
    with pytest.raises(gpufsa.ModelError, match=r"'data' of .* has been overwritten"):
        session.run(None, model.feeds)
    data.write_bytes(before)
    assert_close(session.run(None, model.feeds), model.expected())
    assert hits(path, model)
