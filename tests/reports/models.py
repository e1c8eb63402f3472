"""Models that the tests of reports and commands share."""

from pathlib import Path

import numpy as np

from tests.harness import Model, floats

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "models" / "digits.onnx"
HELD_OUT = ROOT / "models" / "digits_inputs.npz"
ODD_NAME = '<script>document.title="run"</script>"\\ &amp; [bold]\x1b[2J\n'


def digits(count=4):
    return {"image": np.load(HELD_OUT)["image"][:count]}


def refused(model, x):
    """A layer that only onnxruntime runs."""
    return model.add("Binarizer", x, domain="ai.onnx.ml", threshold=0.5)


def mixed():
    """MatMul and Relu, a refused layer, then Neg."""
    model = Model()
    x = model.input(floats(2, 8), ["batch", 8])
    model.add("Neg", refused(model, model.add("Relu", model.add("MatMul", x, floats(8, 16)))))
    return model


def chain(ops):
    model = Model()
    x = model.input(floats(4, 8))
    for op in ops:
        x = model.add(op, x)
    return model


def oddly_named():
    model = chain(["Relu", "Neg"])
    for node in model.nodes:
        node.name = ODD_NAME + node.op_type
    return model
