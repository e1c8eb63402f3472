"""Building small models, and comparing them with independent oracles.

PoCL takes most of a second to build a program however small it is, so put many cases into
one model: `Model.add` any number of nodes, then `check` once.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
from onnx import helper, numpy_helper

import gpufsa
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from gpufsa.reports.devices import target_for

DESCRIBED = Path(__file__).parent / "compilers" / "devices"


@functools.cache
def as_gpu(**limits):
    """The test device, given the schedules of a GPU with these limits."""
    real = open_device()
    small = {"kind": "gpu", "vector_width": 4, "max_work_group": 256, "local_bytes": 32 << 10, "ptx": 0}
    # The name picks the profile. NVIDIA's uses local memory and the largest tiles.
    small |= {"name": "a small GPU with NVIDIA's profile", "driver": "", "dedicated_local": True}
    return Device(real.cl, dataclasses.replace(real.target, **small | limits))


@functools.cache
def as_described(name, **limits):
    """The test device, given the profile of a GPU in compilers/devices and those features that both have."""
    real, target = open_device(), target_for(DESCRIBED / f"{name}.json")
    shared = ("max_work_group", "local_bytes", "fp64", "exact_division")
    both = {limit: min(getattr(real.target, limit), getattr(target, limit)) for limit in shared}
    return Device(real.cl, dataclasses.replace(target, **both | limits))


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


class Model:
    """An ONNX graph under construction. Results that no node reads are its outputs."""

    def __init__(self, opset=21):
        self.opsets = {"": opset}
        self.nodes, self.inputs, self.initializers, self.feeds, self.kept = [], [], [], {}, []

    def input(self, array, shape=None):
        """A graph input that is fed `array`. Names in `shape` are dynamic axes."""
        array, name = np.asarray(array), f"x{len(self.inputs)}"
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, array.shape if shape is None else shape))
        self.feeds[name] = array
        return name

    def constant(self, array):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def add(self, op, *inputs, outputs=1, domain="", **attributes):
        """Append a node. An input is a name, None for one left out, or data for a constant."""
        names = ["" if i is None else i if isinstance(i, str) else self.constant(i) for i in inputs]
        name = f"{op}{len(self.nodes)}"
        results = [f"{name}_{i}" for i in range(outputs)]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def output(self, name):
        """Make a result an output although a node reads it."""
        self.kept.append(name)
        return name

    def proto(self):
        read = {name for node in self.nodes for name in node.input}
        names = [n for node in self.nodes for n in node.output if n not in read or n in self.kept]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid(*item) for item in self.opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def session(self, **options):
        return gpufsa.InferenceSession(self.proto(), **{"fallback": False} | options)

    def expected(self, feeds=None, oracle="onnxruntime"):
        if oracle == "reference":
            return onnx.reference.ReferenceEvaluator(self.proto()).run(None, feeds or self.feeds)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.proto().SerializeToString(), options)
        return session.run(None, feeds or self.feeds)

    def check(self, *more_feeds, oracle="onnxruntime", rtol=1e-4, atol=1e-5, **options):
        """Compare every output with an oracle, on the model's feeds and then on others."""
        session = self.session(**options)
        for feeds in (self.feeds, *more_feeds):
            pairs = zip(session.run(None, feeds), self.expected(feeds, oracle), strict=True)
            for output, (actual, expected) in zip(session.get_outputs(), pairs, strict=True):
                assert_close(actual, expected, rtol, atol, output.name)
        return session


def assert_close(actual, expected, rtol=1e-4, atol=1e-5, name=""):
    """Shapes, types and all but floats must be equal."""
    if isinstance(expected, list):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, rtol, atol, name)
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if gpufsa.DataType.from_numpy(expected.dtype).is_float:
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, name)


def launches(session, feeds):
    """The kernels that one run launches."""
    workspace = session._factory.workspace
    workspace.trace = trace = []
    session.run(None, feeds)
    workspace.trace = None
    return [traced.kernel for traced in trace]


def check_every_schedule(model, *more_feeds, tolerance=1e-5, ranks=slice(None), **options):
    """Run a model once per rank of its candidate schedules. Returns the templates that ran."""
    expected = [(feeds, model.expected(feeds)) for feeds in (model.feeds, *more_feeds)]
    templates, counts = set(), [1]
    for rank in range(100)[ranks]:

        def choose(work, schedules, rank=rank):
            counts.append(len(schedules))
            return rank % len(schedules)

        if templates and rank >= max(counts):
            break
        session = model.session(**options)
        session._factory.options = dataclasses.replace(session._factory.options, chooser=choose)
        for feeds, outputs in expected:
            for position, (ours, theirs) in enumerate(zip(session.run(None, feeds), outputs, strict=True)):
                error = np.linalg.norm(ours.astype(float) - theirs) / np.linalg.norm(theirs.astype(float))
                assert error <= tolerance, f"output {position}, schedules of rank {rank}"
            templates |= {kernel.template for kernel in launches(session, feeds)}
    return templates


def launches_of(session):
    session.factory.finish_builds()
    (executable,) = session._factory.workspace.executables
    return executable.program.launches
