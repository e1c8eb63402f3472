"""gpufsa beside PyTorch on an NVIDIA GPU.

Every job is a process, so that they can compile at the same time. Nothing is timed until
all have compiled, and then one job at a time has the machine.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpufsa
from benchmarks import contenders
from benchmarks.contenders import Feeds, Prepared
from benchmarks.suite import SUITE, feeds_for
from benchmarks.timing import added_ms, median_ms, relative_error

BATCHES = (1, 32)
LARGE_BATCH = 320
# A job's contenders take turns this often, so that a change in the host's speed meets all alike.
ROUNDS = 3
# So many jobs fit the memory of the host and of the GPU together.
JOBS_AT_ONCE = 36
# Facts for the row, and the contender: ready, or a function that readies it when its turn comes.
Entry = tuple[dict[str, Any], Prepared | Callable[[], Prepared]]


@dataclass(frozen=True)
class Case:
    model: str
    precision: str
    folder: Path
    extras: Sequence[str] = ()

    @property
    def path(self) -> Path:
        return self.folder / f"{self.model}.onnx"

    def feeds(self, batch: int) -> Feeds:
        return dict(np.load(self.folder / f"{self.model}-{batch}.npz"))

    def row(self, batch: int, contender: str) -> dict[str, Any]:
        return {"model": self.model, "precision": self.precision, "batch": batch, "contender": contender}


def ours(case: Case) -> Iterator[Entry]:
    large = "scaling" in case.extras and case.model == "resnet50"
    for batch in (*BATCHES, LARGE_BATCH) if large else BATCHES:
        session, feeds = gpufsa.InferenceSession(case.path, "gpu", case.precision, False), case.feeds(batch)
        ready = contenders.on_device(session, feeds)
        yield case.row(batch, "gpufsa") | contenders.memory_mb(session), ready
        if batch in BATCHES and case.precision == "fp32":
            yield case.row(batch, "numpy"), contenders.from_numpy(session, feeds)
            yield case.row(batch, "pinned"), contenders.from_pinned(session, feeds)
            if "provider" in case.extras:
                yield case.row(batch, "provider"), contenders.through_provider(case.path, "gpu", feeds)


def tuned(case: Case) -> Iterator[Entry]:
    os.environ["GPUFSA_CACHE_DIR"] = tempfile.mkdtemp(dir=case.folder)

    def prepare(feeds: Feeds) -> Prepared:
        gpufsa.tune(case.path, feeds, "gpu", case.precision, candidates=3)
        return contenders.on_device(gpufsa.InferenceSession(case.path, "gpu", case.precision), feeds)()

    for batch in BATCHES:
        # Once now, to build the kernels. The timings that count are taken alone.
        prepare(case.feeds(batch))
        yield case.row(batch, "tuned"), partial(prepare, case.feeds(batch))


def pytorch(case: Case) -> Iterator[Entry]:
    from benchmarks.architectures import load

    model = load(case.model, case.folder).cuda()
    for precision in case.precision.split():
        for batch in BATCHES:
            row = case.row(batch, "pytorch") | {"precision": precision}
            # cuDNN tunes as it prepares, so that too waits for a quiet GPU. The faster layout counts.
            for last in (False, True) if SUITE[case.model].convolutional else (False,):
                yield row, partial(contenders.cuda_graph, model, case.feeds(batch), precision, last)


def compiled(case: Case) -> Iterator[Entry]:
    from benchmarks.architectures import load

    for batch in BATCHES:
        model, feeds = load(case.model, case.folder), case.feeds(batch)
        ready = contenders.cuda_graph(
            model, feeds, case.precision, SUITE[case.model].convolutional, compiled=True
        )
        yield case.row(batch, "torch.compile"), ready


def tinygrad(case: Case) -> Iterator[Entry]:
    for batch in BATCHES:
        yield case.row(batch, "tinygrad"), contenders.tinygrad_opencl(case.path, case.feeds(batch))


def quantised(case: Case) -> Iterator[Entry]:
    """The model as int8 QDQ with per-channel weights, checked against onnxruntime on that file."""
    import onnxruntime
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([case.feeds(1)])

        def get_next(self) -> Any:
            return next(self.batches, None)

    narrow = Case(f"{case.model}-qdq", case.precision, case.folder)
    quantization.quantize_static(case.path, narrow.path, Calibration(), per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    reference = onnxruntime.InferenceSession(narrow.path, options)
    for batch in BATCHES:
        np.savez(case.folder / f"{narrow.model}-{batch}.npz", **case.feeds(batch))
        np.save(case.folder / f"{narrow.model}-{batch}.npy", reference.run(None, case.feeds(batch))[0])
    for row, ready in ours(narrow):
        yield row | {"quantised": True}, ready


def _export(name: str, folder: Path) -> None:
    """The model, its feeds, and its outputs in float32 from PyTorch."""
    import torch

    from benchmarks import architectures

    warnings.simplefilter("ignore")
    torch.set_num_threads(3)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    architectures.export(name, folder)
    model = architectures.load(name, folder).cuda()
    for batch in (*BATCHES, LARGE_BATCH) if name == "resnet50" else BATCHES:
        feeds = feeds_for(name, batch)
        np.savez(folder / f"{name}-{batch}.npz", **feeds)
        with torch.no_grad():
            output = model(*(torch.from_numpy(data).cuda() for data in feeds.values()))
        np.save(folder / f"{name}-{batch}.npy", output.cpu().numpy())


def _timed(entries: Sequence[Entry], folder: Path) -> list[Any]:
    prepared = [ready() if callable(ready) else ready for _, ready in entries]
    rounds = [[median_ms(run) for run, _ in prepared] for _ in range(ROUNDS)]
    rows, latest = [], {}
    for (row, _), (run, output), times in zip(entries, prepared, zip(*rounds, strict=True), strict=True):
        error = relative_error(output, np.load(folder / f"{row['model']}-{row['batch']}.npy"))
        rows.append(row | {"ms": statistics.median(times), "error": error})
        latest[row["contender"]] = run
        if row["contender"] == "provider":
            rows[-1]["adds_ms"] = added_ms(run, latest["numpy"], 0.4)
    return rows


def _work(job: Callable[[Case], Iterator[Entry]], case: Case, pipe: Any) -> None:
    warnings.simplefilter("ignore")
    entries = list(job(case))
    pipe.send("ready")
    pipe.recv()
    pipe.send(_timed(entries, case.folder))


def _answer(pipe: Any, worker: Any, seconds: float) -> Any:
    """A worker's next message. None if it has failed, or takes too long and is stopped."""
    with contextlib.suppress(EOFError):
        if pipe.poll(max(seconds, 0)):
            return pipe.recv()
    worker.kill()
    return None


