"""Running many calls of the operator API as one program, and NumPy's view of quantised values."""

import numpy as np

import gpufsa
from gpufsa import DataType, TensorInfo
from tests.quantised import assert_within_a_step, raw


def data_for(rng, info):
    if info.dtype.is_float:
        return rng.standard_normal(info.shape).astype(info.dtype.numpy)
    return raw(rng, info.dtype.numpy, *info.shape)


def info_of(array):
    return TensorInfo(array.shape, DataType.from_numpy(array.dtype))


def real(values, info):
    if info.scale is None:
        return values.astype(np.float64)
    shape = [-1 if axis == info.axis else 1 for axis in range(values.ndim)]
    scale = np.reshape(info.scale, shape) if isinstance(info.scale, tuple) else info.scale
    return (values.astype(np.float64) - info.zero_point) * scale


def stored(values, info):
    if info.scale is None:
        return values.astype(info.dtype.numpy)
    limits = np.iinfo(info.dtype.numpy)
    return np.clip(np.rint(values / info.scale) + info.zero_point, limits.min, limits.max).astype(
        limits.dtype
    )


class Cases:
    """Sketches with their expected results. They share one program, which is what takes the time."""

    def __init__(self, device=None):
        self.device, self.cases = device, []

    def sketch(self, label, sketch, arrays, expected):
        self.cases.append((label, sketch, arrays, expected))

    def call(self, op, inputs, expected, output=None, **attributes):
        """An input is an array, or raw values and their info."""
        pairs = [x if isinstance(x, tuple) else (x, info_of(x)) for x in inputs]
        infos = [info for _, info in pairs]
        label = f"{op} {', '.join(map(str, infos))} {attributes}"
        status = gpufsa.LayerSupport(self.device).is_supported(op, infos, output, **attributes)
        assert status.ok, f"{label}: {status.reason}"
        sketch = gpufsa.Sketch(self.device)
        y = sketch.create_op(op, [sketch.input(info) for info in infos], output, **attributes)
        assert status.outputs == (y.info,)
        sketch.output(y)
        self.sketch(label, sketch, [array for array, _ in pairs], expected)

    def check(self):
        whole = gpufsa.Sketch(self.device)
        for _, sketch, _, _ in self.cases:
            whole.inputs += sketch.inputs
            whole.outputs += sketch.outputs
        workload = gpufsa.WorkloadFactory(self.device).create(whole)
        results = workload.run(*(array for _, _, arrays, _ in self.cases for array in arrays))
        for (label, _, _, expected), y, actual in zip(self.cases, whole.outputs, results, strict=True):
            assert (actual.shape, actual.dtype) == (y.shape, y.dtype.numpy), label
            if expected is None:
                continue
            if y.dtype.is_quantised:
                assert_within_a_step(actual, expected, label)
            elif y.dtype.is_float:
                margin = 2e-3 if y.dtype is DataType.F16 else 2e-5
                np.testing.assert_allclose(
                    actual, expected.astype(actual.dtype), margin, margin, err_msg=label
                )
            else:
                np.testing.assert_array_equal(actual, expected, label, strict=True)
        return workload
