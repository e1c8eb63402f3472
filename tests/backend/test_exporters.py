"""Files as exporters write them."""

import itertools

import numpy as np
import pytest
from onnx import helper

import gpufsa
from tests.harness import Model, assert_close, floats, launches
from tests.text_models import Text


def test_transposes_around_convolutions_cost_no_kernel(device):
    def network(channels_last):
        def wrapped(op, x, *weights, **attributes):
            if not channels_last:
                return model.add(op, x, *weights, **attributes)
            y = model.add(op, model.add("Transpose", x, perm=[0, 3, 1, 2]), *weights, **attributes)
            return model.add("Transpose", y, perm=[0, 2, 3, 1])

        model = Model()
        x = model.input(floats(2, 8, 8, 8), ["batch", 8, 8, 8])
        y = model.add("Relu", wrapped("Conv", x, floats(8, 8, 3, 3) / 8, floats(8), pads=[1] * 4))
        z = model.add("Relu", wrapped("Conv", y, floats(8, 1, 3, 3), group=8, pads=[1] * 4))
        z = model.add("Add", wrapped("Conv", z, floats(8, 8, 1, 1)), y)
        wrapped("MaxPool", z, kernel_shape=[2, 2], strides=[2, 2])
        return model

    model = network(channels_last=True)
    kernels = launches(model.check(device=device, atol=1e-4), model.feeds)
    layers = [{layer.op for layer in kernel.layers} for kernel in kernels]
    assert [ops & {"Conv", "MaxPool"} for ops in layers] == [{"Conv"}] * 3 + [{"MaxPool"}]


def test_unused_imports_and_wrong_declared_shapes():
    model = Text("""
    g (float[n, 3] x) => (float[1, 7] y, int64[9] shape) <float[1, 1, 1] z> {
        z = Concat<axis = 1>(x, x)
        y = Relu(z)
        shape = Shape(z)
    }""")
    model.model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 2), helper.make_opsetid("x.y", 99)])
    x = floats(4, 3)
    assert_close(model.session().run(None, {"x": x}), [np.tile(x, 2).clip(0), np.array([4, 6])])


def test_initializers_that_are_inputs_are_defaults():
    defaults = {"w": floats(4, 4), "b": floats(4), "shape": np.array([2, 6])}
    others = {"w": floats(4, 4, seed=1), "b": floats(4, seed=1), "shape": np.array([6, 2])}
    session = Text(
        """g (float[3, 4] x, float[4, 4] w, float[4] b, int64[2] shape) => (y) {
            twice = Add(b, b)
            z = Gemm(x, w, twice)
            y = Reshape(z, shape)
        }""",
        weights=defaults,
    ).session()
    assert [given.name for given in session.get_inputs()] == ["x"]
    subsets = [names for count in range(4) for names in itertools.combinations(others, count)]
    x = floats(3, 4)
    for choice in np.random.default_rng(0).integers(len(subsets), size=20):
        overrides = {name: others[name] for name in subsets[choice]}
        w, b, shape = (defaults | overrides).values()
        assert_close(session.run(None, {"x": x, **overrides}), [(x @ w + 2 * b).reshape(shape)])


PIECES = [
    "*/",
    "/*",
    "//",
    "\\",
    "\n",
    '"',
    "??/",
    "#",
    "{{",
    "}}",
    "%s",
    " ",
    ".",
    "_",
    "0",
    "é",
    "名",
    "int",
]


@pytest.mark.parametrize("seed", range(2))
def test_any_text_names_a_tensor_layer_or_axis(seed):
    rng = np.random.default_rng(seed)
    odd = iter(dict.fromkeys("".join(rng.choice(PIECES, rng.integers(1, 5))) for _ in range(200)))
    model = Model()
    x = model.input(floats(3, 8), [next(odd), 8])
    other = model.input(floats(5, 8), [next(odd), 8])
    model.add("Softmax", model.add("MatMul", model.add("Concat", x, other, axis=0), floats(8, 8)))
    expected, proto, renamed = model.expected(), model.proto(), {}
    graph = proto.graph
    for item in (*graph.input, *graph.initializer, *graph.output, *graph.node):
        item.name = renamed.setdefault(item.name, next(odd))
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [renamed.setdefault(name, next(odd)) for name in names]
    feeds = {renamed[name]: data for name, data in model.feeds.items()}
    assert_close(gpufsa.InferenceSession(proto, fallback=False).run(None, feeds), expected)


@pytest.mark.parametrize("seed", range(6))
def test_outputs_that_no_kernel_computes_share_no_memory(seed):
    rng, x, w = np.random.default_rng(seed), floats(2, 3), floats(2, 3, seed=1)
    values = {"x": x, "w": w, "same": x, "alias": x, "fixed": w, "sum": x + w, "twin": x + w}
    names = rng.permutation(list(values))[:5].tolist()
    session = Text(
        f"""g (float[2, 3] x) => ({", ".join(f"float[2, 3] {name}" for name in names)}) {{
            same = Identity(x)
            alias = Cast<to = 1>(same)
            fixed = Identity(w)
            sum = Add(x, w)
            twin = Identity(sum)
        }}""",
        weights={"w": w},
    ).session()
    for on_device in (False, True, False):
        fed = x.copy()
        for name, result in zip(names, session.run(None, {"x": fed}, on_device=on_device), strict=True):
            assert_close(result.get() if on_device else result, values[name], name=name)
            result.set(np.zeros_like(x)) if on_device else result.fill(0)
        assert_close(fed, x)


def test_the_channel_shuffles_of_shufflenet(device):
    model = Model()
    x = model.input(floats(2, 96, 3, 3), ["n", 96, 3, 3])
    for block in range(8):
        kept, changed = model.add("Split", x, axis=1, num_outputs=2, outputs=2)
        changed = model.add("Conv", changed, floats(48, 48, 1, 1, seed=block) / 7)
        x = model.add("Reshape", model.add("Concat", kept, changed, axis=1), [0, 2, 48, 3, 3])
        x = model.add("Reshape", model.add("Transpose", x, perm=[0, 2, 1, 3, 4]), [0, 96, 3, 3])
    model.check(device=device)
