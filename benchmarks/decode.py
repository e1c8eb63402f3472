"""Time a language model's tokens at batch 1, with the logits read back. Times are median milliseconds.

With no --zoo it runs a 1B decoder with seeded weights beside torch.compile, on an NVIDIA GPU. With it, it
runs real models beside onnxruntime on the CPU. The exit status is 1 if an answer is off.
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gpufsa
from benchmarks.timing import relative_error
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from gpufsa.reports.peaks import measure_peaks

VERSION = 1
PROMPTS, TOKENS = 5, 48
ZOO_MODELS = ("smollm2-int4", "smollm2-fp32")
# The relative errors allowed in the seeded decoder's logits, and in a real model's perplexity.
MAX_ERROR, MAX_PERPLEXITY_ERROR = 5e-2, 1e-2
PAGE = Path(__file__).parent.parent / "docs" / "guarantees.md"

Row = dict[str, Any]
Clock = Callable[[], float]


class Decoder:
    """One sequence in one runtime."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs, self.length = {given.name: given for given in inputs}, 0

    def reset(self) -> None:
        self.length = 0

    def feeds(self, ids: Any) -> dict[str, Any]:
        start, self.length = self.length, self.length + len(ids)
        if "attention_mask" in self.inputs:
            return {"input_ids": ids[None], "attention_mask": np.ones((1, self.length), np.int64)}
        return {"input_ids": ids[None], "position_ids": np.arange(start, self.length)[None]}

    def step(self, ids: Any) -> Any:
        """Take some tokens, and return the logits after the last."""
        raise NotImplementedError

    def finish_builds(self) -> None:
        """Wait for what is being compiled in the background."""


class Ours(Decoder):
    def __init__(self, session: Any) -> None:
        super().__init__(session.get_inputs())
        self.factory, self.stream = session.factory, session.stream(last_position=["logits"])

    def finish_builds(self) -> None:
        self.factory.finish_builds()

    def reset(self) -> None:
        super().reset()
        self.stream.reset()

    def step(self, ids: Any) -> Any:
        return self.stream.run(["logits"], self.feeds(ids))[0][0, -1]


class Onnxruntime(Decoder):
    """The caches go from outputs to inputs as OrtValues. It computes all a prompt's logits."""

    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options)
        self.wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        super().__init__(self.session.get_inputs())
        self.head = json.loads((path.parent / "genai_config.json").read_text())["model"]["decoder"][
            "head_size"
        ]

    def reset(self) -> None:
        super().reset()
        caches = (given for name, given in self.inputs.items() if name.startswith("past_key_values"))
        self.past = {c.name: self.wrap(np.zeros((1, c.shape[1], 0, self.head), np.float32)) for c in caches}

    def step(self, ids: Any) -> Any:
        names = [name.replace("past_key_values", "present") for name in self.past]
        feeds = {name: self.wrap(data) for name, data in self.feeds(ids).items()}
        logits, *present = self.session.run_with_ort_values(["logits", *names], feeds | self.past)
        self.past = dict(zip(self.past, present, strict=True))
        return logits.numpy()[0, -1].copy()


class Compiled(Decoder):
    """PyTorch. A prompt runs eagerly, and a token through torch.compile as a CUDA graph."""

    def __init__(self, model: Any) -> None:
        import torch

        super().__init__([])
        self.torch, self.model, self.graph = torch, model, torch.cuda.CUDAGraph()
        self.given = torch.zeros(2, dtype=torch.int64, device="cuda")
        compiled = torch.compile(model, dynamic=False)
        for _ in range(3):
            compiled(self.given[:1], self.given[1:])
        with torch.cuda.graph(self.graph):
            self.logits = compiled(self.given[:1], self.given[1:])

    def step(self, ids: Any) -> Any:
        torch, start = self.torch, self.length
        self.length += len(ids)
        if len(ids) > 1:
            positions = torch.arange(self.length, device="cuda")
            return self.model(torch.from_numpy(ids).cuda(), positions)[0].cpu().numpy()
        self.given.copy_(torch.tensor([ids[0], start]))
        self.graph.replay()
        return self.logits[0].cpu().numpy()


