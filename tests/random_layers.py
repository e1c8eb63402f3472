"""Layers with random shapes and attributes. Each function adds some to a `Draw`'s model."""

import numpy as np

from tests.harness import Model

INT64 = np.iinfo(np.int64)


class Draw:
    """A model under construction, and the seeded choices that go into it."""

    def __init__(self, seed, opset):
        self.rng, self.model = np.random.default_rng(seed), Model(opset)
        self.add = self.model.add

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def array(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def feed(self, array):
        return self.model.input(array)

    def floats(self, *shape):
        return self.feed(self.array(*shape))

    def weights(self, *shape):
        return self.pick(self.array, self.floats)(*shape)

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def then(self, op, *inputs, **attributes):
        """A layer with an activation after it, so that there is something to fuse."""
        return self.add("LeakyRelu", self.add(op, *inputs, **attributes), alpha=0.5)


def drawn(opset=21, oracle="onnxruntime", **tolerances):
    def mark(function):
        function.opset, function.options = opset, {"oracle": oracle, **tolerances}
        return function

    return mark


def _window(d, rank, dilate=True):
    """Attributes of a sliding window, and an input size that it fits."""
    kernel, rule = d.ints(1, 3, rank), d.pick("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    attributes = {"kernel_shape": kernel, "auto_pad": rule, "strides": d.ints(1, 4, rank)}
    if rule == "NOTSET":
        attributes["pads"] = [d.int(0, k - 1) for k in kernel * 2]
    # onnxruntime does not dilate SAME windows.
    if dilate and not rule.startswith("SAME"):
        attributes["dilations"] = d.ints(1, 2, rank)
    return attributes, d.ints(5, 9 if rank < 3 else 6, rank)


@drawn()
def conv(d):
    attributes, spatial = _window(d, d.pick(1, 2, 2, 3))
    group, channels, filters = d.pick(1, 1, 2, 5), d.pick(1, 1, 3, 8), d.pick(1, 2, 5, 8)
    x, w = (
        d.floats(d.int(1, 2), group * channels, *spatial),
        (group * filters, channels, *attributes["kernel_shape"]),
    )
    d.then("Conv", x, d.weights(*w), d.pick(None, d.array(w[0])), group=group, **attributes)


@drawn()
def conv_transpose(d):
    rank = d.pick(1, 2, 2, 3)
    attributes, spatial = _window(d, rank)
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    if attributes["auto_pad"].startswith("SAME"):
        # onnxruntime does not grow the output to size * stride.
        attributes["strides"] = list(map(min, kernel, strides))
    else:
        attributes["output_padding"] = [d.int(0, s - 1) for s in strides]
    group, channels, filters = d.pick(1, 1, 2), d.pick(1, 3, 8), d.pick(1, 3, 8)
    x, w = d.floats(d.int(1, 2), group * channels, *spatial), d.weights(group * channels, filters, *kernel)
    d.then("ConvTranspose", x, w, d.array(group * filters), group=group, **attributes)


@drawn()
def pooling(d):
    op = d.pick("AveragePool", "AveragePool", "MaxPool", "LpPool")
    attributes, spatial = _window(d, d.pick(1, 2, 2, 3))
    if attributes["auto_pad"] == "NOTSET":
        attributes["ceil_mode"] = d.int(0, 1)
    elif attributes["auto_pad"] != "VALID":
        # onnxruntime shifts a window that is shorter than its stride.
        attributes["strides"] = list(map(min, attributes["kernel_shape"], attributes["strides"]))
    x = d.floats(d.int(1, 2), d.pick(1, 3, 8), *spatial)
    if op == "MaxPool":
        d.add(op, d.add("Round", x), outputs=2, storage_order=d.int(0, 1), **attributes)
    else:
        d.then(
            op,
            x,
            **attributes,
            **({"p": d.int(1, 3)} if op == "LpPool" else {"count_include_pad": d.int(0, 1)}),
        )


@drawn()
def broadcasting(d):
    shape = d.ints(1, 5, d.int(0, 4))
    a, b, c = (d.floats(*[d.pick(1, n) for n in shape[d.int(0, len(shape)) :]]) for _ in range(3))
    mixed = d.add(d.pick("Add", "Sub", "Mul", "Max", "Min"), a, b)
    d.then("Where", d.add("Less", a, c), mixed, c)


@drawn(oracle="reference")
def empty_tensors(d):
    m, k, n = d.rng.permutation([0, d.int(0, 3), d.int(1, 5)]).tolist()
    a = d.floats(m, k)
    product = d.add("Add", d.add("MatMul", a, d.floats(k, n)), d.floats(n))
    joined = d.model.output(d.add("Concat", product, d.floats(d.int(0, 2), n), axis=0))
    d.add("ReduceSum", joined, np.int64([d.axis(2)]), keepdims=d.int(0, 1))
    d.add("Pad", a, np.int64(d.ints(0, 2, 4)), np.float32(3))


@drawn()
def negative_axes(d):
    shape = d.ints(2, 5, d.int(1, 3))
    x, axis = d.add("Neg", d.floats(*shape)), d.axis(len(shape))
    op = d.pick("Gather", "GatherElements", "GatherND")
    if op == "GatherND":
        depth = d.int(1, len(shape))
        y = d.add(op, x, d.feed(np.int64([[d.axis(n) for n in shape[:depth]] for _ in range(3)])))
    else:
        size = shape if op == "GatherElements" else d.ints(1, 3, d.int(1, 2))
        y = d.add(op, x, d.feed(d.rng.integers(-shape[axis], shape[axis], size)), axis=axis)
    y = d.add("Unsqueeze", y, np.int64([-1, -3]))
    d.add(d.pick("ArgMax", "Softmax", "Flatten"), y, axis=d.int(-3, -1))


@drawn()
def slices(d):
    shape = d.ints(1, 7, d.int(1, 3))
    axes = [a - d.pick(0, len(shape)) for a in d.rng.permutation(len(shape))[: d.int(1, 3)]]
    steps = [d.pick(1, 1, 2, 3, -1, -1, -2) for _ in axes]
    starts = [d.pick(d.int(-9, 9), d.int(-2, 2), INT64.max if step < 0 else INT64.min) for step in steps]
    ends = [d.pick(d.int(-9, 9), INT64.min, INT64.min if step < 0 else INT64.max) for step in steps]
    d.then("Slice", d.floats(*shape), *map(np.int64, (starts, ends, axes, steps)))


@drawn(atol=1e-4)
def resize(d):
    mode, spatial = d.pick("nearest", "linear", "cubic"), d.ints(3, 9, 2)
    transforms = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    attributes = {"mode": mode, "coordinate_transformation_mode": d.pick(*transforms)}
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif mode == "cubic":
        attributes |= {"exclude_outside": d.int(0, 1), "cubic_coeff_a": d.pick(-0.5, -0.75)}
    shape = [d.int(1, 2), d.pick(1, 3, 8)]
    scales = [None, np.float32([1, 1, *(d.pick(0.4, 0.65, 1.37, 2, 3) for _ in spatial)])]
    sizes = [None, None, np.int64([*shape, *(d.pick(1, 2, 2 * n, 11, 13) for n in spatial)])]
    d.then("Resize", d.floats(*shape, *spatial), *d.pick(scales, sizes), **attributes)


@drawn(oracle="reference", atol=1e-4)
def resize_filters(d):
    attributes = {"mode": d.pick("linear", "cubic"), "antialias": d.int(0, 1), "exclude_outside": d.int(0, 1)}
    attributes["keep_aspect_ratio_policy"] = d.pick("stretch", "not_larger", "not_smaller")
    roi = d.pick(None, np.float32([0.11, -0.23, 0.87, 1.21]))
    if roi is not None:
        attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    x = d.floats(2, d.pick(7, 11), d.pick(9, 13))
    d.add("Resize", x, roi, None, np.int64(d.ints(3, 15, 2)), axes=[2, 1], **attributes)


@drawn(opset=9)
def opset_9(d):
    x = d.add("Clip", d.floats(*d.ints(2, 4, 4)), min=-0.5, max=d.pick(0.7, 9.0))
    x = d.add(
        "Pad", x, pads=[0, 0, *d.ints(0, 1, 2), 0, 0, *d.ints(0, 1, 2)], mode=d.pick("edge", "constant")
    )
    x = d.add(
        "Upsample", x, np.float32([1, 1, d.pick(2, 1.5), d.pick(1, 3)]), mode=d.pick("nearest", "linear")
    )
    d.add(d.pick("Softmax", "LogSoftmax"), x, **d.pick({}, {"axis": d.int(0, 3)}))


@drawn(oracle="reference")
def large_integers(d):
    a, b = (d.rng.integers(2**53, 2**59, (3, 4)) * d.rng.choice([-1, 1], (3, 4)) for _ in range(2))
    y = d.add(d.pick("Add", "Sub", "Max", "Min"), d.feed(a), d.pick(b, b[0, 0]))
    y = d.add("Pad", d.add(d.pick("Abs", "Neg"), y), np.int64([0, 1, 0, 0]), np.int64(2**53 + 1))
    d.add(d.pick("ReduceSum", "ReduceMax", "ReduceMin"), d.model.output(y), np.int64([d.axis(2)]))


@drawn()
def integer_division(d):
    dtype = d.pick(np.int8, np.int32, np.int64)
    a = d.rng.integers(-100, 100, (4, 8)).astype(dtype)
    b = (d.rng.integers(1, 9, 8) * d.rng.choice([-1, 1], 8)).astype(dtype)
    # Constant operands are folded on the host, which has to agree with the device.
    for x in (d.feed(a), a):
        parts = d.add("Div", x, b), d.add("Mod", x, b), d.add("Mod", x, b, fmod=1)
        d.add("Concat", *parts, axis=0)


@drawn(opset=23, rtol=1e-2, atol=1e-2)
def half_norms(d):
    shape = [d.int(1, 2), 4, d.pick(7, 16, 130)]
    x = d.feed((d.array(*shape) * 2000 + 500).astype(np.float16))
    op = d.pick("LayerNormalization", "InstanceNormalization", "RMSNormalization")
    scale = d.array(shape[1 if op.startswith("Instance") else 2]).astype(np.float16)
    d.then(op, x, *[scale] * (1 if op.startswith("RMS") else 2))


@drawn()
def large_activations(d):
    x = d.feed(d.array(16) * np.float32(10) ** d.rng.integers(0, 12, 16).astype(np.float32))
    ops = "Tanh", "Sigmoid", "Softplus", "Mish", "Elu", "Selu", "Celu", "Softsign", "Erf", "Gelu", "HardSwish"
    d.add("Concat", *(d.add(op, x) for op in d.rng.choice(ops, 5, replace=False).tolist()), axis=0)


@drawn()
def wide_concat(d):
    sizes, axis = d.ints(0, 3, d.int(70, 140)), d.axis(2)
    x = d.floats(*np.roll([sum(sizes), 3], axis))
    pieces = d.add("Split", x, np.int64(sizes), axis=axis, outputs=len(sizes))
    fed = [d.floats(*np.roll([1, 3], axis)) for _ in range(70)]
    d.then("Concat", *d.rng.permutation(pieces + fed).tolist(), axis=axis)


@drawn(oracle="reference")
def pad(d):
    mode, shape = d.pick("constant", "edge", "reflect", "wrap"), d.ints(4, 8, d.int(1, 3))
    pads = d.ints(0, 2 if mode == "reflect" else 9, 2 * len(shape))
    d.then("Pad", d.floats(*shape), np.int64(pads), d.feed(np.float32(2)), mode=mode)


@drawn()
def cropping(d):
    x = d.floats(2, *d.ints(5, 8, 2))
    y = d.add(
        "Pad",
        x,
        np.int64(d.ints(-1, 2, 4)),
        None,
        np.int64([-1, 1]),
        mode=d.pick("constant", "edge", "reflect"),
    )
    d.add("CenterCropPad", y, np.int64(d.ints(1, 11, 2)), axes=[1, -1])


@drawn(atol=1e-4)
def norms(d):
    c, kind = d.pick(4, 6), d.int(0, 4)
    x, vectors = d.floats(2, c, *d.ints(2, 5, 2)), [d.array(c), d.array(c)]
    if kind == 0:
        d.then("GroupNormalization", x, *vectors, num_groups=d.pick(1, 2, c))
    elif kind == 1:
        d.add("BatchNormalization", x, *vectors, d.array(c), abs(d.array(c)), training_mode=1, outputs=3)
    elif kind == 2:
        d.then("LRN", x, size=d.pick(1, 3, 5), alpha=0.3, beta=0.6, bias=1.5)
    elif kind == 3:
        d.then("LpNormalization", x, p=d.int(1, 2), axis=d.axis(4))
    else:
        d.then("MeanVarianceNormalization", x, axes=d.pick([0, 2, 3], [2, 3], [1, 2]))


@drawn(oracle="reference", atol=1e-4)
def einsum(d):
    sizes = {letter: d.int(1, 5) for letter in "abcDE"}
    terms = ["".join(d.rng.choice(list(sizes), d.int(int(not k), 3))) for k in range(d.int(1, 3))]
    used = d.rng.permutation(sorted(set("".join(terms)))).tolist()
    dots, batch = d.pick(("", []), ("...", [2, 3]))
    output = d.pick("", f"->{dots}" + "".join(used[d.int(0, len(used)) :]))
    inputs = [d.floats(*(d.pick(1, n) for n in batch), *map(sizes.get, term)) for term in terms]
    d.add("Einsum", *inputs, equation=", ".join(dots + term for term in terms) + output)


@drawn(atol=1e-4)
def grid_sample(d):
    mode = d.pick("nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else d.int(2, 3)
    x, grid = d.floats(2, 3, *d.ints(2, 6, rank)), d.floats(2, *d.ints(1, 4, rank), rank)
    padding = d.pick("zeros", "border", "reflection")
    d.then("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=d.int(0, 1))


@drawn(atol=1e-4)
def regions(d):
    x, samples = d.floats(2, 4, *d.ints(6, 12, 2)), d.rng.integers(0, 2, 5)
    corner = d.rng.uniform(-3, 10, (5, 2))
    boxes, scale = np.float32(np.hstack([corner, corner + d.rng.uniform(0.2, 9, (5, 2))])), d.pick(0.5, 1.0)
    if d.int(0, 2) == 0:
        rois = d.feed(np.float32(np.column_stack([samples, boxes])))
        d.then("MaxRoiPool", x, rois, pooled_shape=d.ints(1, 4, 2), spatial_scale=scale)
        return
    attributes = {"output_height": d.int(1, 3), "output_width": d.int(1, 3), "sampling_ratio": d.int(0, 2)}
    attributes["coordinate_transformation_mode"] = d.pick("half_pixel", "output_half_pixel")
    d.then(
        "RoiAlign",
        x,
        d.feed(boxes),
        d.feed(samples),
        mode=d.pick("avg", "max"),
        spatial_scale=scale,
        **attributes,
    )


@drawn(oracle="reference", atol=1e-4)
def deform_conv(d):
    group, offset_group, (h, w), pads = d.int(1, 2), d.int(1, 2), d.ints(1, 2, 2), d.ints(0, 1, 4)
    output = 4 + pads[0] + pads[2] - h + 1, 3 + pads[1] + pads[3] - w + 1
    offset, mask = (d.floats(2, offset_group * h * w * n, *output) for n in (2, 1))
    inputs = d.floats(2, 4, 4, 3), d.weights(8, 4 // group, h, w), offset, d.array(8), mask
    d.then("DeformConv", *inputs, group=group, offset_group=offset_group, pads=pads)


@drawn(oracle="reference", atol=1e-4)
def fourier(d):
    inverse, onesided = d.int(0, 1), d.int(0, 1)
    x = d.floats(*d.ints(2, 9, 3), 1 + inverse if onesided else d.int(1, 2))
    length = d.pick(None, np.int64(d.int(2, 12)))
    d.add("DFT", x, length, np.int64(d.pick(0, 1, -2)), inverse=inverse, onesided=onesided)


@drawn(atol=1e-4)
def rearranging(d):
    kind, b = d.int(0, 6), d.int(2, 3)
    if kind == 0:
        y = d.add("DepthToSpace", d.floats(2, 2 * b * b, 2, 3), blocksize=b, mode=d.pick("DCR", "CRD"))
        d.add("SpaceToDepth", y, blocksize=b)
    elif kind == 1:
        d.add("Trilu", d.floats(2, *d.ints(1, 5, 2)), d.feed(np.int64(d.int(-5, 5))), upper=d.int(0, 1))
    elif kind == 2:
        d.add("OneHot", d.feed(d.rng.integers(-7, 7, (3, 4))), np.int64(5), d.floats(2), axis=d.axis(3))
    elif kind == 3:
        lengths, time = d.feed(d.rng.integers(1, 5, 4)), d.int(0, 1)
        d.add("ReverseSequence", d.floats(4, 4, b), lengths, time_axis=time, batch_axis=1 - time)
    elif kind == 4:
        d.add("Hardmax", d.add("Round", d.floats(3, 4, 5)), axis=d.axis(3))
    elif kind == 5:
        blocks = (7 + 1 - 3) // b + 1, 6 - b + 1
        columns = d.floats(2, 3 * 2 * b, blocks[0] * blocks[1])
        attributes = {"strides": [b, 1], "dilations": [2, 1], "pads": [1, 0, 0, 0]}
        d.add("Col2Im", columns, np.int64([7, 6]), np.int64([2, b]), **attributes)
    else:
        d.add("STFT", d.floats(2, 40, 1), np.int64(b), d.weights(d.pick(8, 11)), onesided=d.int(0, 1))
