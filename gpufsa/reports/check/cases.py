"""Small models that between them use every kernel family, each with its answer from NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from gpufsa.core.target import CHAINS


class Value(NamedTuple):
    """A tensor of a model under construction, and what it should hold."""

    name: str
    data: Any


class Builder:
    """An ONNX model with its feeds. `state` has the outputs that feed inputs, if it runs as a stream."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.feeds: dict[str, Any] = {}
        self.state: dict[str, str] = {}
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []

    def floats(self, *shape: int, scale: float = 1) -> Any:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def input(self, data: Any, shape: list[int | str] | None = None) -> Value:
        name, code = f"input{len(self.feeds)}", helper.np_dtype_to_tensor_dtype(data.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, code, shape or data.shape))
        self.feeds[name] = data
        return Value(name, data)

    def layer(self, op: str, inputs: list[Any], answer: Any, outputs: int = 1, **attributes: Any) -> Value:
        """Add a layer, whose first output should be `answer`. Inputs that are not values are constants."""
        names = [x.name if isinstance(x, Value) else self._constant(x) for x in inputs]
        results = [f"{op}{len(self._nodes)}_{i}" for i in range(outputs)]
        self._nodes.append(helper.make_node(op, names, results, **attributes))
        return Value(results[0], answer)

    def _constant(self, data: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(data), f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def model(self, result: Value) -> Any:
        outputs = map(helper.make_empty_tensor_value_info, [result.name, *self.state])
        graph = helper.make_graph(self._nodes, "check", self._inputs, list(outputs), self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Case(NamedTuple):
    """`build` adds layers and returns the result. With `narrow`, it is run at each precision.

    The families on trial are those of its `kind` of work. A `timed` case is large enough to time.
    """

    kind: str
    name: str
    build: Callable[[Builder], Value]
    narrow: bool = False
    timed: bool = False


def _softmax(x: Any) -> Any:
    shares = np.exp(x - x.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _elementwise(b: Builder, *shape: int) -> Value:
    x, y = b.input(b.floats(*shape)), b.input(b.floats(*shape))
    return b.layer("Relu", [b.layer("Add", [x, y], None)], np.maximum(x.data + y.data, 0))


def _windows(x: Any) -> Any:
    """Each 3x3 window of padded images."""
    return sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3))


def _image(b: Builder, channels: int, side: int) -> Value:
    """An intermediate with its channels last, as convolutions leave them."""
    x = b.input(b.floats(1, side, side, channels))
    x = b.layer("Tanh", [x], np.tanh(x.data))
    return b.layer("Transpose", [x], x.data.transpose(0, 3, 1, 2), perm=[0, 3, 1, 2])


def _depthwise(b: Builder) -> Value:
    x, weights = _image(b, 24, 14), b.floats(24, 1, 3, 3)
    answer = np.einsum("nchwyx,cyx->nchw", _windows(x.data), weights[:, 0])
    return b.layer("Conv", [x, weights], answer, group=24, pads=[1] * 4)


def _rows(b: Builder, rows: int, length: int) -> Value:
    x = b.input(b.floats(rows, length))
    return b.layer("Softmax", [x], _softmax(x.data))


def _convolution(b: Builder, channels: int, side: int) -> Value:
    x, weights = _image(b, channels, side), b.floats(channels, channels, 3, 3, scale=0.05)
    answer = np.einsum("nchwyx,ocyx->nohw", _windows(x.data), weights, optimize=True)
    return b.layer("Relu", [b.layer("Conv", [x, weights], None, pads=[1] * 4)], np.maximum(answer, 0))


def _groups(b: Builder) -> Value:
    x, weights = _image(b, 64, 11), b.floats(64, 4, 3, 3)
    parts = _windows(x.data).reshape(16, 4, 11, 11, 3, 3), weights.reshape(16, 4, 4, 3, 3)
    answer = np.einsum("gchwyx,gocyx->gohw", *parts).reshape(x.data.shape)
    return b.layer("Conv", [x, weights], answer, group=16, pads=[1] * 4)


def _matmul(b: Builder, rows: int, depth: int, columns: int) -> Value:
    x, weights = b.input(b.floats(rows, depth)), b.floats(depth, columns)
    return b.layer("MatMul", [b.layer("Tanh", [x], None), weights], np.tanh(x.data) @ weights)


def _int8(b: Builder, rows: int, depth: int, columns: int) -> Value:
    x = b.input(b.rng.integers(0, 256, (rows, depth), np.uint8))
    weights = b.rng.integers(-128, 128, (depth, columns), np.int8)
    answer = ((x.data - 3.0) @ (weights + 5.0)).astype(np.int32)
    return b.layer("MatMulInteger", [x, weights, np.uint8(3), np.int8(-5)], answer)


def _four_bits(b: Builder, depth: int, columns: int) -> Value:
    x, scales = b.input(b.floats(1, depth)), b.floats(columns, depth // 32, 1)
    packed = b.rng.integers(0, 256, (columns, depth // 32, 16), np.uint8)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(columns, -1, 32)
    answer = x.data @ ((codes - np.float32(8)) * scales).reshape(columns, depth).T
    sizes: dict[str, Any] = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    return b.layer("MatMulNBits", [x, packed, scales.ravel()], answer, **sizes)


def _normalised_row(b: Builder) -> Value:
    x, weights = b.input(b.floats(1, 192)), b.floats(192, 54)
    normalised = (x.data - x.data.mean()) / np.sqrt(x.data.var() + np.float32(1e-5))
    row = b.layer("LayerNormalization", [x, np.ones(192, np.float32)], normalised)
    return b.layer("MatMul", [row, weights], normalised @ weights)


def _attention(b: Builder, heads: int, queries: int, keys: int) -> Value:
    q, k, v = (b.input(b.floats(heads, n, 64, scale=0.5)) for n in (queries, keys, keys))
    scores = b.layer("MatMul", [q, b.layer("Transpose", [k], None, perm=[0, 2, 1])], None)
    answer = _softmax(q.data @ k.data.swapaxes(1, 2)) @ v.data
    return b.layer("MatMul", [b.layer("Softmax", [scores], None), v], answer)


def _append(b: Builder) -> Value:
    past, new = b.input(b.floats(2, 5, 12), [2, "positions", 12]), b.input(b.floats(2, 1, 12))
    present = b.layer("Concat", [past, new], np.concatenate([past.data, new.data], 1), axis=1)
    b.state[present.name] = past.name
    return b.layer("Neg", [present], -present.data)


def _scan(b: Builder) -> Value:
    x = b.input(b.floats(3, 701))
    return b.layer("CumSum", [x, np.int64(1)], x.data.cumsum(1))


def _sort(b: Builder) -> Value:
    x = b.input(b.floats(2, 701))
    return b.layer("TopK", [x, np.array([300])], -np.sort(-x.data)[:, :300], outputs=2)


def _scatter(b: Builder, adds: bool) -> Value:
    places = b.rng.integers(0, 90, 60) if adds else b.rng.permutation(90)[:60]
    x, at, updates = b.input(b.floats(90)), b.input(places), b.input(b.floats(60))
    answer = x.data.copy()
    if adds:
        np.add.at(answer, places, updates.data)
    else:
        answer[places] = updates.data
    return b.layer("ScatterElements", [x, at, updates], answer, reduction="add" if adds else "none")


def _recurrence(b: Builder, units: int) -> Value:
    x, weights = b.input(b.floats(6, 2, units)), b.floats(1, units, units, scale=units**-0.5)
    states = [np.zeros((2, units), np.float32)]
    for step in x.data:
        states.append(np.tanh((step + states[-1]) @ weights[0].T))
    return b.layer("RNN", [x, weights, weights], np.stack(states[1:])[:, None], hidden_size=units)


def _suppression(b: Builder) -> Value:
    """Pairs of boxes that almost coincide, so that the better of each pair is kept."""
    corners = (np.arange(80) // 2 * 3 + np.arange(80) % 2 / 10).astype(np.float32)
    boxes, scores = corners[None, :, None] + np.array([0, 0, 2, 2], np.float32), b.floats(1, 1, 80)
    kept = [i for i in np.argsort(-scores.ravel()) if scores[0, 0, i] > scores[0, 0, i ^ 1]]
    inputs = [b.input(boxes), b.input(scores), np.array([80]), np.array([0.5], np.float32)]
    return b.layer("NonMaxSuppression", inputs, np.array([[0, 0, i] for i in kept]))


def _determinant(b: Builder) -> Value:
    x = b.input(b.floats(3, 9, 9))
    return b.layer("Det", [x], np.linalg.det(x.data))


def _layers_in_a_row(b: Builder) -> Value:
    """Kernels that can share a launch."""
    x = b.input(b.floats(64, 64))
    for _ in range(4):
        weights = b.floats(64, 64, scale=1 / 8)
        x = b.layer("Tanh", [b.layer("MatMul", [x, weights], None)], np.tanh(x.data @ weights))
    return x


# Each kind of work comes after those that its cases need too. The small cases have awkward sizes.
CASES: tuple[Case, ...] = (
    Case("elementwise", "sum of 3x67", lambda b: _elementwise(b, 3, 67)),
    Case("elementwise", "depthwise convolution", _depthwise),
    Case("elementwise", "sum of 4096x2048", lambda b: _elementwise(b, 4096, 2048), timed=True),
    Case("reduction", "softmax of 7x301", lambda b: _rows(b, 7, 301)),
    Case("reduction", "softmax of 16384x512", lambda b: _rows(b, 16384, 512), timed=True),
    Case("matmul", "matmul 37x132x54", lambda b: _matmul(b, 37, 132, 54), narrow=True),
    Case("matmul", "convolution 36x23x23", lambda b: _convolution(b, 36, 23)),
    Case("matmul", "convolution in 16 groups", _groups, narrow=True),
    Case("matmul", "matmul 1024x512x1024", lambda b: _matmul(b, 1024, 512, 1024), True, timed=True),
    Case("matmul", "convolution 128x56x56", lambda b: _convolution(b, 128, 56), True, timed=True),
    Case("int8", "int8 matmul 37x144x54", lambda b: _int8(b, 37, 144, 54)),
    Case("int8", "int8 matmul 1024x512x1024", lambda b: _int8(b, 1024, 512, 1024), timed=True),
    Case("attention", "attention 2x37x75", lambda b: _attention(b, 2, 37, 75), narrow=True),
    Case("attention", "attention 2x1x300", lambda b: _attention(b, 2, 1, 300)),
    Case("attention", "attention 8x512x512", lambda b: _attention(b, 8, 512, 512), timed=True),
    Case("matvec", "matmul 1x136x54", lambda b: _matmul(b, 1, 136, 54)),
    Case("matvec", "norm and matmul 1x192x54", _normalised_row),
    Case("matvec", "4-bit matmul 1x160x54", lambda b: _four_bits(b, 160, 54)),
    Case("matvec", "4-bit matmul 1x4096x4096", lambda b: _four_bits(b, 4096, 4096), timed=True),
    Case("append", "appending to a cache", _append),
    Case("scan", "cumulative sum", _scan),
    Case("sort", "top 300 of 701", _sort),
    Case("claim", "scatter", lambda b: _scatter(b, adds=False)),
    Case("accumulate", "scatter with sums", lambda b: _scatter(b, adds=True)),
    Case("recurrence", "RNN of 24 units", lambda b: _recurrence(b, 24)),
    Case("recurrence", "RNN of 520 units", lambda b: _recurrence(b, 520)),
    Case("suppression", "non-maximum suppression", _suppression),
    Case("determinant", "determinant", _determinant),
)
CHAINED = Case(CHAINS, "four layers in a row", _layers_in_a_row, narrow=True)