def timed(decoder: Decoder, ids: Any, context: int, clock: Clock = time.perf_counter) -> tuple[Row, Any]:
    """The times of a prompt and of the tokens after it, and the last logits."""
    prompts, tokens = [], []
    for _ in range(PROMPTS):
        decoder.reset()
        start = clock()
        decoder.step(ids[:context])
        prompts.append(clock() - start)
    for position in range(context, context + TOKENS):
        start = clock()
        logits = decoder.step(ids[position : position + 1])
        tokens.append(clock() - start)
    times = {"prompt_ms": statistics.median(prompts) * 1e3, "token_ms": statistics.median(tokens) * 1e3}
    return {"context": context} | times, logits


def warm(decoder: Decoder, ids: Any, context: int) -> None:
    decoder.reset()
    for part in np.split(ids[: context + 2], [context, context + 1]):
        decoder.step(part)


def seeded_decoder(path: Path | None, portable: bool, context: int) -> Decoder:
    """gpufsa on a model's file, or PyTorch without one."""
    if path:
        device = open_device("gpu")
        device = Device(device.cl, dataclasses.replace(device.target, ptx=0)) if portable else device
        return Ours(gpufsa.InferenceSession(path, device, fallback=False, cache=False))
    from benchmarks import llama

    weights = {name: matrix for name, *_, matrix in llama.seeded(llama.Shape(), "cuda")}
    return Compiled(llama.Torch(llama.Shape(), weights, context + 64))


def in_turn(job: Any, contexts: Sequence[int], rounds: int, together: Any, turn: Any) -> Any:
    """Build side by side with the other processes, then time alone. The median round counts.

    All wait for the end of each round, so that none frees its model while another is timed.
    """
    ids, results = np.random.default_rng(0).integers(1000, size=max(contexts) + TOKENS), []
    try:
        decoder = seeded_decoder(*job, max(contexts))
        for context in contexts:
            warm(decoder, ids, context)
        decoder.finish_builds()
        for _ in range(rounds):
            together.wait()
            with turn:
                results.append([timed(decoder, ids, context) for context in contexts])
        together.wait()
    except BaseException:
        together.abort()
        raise
    by_context = zip(*results, strict=True)
    return [sorted(each, key=lambda result: result[0]["token_ms"])[rounds // 2] for each in by_context]


def on_gpu(contexts: Sequence[int], rounds: int, folder: Path) -> list[Row]:
    from benchmarks import llama

    files = llama.Files(llama.Shape(), folder, "cuda")
    jobs = [({"contender": "torch.compile", "weights": "fp16"}, (None, False), [n]) for n in contexts]
    for form, kind in ((form, kind) for kind in llama.KINDS for form in llama.FORMS):
        for name in ("gpufsa", "portable"):
            job = files.model(form, kind), name == "portable"
            jobs.append(({"contender": name, "weights": kind, "form": form}, job, list(contexts)))
    spawn, rows, expected = multiprocessing.get_context("spawn"), [], {}
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn) as pool:
        gates = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(in_turn, job, lengths, rounds, *gates) for _, job, lengths in jobs]
        for future in futures:
            # One that fails stops all the others, and its error is the one to show.
            if not isinstance(future.exception(), threading.BrokenBarrierError):
                future.result()
        for (label, *_), future in zip(jobs, futures, strict=True):
            for row, logits in future.result():
                peer, theirs = expected.setdefault(row["context"], (row, logits))
                error = relative_error(logits, theirs)
                row |= {
                    "ratio": row["token_ms"] / peer["token_ms"],
                    "error": error,
                    "right": error <= MAX_ERROR,
                }
                rows.append(label | row | {"bytes": files.shape.bytes_read(label["weights"], row["context"])})
    return rows


