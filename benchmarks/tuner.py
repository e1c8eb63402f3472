"""What tuning is worth: a GPU is planned for as if it were a Mali or an Intel, and then tuned.

Inline PTX is off throughout. The best known time is the least that any start reaches, the GPU's own
profile included. Times are the kernels' milliseconds by the device's clock. The exit status is 1 if an
output is off, or a tuned time is more than 15% over the best known.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import gpufsa
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from gpufsa.reports.summaries import main_layer

# The names that get each profile. Mesa counts Intel's compute units as NVIDIA does its own.
STARTS = {"own": None, "mali": "Mali-G610", "intel": "Mesa Intel(R) Graphics"}
WITHIN = 1.15
LAYERS = """<ir_version: 10, opset_import: ["": 21]>
layers (float[{batch},56,56,64] image, float[{batch},196,384] tokens)
    => (float[{batch},512,28,28] a, float[{batch},196,384] b)
<int64[4] heads = {{0, 0, 6, 64}}, int64[3] joined = {{0, 0, 384}}, float scale = {{0.125}}> {{
    planes = Transpose<perm=[0,3,1,2]>(image)
    [conv3x3] c1 = Conv<pads=[1,1,1,1]>(planes, w3x3)
    r1 = Relu(c1)
    [conv1x1] c2 = Conv(r1, w1x1)
    r2 = Relu(c2)
    [depthwise] c3 = Conv<pads=[1,1,1,1], group=128>(r2, wdepth)
    [strided] c4 = Conv<pads=[1,1,1,1], strides=[2,2]>(c3, wstrided)
    r4 = Relu(c4)
    [widen] a = Conv(r4, wwiden)
    [norm] normed = LayerNormalization(tokens, gamma)
    [project] projected = MatMul(normed, wproject)
    split = Reshape(projected, heads)
    q = Transpose<perm=[0,2,1,3]>(split)
    k = Transpose<perm=[0,2,3,1]>(split)
    dots = MatMul(q, k)
    scores = Mul(dots, scale)
    shares = Softmax(scores)
    [attention] mixed = MatMul(shares, q)
    back = Transpose<perm=[0,2,1,3]>(mixed)
    attended = Reshape(back, joined)
    [up] up = MatMul(attended, wup)
    active = Gelu(up)
    [down] down = MatMul(active, wdown)
    b = Add(down, tokens)
}}"""
FILTERS = {"w3x3": (64, 64, 3, 3), "w1x1": (128, 64, 1, 1), "wdepth": (128, 1, 3, 3)}
FILTERS |= {"wstrided": (128, 128, 3, 3), "wwiden": (512, 128, 1, 1)}
MATRICES = {"gamma": (384,), "wproject": (384, 384), "wup": (384, 1536), "wdown": (1536, 384)}


def seeded_layers(batch: int) -> onnx.ModelProto:
    """Convolutions of a ResNet's sizes, and a block of a small vision transformer."""
    model, random = onnx.parser.parse_model(LAYERS.format(batch=batch)), np.random.default_rng(0)
    for name, shape in (FILTERS | MATRICES).items():
        terms = np.prod(shape[1:] if name in FILTERS else shape[:-1])
        weights = (random.standard_normal(shape) / np.sqrt(terms)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def device_for(start: str) -> Device:
    real = open_device()
    renamed = {"name": STARTS[start], "driver": ""} if STARTS[start] else {}
    return Device(real.cl, dataclasses.replace(real.target, ptx=0, **renamed))


def tuned(start: str, model: Path, budget: float) -> gpufsa.Tuned:
    return gpufsa.tune(model, device=device_for(start), budget=budget)


def kernel_times(model: Path, device: Device) -> dict[str, float]:
    """By the main layer of each kernel, and then in all."""
    times: dict[str, float] = defaultdict(float)
    for kernel in gpufsa.profile(model, device=device, runs=9).kernels:
        times[main_layer(kernel)] += kernel.ms
    return times | {"all": sum(times.values())}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tuner", description=__doc__)
    parser.add_argument("--model", type=Path, help="default: seeded layers")
    parser.add_argument("--batch", type=int, default=8, help="of the seeded layers")
    parser.add_argument("--budget", type=float, default=60, help="seconds for each start")
    parser.add_argument("--jobs", type=int, default=len(STARTS), help="the starts that are tuned at once")
    parser.add_argument("--json", type=Path, help="also write the measurements and the winners here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUFSA_CACHE_DIR"] = folder
        model = options.model or Path(folder, "layers.onnx")
        if not options.model:
            onnx.save(seeded_layers(options.batch), model)
        devices = {start: device_for(start) for start in STARTS}
        columns = {f"{start} default": kernel_times(model, device) for start, device in devices.items()}
        # A search spends nearly all its time in the compiler, so several can share a GPU.
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            jobs = {start: pool.submit(tuned, start, model, options.budget) for start in STARTS}
        reports = {start: job.result() for start, job in jobs.items()}
        columns |= {f"{start} tuned": kernel_times(model, device) for start, device in devices.items()}
        right = {start: gpufsa.compare(model, device=device).ok for start, device in devices.items()}

    names = [f"{start} {state}" for start in STARTS for state in ("default", "tuned")]
    print(open_device().target.name, "\n", " " * 24, *(f"{name:>14}" for name in names))
    for layer in columns[names[0]]:
        print(f"{layer[-26:]:26}", *(f"{columns[name].get(layer, np.nan):14.3f}" for name in names))
    best = min(column["all"] for column in columns.values())
    print(f"{'over the best known':26}", *(f"{columns[name]['all'] / best:14.2f}" for name in names))
    rows = []
    for start, report in reports.items():
        tried = sum(winner.candidates for winner in report.winners)
        totals = {f"{state}_ms": columns[f"{start} {state}"]["all"] for state in ("default", "tuned")}
        rows.append({"start": devices[start].target.profile.name, "tried": tried} | totals)
        outputs = "match" if right[start] else "DIFFER"
        print(f"{start} ({devices[start].target.profile.name}): {tried} schedules tried, outputs {outputs}")
        for cause in report.rejected:
            print(f"  left out: {cause}")
    if options.json:
        winners = {start: json.loads(report.to_json()) for start, report in reports.items()}
        facts = {"version": 1, "rows": rows, "times": columns, "tuning": winners}
        options.json.write_text(json.dumps(facts, indent=1))
    return not all(right[start] and columns[f"{start} tuned"]["all"] <= WITHIN * best for start in STARTS)


if __name__ == "__main__":
    sys.exit(main())
