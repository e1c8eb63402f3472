"""Files as exporters write them, and files that are broken."""

import errno
import mmap
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import gpufsa
from gpufsa.backend.onnx import inline_weights, structure
from gpufsa.backend.onnx.loader import load
from tests.harness import Model, assert_close, floats

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


def small():
    model = Model()
    model.add("Relu", model.add("Add", model.input(floats(5000)), floats(5000, seed=1)))
    return model


def saved(folder, model=None, location="weights.bin", **options):
    folder.mkdir(parents=True, exist_ok=True)
    path, proto = folder / "model.onnx", (model or small()).proto()
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0, **options)
    return path


def edited(path, **fields):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(fields.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())
    return path


def assert_runs(source, model=None):
    model = model or small()
    assert_close(gpufsa.InferenceSession(source, fallback=False).run(None, model.feeds), model.expected())


def refused(source, words):
    with pytest.raises(gpufsa.ModelError, match=words):
        gpufsa.InferenceSession(source)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"\x08\x0a", "has no graph"),
        (small().proto().SerializeToString()[:-500], "cut short"),
        (small().proto().SerializeToString()[:-6], "cut short"),
    ],
    ids=["empty", "pointer", "html", "zip", "no graph", "cut in the graph", "cut after the graph"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, data, words):
    (tmp_path / "model.onnx").write_bytes(data)
    refused(tmp_path / "model.onnx", f"model.onnx.*{words}")
    refused(data, words)


