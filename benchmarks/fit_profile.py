"""Fit the costs that rank a GPU profile's matmul tiles, by timing every tile on many shapes.

python -m benchmarks.fit_profile [--device gpu] [--precision fp16] [--shapes 8]

It prints the fields of `TileCosts`, and how far the tile that each set of costs chooses is from the
fastest. With tf32 or fp16 it fits the tiles for tensor cores, and with --teams those for Hopper's own.
"""

import argparse
import dataclasses
import itertools
import statistics
from typing import Any

import numpy as np

import gpufsa
from gpufsa.core.target import PRECISIONS
from gpufsa.workloads.kernels.family import Candidate
from gpufsa.workloads.kernels.matmul import matmul_gpu, matmul_mma, matmul_wgmma
from gpufsa.workloads.kernels.matmul.tile_cost import Counts
from gpufsa.workloads.tuner.trial import Rig, Trial, fastest_times
from tests.harness import Model, floats

# Rows, columns and depth, as convolutional networks and transformers have them at batch 1 and beyond.
SHAPES = [
    (49, 2048, 512),
    (3136, 64, 256),
    (197, 3072, 768),
    (4096, 384, 1536),
    (196, 256, 2304),
    (12544, 96, 16),
    (128, 384, 384),
    (25088, 128, 512),
    (784, 512, 128),
    (6304, 768, 768),
    (1568, 512, 4608),
    (32, 1000, 2048),
]


def sweep(shape: tuple[int, int, int], module: Any, device: str, precision: Any) -> tuple[Any, Any]:
    """For each tile, in the order of the profile's costs: its counts, and its microseconds."""
    (rows, columns, depth), model, works = shape, Model(), []
    model.add("Relu", model.add("MatMul", model.input(floats(rows, depth)), floats(depth, columns)))
    session = gpufsa.InferenceSession(model.proto(), device, precision, profiling=True, cache=False)
    factory = session.factory
    factory.options = dataclasses.replace(factory.options, chooser=lambda work, _: works.append(work) or 0)
    session.run(None, model.feeds)
    work = next(work for work in works if work.kind == "matmul")
    if not (tiles := module.schedules(work)):
        raise SystemExit(f"{factory.target.name} is not offered {module.FAMILY.name}.")
    rig = Rig(work, factory.workspace)
    trials = [Trial(rig, Candidate(module.FAMILY, tile)) for tile in tiles]
    return np.array([module.counts(work, tile) for tile in tiles]), np.array(fastest_times(trials, 7)) * 1e3


def fit(counts: Any, times: Any) -> Any:
    """The costs, none negative, with the least relative error. They are so few that every subset is tried."""
    relative, candidates = counts / times[:, None], []
    for used in itertools.product((False, True), repeat=counts.shape[1]):
        if any(used):
            costs = np.zeros(len(used))
            costs[list(used)] = np.linalg.lstsq(relative[:, list(used)], np.ones(len(times)), rcond=None)[0]
            candidates += [costs] * bool((costs >= 0).all())
    return min(candidates, key=lambda costs: np.square(relative @ costs - 1).sum())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit_profile", description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--shapes", type=int, default=len(SHAPES), help="use only the first so many")
    parser.add_argument("--teams", action="store_true", help="fit matmul_wgmma, which needs fp16")
    options = parser.parse_args()
    module = matmul_wgmma if options.teams else matmul_gpu if options.precision == "fp32" else matmul_mma
    sweeps = [sweep(shape, module, options.device, options.precision) for shape in SHAPES[: options.shapes]]
    costs = fit(*map(np.concatenate, zip(*sweeps, strict=True)))
    print(*(f"{name}={cost:.3g}," for name, cost in zip(Counts._fields, costs, strict=True)), sep="\n")
    for name, choose in (
        ("profile's", lambda counts: 0),
        ("fitted", lambda counts: np.argmin(counts @ costs)),
    ):
        ratios = [times[choose(counts)] / times.min() for counts, times in sweeps]
        mean = statistics.geometric_mean(ratios)
        print(
            f"The {name} choice takes {mean:.2f} times the fastest tile's time, at worst {max(ratios):.2f}."
        )


if __name__ == "__main__":
    main()
