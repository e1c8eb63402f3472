import numpy as np
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def add(model, op, x, hidden, lengths=None, states=(), fed=False, **attributes):
    """A layer with seeded weights, which are inputs if `fed`."""
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    weights = [
        floats(ways, rows, 3),
        floats(ways, rows, hidden, seed=1) / np.float32(hidden**0.5),
        floats(ways, 2 * rows),
    ]
    weights = map(model.input, weights) if fed else weights
    outputs = 3 if op == "LSTM" else 2
    return model.add(op, x, *weights, lengths, *states, hidden_size=hidden, outputs=outputs, **attributes)


def test_any_batch_length_and_sequence_lengths(device):
    def feeds(steps, batch):
        lengths = np.random.default_rng(steps).integers(0, steps + 1, batch, np.int32)
        return {"x0": floats(steps, batch, 3), "x1": lengths, "x2": floats(2, batch, 20)}

    model = Model(7)
    x, lengths, h = map(
        model.input, feeds(5, 3).values(), [["steps", "batch", 3], ["batch"], [2, "batch", 20]]
    )
    add(model, "LSTM", x, 20, lengths, [h, h, floats(2, 60)], direction="bidirectional", clip=1.5)
    add(model, "GRU", x, 20, lengths, [h], direction="bidirectional")
    session = model.check(feeds(2, 9), feeds(30, 4), device=device)
    assert len(session._factory.workspace.executables) == 1
    with pytest.raises(gpufsa.Error, match=r"LSTM.*sequence length is out of range"):
        session.run(None, model.feeds | {"x1": np.int32([1, 6, 2])})


def test_networks_too_large_for_one_work_group(device):
    model = Model()
    x = model.input(floats(4, 5, 3), ["steps", 5, 3])
    add(model, "LSTM", x, 260, direction="reverse", input_forget=1)
    add(model, "GRU", x, 300)
    model.check({"x0": floats(7, 5, 3)}, device=device)


def test_activations_and_weights_that_are_fed():
    model = Model()
    x = model.input(floats(4, 1, 3))
    names = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]
    numbers = {"activation_alpha": [0.3, 0.1, 0.8, 0.7], "activation_beta": [0.4, 1.2]}
    add(model, "LSTM", x, 5, fed=True, direction="bidirectional", activations=names, **numbers)
    add(model, "GRU", x, 1, linear_before_reset=1, direction="reverse", clip=0.9)
    add(model, "RNN", x, 4, direction="bidirectional", activations=["Relu", "Softplus"])
    model.check()


def test_batch_first_is_the_transpose():
    x, h = floats(4, 2, 3), floats(1, 2, 6)
    plain, swapped = Model(), Model()
    add(plain, "GRU", plain.input(x), 6, None, [h], linear_before_reset=1)
    add(
        swapped,
        "GRU",
        swapped.input(x.swapaxes(0, 1)),
        6,
        None,
        [h.swapaxes(0, 1)],
        linear_before_reset=1,
        layout=1,
    )
    y, last = plain.expected()
    assert_close(swapped.session().run(None, swapped.feeds), [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


def test_misfits_are_named():
    model = Model()
    add(model, "RNN", model.input(floats(4, 2, 7)), 6)
    with pytest.raises(gpufsa.Error, match="W is float32 1x6x3, but must be float32 1x6x7"):
        model.session()
    model = Model()
    add(model, "RNN", model.input(floats(4, 2, 3)), 6, activations=["Cube"])
    with pytest.raises(gpufsa.Error, match="'cube' is not one of"):
        model.session()


def test_no_steps_leave_the_initial_state():
    model, h = Model(), floats(1, 2, 4)
    add(model, "RNN", model.input(floats(0, 2, 3)), 4, None, [model.input(h)])
    assert_close(model.session().run(None, model.feeds), [floats(0, 1, 2, 4), h])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-12)])
def test_other_floats(dtype, tolerance):
    def network(*arrays):
        model = Model()
        model.add("LSTM", model.input(arrays[0]), *arrays[1:], hidden_size=8)
        return model

    arrays = [floats(*shape, dtype=dtype) for shape in [(5, 1, 3), (1, 32, 3), (1, 32, 8)]]
    (exact,) = network(*map(np.float64, arrays)).expected(oracle="reference")
    model = network(*arrays)
    assert_close(model.session().run(None, model.feeds)[0], exact.astype(dtype), 0, tolerance)