def test_the_command_line_prints_one_message(tmp_path):
    proto = small().proto()
    proto.graph.node[0].input[0] = "ghost"
    onnx.save(proto, path := tmp_path / "model.onnx")
    command = [sys.executable, "-c", "from gpufsa.cli.main import main; main()", "run", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == ["Error: Add 'Add0' reads 'ghost', which nothing before it defines."]


def test_a_path_that_is_no_file(tmp_path):
    refused(tmp_path / "absent.onnx", "No such file")
    refused(tmp_path, "Is a directory")
    with pytest.raises(gpufsa.InputError, match="not NoneType"):
        gpufsa.InferenceSession(None)


def test_external_weights_by_bare_name_hard_linked_and_then_deleted(tmp_path, monkeypatch):
    saved(tmp_path)
    os.link(tmp_path / "weights.bin", tmp_path / "copy.bin")
    monkeypatch.chdir(tmp_path)
    session = gpufsa.InferenceSession("model.onnx", fallback=False)
    (tmp_path / "weights.bin").unlink()
    assert_close(session.run(None, small().feeds), small().expected())


def test_the_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    saved(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_runs(snapshot / "model.onnx")


def test_the_hugging_face_cache_with_blobs_that_repositories_share(tmp_path):
    repository = tmp_path / "hub" / "models--owner--name"
    snapshot = repository / "snapshots" / "main" / "onnx"
    saved(snapshot)
    (repository / "blobs").mkdir()
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        (shared := tmp_path / "hub" / "blobs" / blob).mkdir(parents=True)
        (repository / "blobs" / blob).symlink_to((snapshot / name).rename(shared / "hash"))
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_runs(snapshot / "model.onnx")
    # A model may not name another repository's file in that store.
    proto = onnx.load(snapshot / "model.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../../../../blobs/b2/hash"
    (snapshot / "other.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(gpufsa.ModelError, match="outside the model's folder"):
        load(snapshot / "other.onnx")


def test_changing_a_model_proto_does_not_change_a_session_made_from_it():
    proto = small().proto()
    session = gpufsa.InferenceSession(proto)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(floats(5000, seed=2), "c0"))
    assert_close(session.run(None, small().feeds), small().expected())


def test_external_tensors_of_every_width_and_in_attributes(tmp_path):
    arrays = [np.arange(-7, 8).astype(t) for t in (np.int8, ml_dtypes.int4, ml_dtypes.bfloat16, np.int64)]
    model = Model()
    for array in arrays:
        model.add("Identity", array)
    model.add("Constant", value=onnx.numpy_helper.from_array(floats(600, 500), "literal"))
    session = gpufsa.InferenceSession(saved(tmp_path, model, convert_attribute=True), fallback=False)
    assert_close(session.run(None, {}), [*arrays, floats(600, 500)], 0, 0)


def test_weights_that_lie_past_4_gb(tmp_path):
    path, offset = saved(tmp_path), 2**32 + 1
    data = (tmp_path / "weights.bin").read_bytes()
    with (tmp_path / "weights.bin").open("wb") as sparse:
        sparse.seek(offset)
        sparse.write(data)
    assert_runs(edited(path, offset=offset))


@pytest.mark.long
def test_weights_over_2_gb(tmp_path):
    model, rows = Model(), 200_000
    indices = model.input(np.array([0, rows - 1]))
    model.add("Sum", *(model.add("Gather", np.float32(0), indices) for _ in range(3)))
    proto, nbytes = model.proto(), rows * 1000 * 4
    with (tmp_path / "weights.bin").open("wb") as sparse:
        for i, tensor in enumerate(proto.graph.initializer):
            tensor.dims[:] = [rows, 1000]
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", i * nbytes, nbytes)
            tensor.ClearField("raw_data")
            sparse.seek((i + 1) * nbytes - 4000)
            sparse.write(floats(1000, seed=i).tobytes())
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    (result,) = gpufsa.InferenceSession(tmp_path / "model.onnx", fallback=False).run(None, model.feeds)
    assert_close(result, np.stack([np.zeros(1000, np.float32), sum(floats(1000, seed=i) for i in range(3))]))


def test_missing_short_and_unfetched_data(tmp_path):
    path, data = saved(tmp_path), tmp_path / "weights.bin"
    refused(path.read_bytes(), "'c0'.*give the model by its path")
    data.write_bytes(data.read_bytes()[:-1])
    refused(path, "'c0'.*'weights.bin' is cut short")
    data.write_bytes(POINTER)
    refused(path, "'weights.bin' is a Git LFS pointer")
    data.unlink()
    refused(path, "'weights.bin' is missing")


def test_wrong_lengths(tmp_path):
    refused(edited(saved(tmp_path / "a"), length=400), "20,000 bytes, but it has 400")
    refused(edited(saved(tmp_path / "b"), offset=-4), "from -4|offset")
    proto = small().proto()
    proto.graph.initializer[0].dims[0] = 2**40
    refused(proto, "'c0'.*but it has 20,000")
    proto.graph.initializer[0].dims[0] = -1
    refused(proto, r"'c0': its shape is \[-1\]")


def large(*arrays):
    model = Model()
    model.input(floats(1))
    for array in arrays:
        model.output(model.add("Cast", array, to=onnx.TensorProto.FLOAT))
    return model


def test_large_weights_in_the_models_own_file_keep_their_types_and_order():
    steps = np.arange(150_001) % 7
    arrays = [(steps - 3).astype(t) for t in (np.float64, np.int8, ml_dtypes.int4, ml_dtypes.bfloat16)]
    model = large(arrays[0], np.float32([1, 2]), *arrays[1:], steps > 2)
    proto = model.proto()
    # Fields that a later ONNX may add, one of each encoding.
    unknown = b"\xf8\x07\x81\x01" + b"\xf9\x07" + bytes(8) + b"\xfa\x07\x01!" + b"\xfd\x07" + bytes(4)
    for message in (proto, proto.graph, proto.graph.initializer[0]):
        message.MergeFromString(unknown)
    parsed, set_aside = inline_weights.parse(memoryview(proto.SerializeToString()))
    assert len(set_aside) == 5
    for tensor in parsed.graph.initializer:
        tensor.raw_data = bytes(set_aside.get(tensor.name, tensor.raw_data))
    assert parsed == proto
    results = gpufsa.InferenceSession(proto.SerializeToString()).run(None, model.feeds)
    assert_close(results, [*map(np.float32, [steps - 3, [1, 2], *[steps - 3] * 3, steps > 2])])


def test_large_weights_in_the_models_own_file_are_checked():
    proto = large(floats(50_000)).proto()
    refused(proto.SerializeToString()[:-30_000], "cut short")
    proto.graph.initializer[0].dims[0] = 50_001
    refused(proto.SerializeToString(), "'c0'.*200,004 bytes, but it has 200,000")


def test_data_outside_the_models_folder(tmp_path):
    path, outside = saved(tmp_path / "model"), tmp_path / "model-other.bin"
    (tmp_path / "model" / "weights.bin").rename(outside)
    (tmp_path / "model" / "link.bin").symlink_to(outside)
    for location in ("../model-other.bin", outside, "link.bin"):
        refused(edited(path, location=location), "outside the model's folder")


@pytest.mark.parametrize("place", ["input", "output", "node", "graph", "producer", "key", "value"])
def test_text_that_is_not_utf_8_is_escaped_and_cached(place):
    names = {name: name for name in ("input", "output", "node", "graph", "producer", "key", "value")}
    names[place] = "caf?"
    x, y = (helper.make_tensor_value_info(names[n], 1, [2]) for n in ("input", "output"))
    node = helper.make_node("Relu", [x.name], [y.name], names["node"])
    proto = helper.make_model(
        helper.make_graph([node], names["graph"], [x], [y]), producer_name=names["producer"]
    )
    proto.metadata_props.add(key=names["key"], value=names["value"])
    for is_warm in (False, True):
        session = gpufsa.InferenceSession(proto.SerializeToString().replace(b"caf?", b"caf\xe9"))
        assert session.run(None, {session.get_inputs()[0].name: np.float32([-1, 2])})[0].tolist() == [0, 2]
        assert session.startup.cache_hit == is_warm
    shown = repr([session.get_inputs(), session.get_outputs(), session.get_modelmeta()])
    assert (r"'caf\\xe9'" in shown) == (place != "node")


def test_unsorted_nodes():
    proto = small().proto()
    proto.graph.node.reverse()
    assert_runs(proto)


def test_a_subgraph_may_read_from_a_later_node():
    model = Model()
    result = helper.make_empty_tensor_value_info("inner")
    branch = helper.make_graph([helper.make_node("Neg", ["Relu1_0"], ["inner"])], "branch", [], [result])
    model.add("If", model.input(True), then_branch=branch, else_branch=branch)
    model.add("Relu", model.input(floats(3)))
    assert [layer.op for layer in load(model.proto()).graph.layers] == ["Relu", "If"]


def test_a_subgraphs_own_names_hide_those_around_it_and_its_nodes_may_be_unsorted():
    model = Model()
    nodes = [helper.make_node("Neg", ["Relu1_0"], ["inner"]), helper.make_node("Abs", ["x1"], ["Relu1_0"])]
    branch = helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info("inner")])
    flag, x = model.input(True), model.input(floats(3))
    model.output(model.add("Relu", model.add("If", flag, then_branch=branch, else_branch=branch)))
    model.output("If0_0")
    results = gpufsa.InferenceSession(model.proto(), fallback=False).run(["If0_0"], model.feeds)
    assert_close(results, [-abs(model.feeds[x])])


def test_an_input_that_is_also_an_untyped_output_keeps_its_type():
    proto = small().proto()
    proto.graph.output.append(helper.make_empty_tensor_value_info("x0"))
    (port,) = gpufsa.InferenceSession(proto).get_inputs()
    assert (port.type, port.shape) == ("tensor(float)", [5000])


def test_functions_beside_large_weights_and_maps(tmp_path):
    proto, weights = with_functions([[]]), floats(50_000)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    proto.graph.node.append(helper.make_node("f0", ["w"], ["negated"], domain="local"))
    proto.graph.output.append(helper.make_empty_tensor_value_info("negated"))
    session = gpufsa.InferenceSession(proto.SerializeToString(), fallback=False)
    for opened in (session, pickle.loads(pickle.dumps(session))):
        assert_close(opened.run(["negated"], {"x0": floats(3)}), [-weights])
    kind = helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    proto.graph.input.append(helper.make_value_info("table", kind))
    assert load(proto).graph.inputs[-1].container == "map(int64,tensor(float))"


def test_cycles_and_undefined_or_twice_defined_values():
    def changed(node, field, name):
        proto = small().proto()
        getattr(proto.graph.node[node], field)[0] = name
        return proto

    refused(changed(0, "input", "Relu1_0"), "cycle: .*Add 'Add0'")
    refused(changed(0, "input", "Add0_0"), "cycle: Add 'Add0' -> Add 'Add0'")
    refused(changed(0, "input", "ghost"), "Add 'Add0' reads 'ghost'")
    refused(changed(1, "output", "Add0_0"), "Relu 'Relu1' defines 'Add0_0', which its graph has already")


def with_functions(calls):
    """Function i is a chain of calls to the functions calls[i], or a Neg if there are none."""
    model = Model()
    model.add("f0", model.input(floats(3)), domain="local")
    proto = model.proto()
    for i, called in enumerate(calls):
        nodes = [
            helper.make_node(f"f{c}", [f"v{j}"], [f"v{j + 1}"], domain="local") for j, c in enumerate(called)
        ]
        nodes = nodes or [helper.make_node("Neg", ["v0"], ["v1"])]
        function = helper.make_function("local", f"f{i}", ["v0"], nodes[-1].output, nodes, proto.opset_import)
        proto.functions.append(function)
    return proto


def test_functions_that_never_end():
    refused(with_functions([[0]]), "'f0' calls itself")
    refused(with_functions([[1], [2], [1]]), "'f1' calls itself")
    refused(with_functions([*([i + 1] * 10 for i in range(12)), []]), "the limit is 500,000")
    refused(with_functions([*([i + 1] for i in range(2000)), []]), "more than 30 deep")
    deepest = with_functions([*([i + 1] for i in range(structure.MAX_NESTING - 1)), []])
    assert [layer.op for layer in load(deepest).graph.layers] == ["Neg"]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Transpose", {"perm": [0, 0, 1, 2]}),
        ("Softmax", {"axis": 7}),
        ("Softmax", {"axis": [1, 2]}),
        ("Flatten", {"axis": "one"}),
        ("MaxPool", {"kernel_shape": [2, 2], "strides": [0, 0]}),
        ("MaxPool", {"kernel_shape": [-2, 2]}),
        ("MaxPool", {"kernel_shape": [2]}),
        ("MaxPool", {}),
        ("Cast", {"to": 999}),
    ],
)
def test_impossible_attributes_name_their_layer(op, attributes):
    model = Model()
    model.add(op, model.input(floats(1, 2, 4, 4)), **attributes)
    with pytest.raises(gpufsa.Error, match=f"{op} '{op}0'"):
        model.session()


def test_a_model_may_be_overwritten_once_it_is_open(tmp_path):
    model, path = Model(), tmp_path / "model.onnx"
    model.add("MatMul", model.input(floats(2, 600)), floats(600, 600) / 25)
    onnx.save(model.proto(), path)
    session = gpufsa.InferenceSession(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(session.run(None, model.feeds), model.expected())


def test_a_file_system_that_cannot_map_files(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    model = Model()
    model.add("MatMul", model.input(floats(2, 600)), floats(600, 600) / 25)
    onnx.save(model.proto(), tmp_path / "whole.onnx")
    external = saved(tmp_path, model)
    monkeypatch.setattr(mmap, "mmap", refuse)
    assert_runs(tmp_path / "whole.onnx", model)
    assert_runs(external, model)
