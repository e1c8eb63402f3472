"""Single layers that are awkward for a CPU device, beside onnxruntime's CPU provider.

python -m benchmarks.layers [NAME ...] [--json FILE]

Times are median milliseconds from NumPy to NumPy. The exit status is 1 if an output is off.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import gpufsa
from benchmarks.timing import TOLERANCES, median_ms, relative_error
from tests.harness import Model, floats

ROUNDS = 5


def _resize(m: Model) -> None:
    m.add("Resize", m.input(floats(1, 64, 128, 128)), "", np.float32([1, 1, 2, 2]), mode="linear")


def _convolution(shape: tuple[int, ...], filters: tuple[int, ...], **attributes: Any) -> Callable[..., Any]:
    pads = [n // 2 for n in filters[2:]] * 2
    return lambda m: m.add("Conv", m.input(floats(*shape)), floats(*filters), pads=pads, **attributes)


def _narrow_groups(m: Model) -> None:
    """The first convolution leaves the channels last, as within a ResNeXt."""
    x = m.add("Relu", m.add("Conv", m.input(floats(1, 16, 56, 56)), floats(128, 16, 1, 1)))
    x = m.add("Relu", m.add("Conv", x, floats(128, 4, 3, 3), group=32, pads=[1] * 4))
    m.add("Conv", x, floats(16, 128, 1, 1))


def _fourier(length: int, declared: int | str) -> Callable[..., Any]:
    return lambda m: m.add("DFT", m.input(floats(64, length, 1), [64, declared, 1]))


def _spectrogram(m: Model) -> None:
    window = np.float32(np.hanning(400))
    m.add("STFT", m.input(floats(1, 160_000, 1)), np.int64(160), window, np.int64(400))


LAYERS: dict[str, Callable[[Model], Any]] = {
    "bilinear Resize": _resize,
    "Transpose of a matrix": lambda m: m.add("Transpose", m.input(floats(2048, 2048))),
    "Transpose to channels last": lambda m: m.add(
        "Transpose", m.input(floats(1, 64, 224, 224)), perm=[0, 2, 3, 1]
    ),
    "groups of two channels": _convolution((1, 128, 56, 56), (128, 2, 3, 3), group=64),
    "groups of four channels": _convolution((1, 128, 56, 56), (128, 4, 3, 3), group=32),
    "groups of four between 1x1 convolutions": _narrow_groups,
    "depthwise multiplier": _convolution((1, 64, 56, 56), (128, 1, 3, 3), group=64),
    "thin convolution": _convolution((1, 4, 256, 256), (4, 4, 3, 3)),
    "tiny batched products": lambda m: m.add("MatMul", *(m.input(floats(50_000, 4, 4)) for _ in range(2))),
    "LogSoftmax": lambda m: m.add("LogSoftmax", m.input(floats(128, 32_000))),
    "Softmax": lambda m: m.add("Softmax", m.input(floats(128, 32_000))),
    "TopK": lambda m: m.add("TopK", m.input(floats(8, 128_000)), [40], outputs=2),
    "DFT of a prime length": _fourier(1009, 1009),
    "DFT of a dynamic length": _fourier(1024, "length"),
    "spectrogram": _spectrogram,
}


def measure(name: str) -> dict[str, Any]:
    model = Model()
    LAYERS[name](model)
    data = model.proto().SerializeToString()
    sessions = {
        "gpufsa": gpufsa.InferenceSession(data, "cpu", fallback=False, cache=False),
        "onnxruntime": onnxruntime.InferenceSession(data),
    }
    times: dict[str, list[float]] = {contender: [] for contender in sessions}
    for _ in range(ROUNDS):
        for contender, session in sessions.items():
            time.sleep(0.1)  # onnxruntime's threads spin for a while after its runs.
            times[contender].append(median_ms(lambda session=session: session.run(None, model.feeds)))
    error = relative_error(*(session.run(None, model.feeds)[0] for session in sessions.values()))
    return {"layer": name, "error": error} | {key: statistics.median(ms) for key, ms in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("names", nargs="*", help="time only the layers with one of these in their names")
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options, rows = parser.parse_args(), []
    for name in (name for name in LAYERS if any(part in name for part in options.names or [""])):
        rows.append(row := measure(name))
        ours, theirs = row["gpufsa"], row["onnxruntime"]
        print(f"{name:40} {ours:8.2f} / {theirs:8.2f} = {ours / theirs:5.2f}, error {row['error']:.0e}")
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "rows": rows}))
    return any(not row["error"] <= 10 * TOLERANCES["fp32"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