def measure(
    models: Sequence[str], precisions: Sequence[str], extras: Sequence[str], folder: Path, patience: float
) -> list[Any]:
    """`patience` is the seconds that the jobs may take to get ready, and each to be timed."""
    narrow = [precision for precision in precisions if precision != "fp32" and "compiled" in extras]
    rows, at_once = [], JOBS_AT_ONCE // (1 + len(precisions) + len(narrow) + ("tuned" in extras))
    for first in range(0, len(models), at_once):
        kept = [extra for extra in extras if not first or extra not in ("tinygrad", "quantised")]
        rows += _measure_together(models[first : first + at_once], precisions, kept, folder, patience)
    return rows


def _measure_together(
    models: Sequence[str], precisions: Sequence[str], extras: Sequence[str], folder: Path, patience: float
) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with context.Pool(len(models)) as pool:
        pool.starmap(_export, [(name, folder) for name in models if not (folder / f"{name}-32.npy").exists()])
    wanted = [(ours, name, precision) for name in models for precision in precisions]
    wanted += [(pytorch, name, " ".join(precisions)) for name in models]
    narrow = [precision for precision in precisions if precision != "fp32" and "compiled" in extras]
    wanted += [(compiled, name, precision) for name in models for precision in narrow]
    wanted += [(tuned, name, "fp32") for name in models if "tuned" in extras]
    # These take minutes a model, so they get the first.
    wanted += [(job, models[0], "fp32") for job in (tinygrad, quantised) if job.__name__ in extras]
    workers = {}
    for job, name, precision in wanted:
        pipe, theirs = context.Pipe()
        worker = context.Process(target=_work, args=(job, Case(name, precision, folder, extras), theirs))
        worker.start()
        theirs.close()
        workers[f"{job.__name__} {name} {precision}"] = pipe, worker
    rows, deadline = [], time.monotonic() + patience
    try:
        ready = {name for name in workers if _answer(*workers[name], deadline - time.monotonic())}
        for name, (pipe, worker) in workers.items():
            if name in ready:
                pipe.send("go")
            measured = (name in ready and _answer(pipe, worker, patience)) or [{"failed": name}]
            print(json.dumps(measured), file=sys.stderr, flush=True)
            rows += measured
            # Its memory is needed, and tearing its context down must not disturb whoever is timed next.
            worker.kill()
            worker.join()
    finally:
        for _, worker in workers.values():
            worker.kill()
            worker.join()
    return rows