def perplexity(decoder: Decoder, ids: Any) -> tuple[float, list[int]]:
    """Token by token after a short prompt. Also the likeliest token at each step."""
    decoder.reset()
    logits, losses, likeliest = decoder.step(ids[:8]), [], []
    for position in range(8, len(ids)):
        losses.append(np.logaddexp.reduce(np.float64(logits)) - logits[ids[position]])
        likeliest.append(int(logits.argmax()))
        logits = decoder.step(ids[position : position + 1])
    return float(np.exp(np.mean(losses))), likeliest


def on_cpu(folder: Path, contexts: Sequence[int], rounds: int, page: Path, clock: Clock) -> list[Row]:
    """The least of several interleaved rounds, since other work on the machine only ever adds time."""
    from tokenizers import Tokenizer

    path, tokenizer = folder / "model.onnx", Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    text = np.int64(tokenizer.encode(page.read_text()).ids)
    session = gpufsa.InferenceSession(path, "cpu", fallback=False)
    decoders = {
        "onnxruntime": Onnxruntime(path, open_device("cpu").target.compute_units),
        "gpufsa": Ours(session),
    }
    answers = {name: perplexity(decoder, text[:512]) for name, decoder in decoders.items()}
    rows = []
    for context in contexts:
        ids = np.resize(text, context + TOKENS)
        turns = [
            {name: timed(d, ids, context, clock)[0] for name, d in decoders.items()} for _ in range(rounds)
        ]
        best = {name: {key: min(t[name][key] for t in turns) for key in turns[0][name]} for name in decoders}
        for name, row in best.items():
            (own, tokens), (peer, their_tokens) = answers[name], answers["onnxruntime"]
            row |= {"ratio": row["token_ms"] / best["onnxruntime"]["token_ms"], "perplexity": own}
            row |= {"same_tokens": float(np.mean(np.equal(tokens, their_tokens)))}
            row |= {"right": abs(own / peer - 1) <= MAX_PERPLEXITY_ERROR}
            row |= {"bytes": (folder / "model.onnx.data").stat().st_size}
            rows.append({"contender": name, "weights": folder.name} | row)
    return rows


def table(rows: Sequence[Row]) -> str:
    columns = [
        key for key in dict.fromkeys(key for row in rows for key in row) if key not in ("bytes", "right")
    ]
    cells = [
        [f"{v:.4g}" if isinstance(v := row.get(key, ""), float) else str(v) for key in columns]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--zoo", type=Path, help="a folder of models from onnxruntime-genai's builder")
    parser.add_argument("--models", nargs="+", default=ZOO_MODELS)
    parser.add_argument("--contexts", nargs="+", type=int, help="default: 128, and on a GPU 2048 too")
    parser.add_argument(
        "--rounds", type=int, default=5, help="the best counts on the CPU, the median on a GPU"
    )
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--page", type=Path, default=PAGE, help="the text whose perplexity is compared")
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options = parser.parse_args()
    if options.zoo:
        folders, contexts = [options.zoo / name for name in options.models], options.contexts or [128]
        clock = time.process_time if options.cpu_time else time.perf_counter
        rows = [
            row for folder in folders for row in on_cpu(folder, contexts, options.rounds, options.page, clock)
        ]
    else:
        with tempfile.TemporaryDirectory() as folder:
            rows = on_gpu(options.contexts or [128, 2048], options.rounds, Path(folder))
    device = open_device("cpu" if options.zoo else "gpu")
    bandwidth = measure_peaks(device).bytes_per_second
    for row in rows:
        row["gb_per_second"] = row["bytes"] / row["token_ms"] / 1e6
        row["bandwidth_share"] = row["gb_per_second"] * 1e9 / bandwidth
    print(f"{device.target.name}, which copies {bandwidth / 1e9:.0f} GB/s\n\n{table(rows)}")
    if options.json:
        facts = {"version": VERSION, "device": device.target.name, "bytes_per_second": bandwidth}
        options.json.write_text(json.dumps(facts | {"rows": rows}, indent=1))
    return not all(row["right"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
