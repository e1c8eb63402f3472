"""Each runtime, prepared for one model: a function that runs it once, and its output."""

import copy
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gpufsa

Feeds = dict[str, np.ndarray]
Prepared = tuple[Callable[[], Any], np.ndarray]


def on_device(session: Any, feeds: Feeds) -> Callable[[], Prepared]:
    """Builds all the kernels now. The next run times any chains, so that is left for a quiet machine."""
    import pyopencl.array

    resident = {name: pyopencl.array.to_device(session.queue, data) for name, data in feeds.items()}

    def run() -> Any:
        outputs = session.run(None, resident, on_device=True)
        session.queue.finish()
        return outputs

    run()
    session.factory.finish_builds()
    return lambda: (run, run()[0].get())


def from_numpy(session: Any, feeds: Feeds) -> Prepared:
    return lambda: session.run(None, feeds), session.run(None, feeds)[0]


def from_pinned(session: Any, feeds: Feeds) -> Prepared:
    pinned = {name: session.pinned_array(data.shape, data.dtype) for name, data in feeds.items()}
    for name, data in feeds.items():
        pinned[name][...] = data
    return from_numpy(session, pinned)


def through_provider(path: Path, device: str, feeds: Feeds) -> Prepared:
    import onnxruntime

    gpufsa.register_provider()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    chosen = ("GpuFsaExecutionProvider", {"device": device})
    return from_numpy(onnxruntime.InferenceSession(path, options, providers=[chosen]), feeds)


def memory_mb(session: Any) -> dict[str, float]:
    """The device memory that holds weights, and intermediates."""
    workspace = session.factory.workspace
    weights = sum(c.buffer.size for c in workspace.constants.values() if c.buffer is not None)
    scratch = sum(slot.size for slot in workspace.slots if slot is not None)
    return {"weights_mb": weights / 1e6, "scratch_mb": scratch / 1e6}


def cuda_graph(
    model: Any, feeds: Feeds, precision: str, channels_last: bool = False, compiled: bool = False
) -> Prepared:
    """PyTorch with cuDNN's autotuning, replayed as a CUDA graph."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    dtype = torch.float16 if precision == "fp16" else torch.float32
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = copy.deepcopy(model).to("cuda", dtype, memory_format=layout)
    inputs = [torch.from_numpy(data).cuda() for data in feeds.values()]
    inputs = [x.to(dtype, memory_format=layout) if x.is_floating_point() else x for x in inputs]
    if compiled:
        model = torch.compile(model, dynamic=False, options={"freezing": True, "compile_threads": 1})
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                model(*inputs)
        with torch.cuda.graph(graph):
            output = model(*inputs)

    def run(_alive: Any = (model, inputs)) -> None:
        graph.replay()
        torch.cuda.synchronize()

    run()
    return run, output.float().cpu().numpy()


def tinygrad_opencl(path: Path, feeds: Feeds) -> Prepared:
    """tinygrad takes the first OpenCL platform, so call this before anything else loads OpenCL."""
    vendors = Path(tempfile.mkdtemp(dir=path.parent))
    (vendors / "nvidia.icd").write_text("libnvidia-opencl.so.1")
    os.environ.pop("OCL_ICD_FILENAMES", None)
    os.environ.update(DEV="CL", OCL_ICD_VENDORS=str(vendors))
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    inputs = {name: Tensor(data).realize() for name, data in feeds.items()}
    jitted = TinyJit(lambda **given: runner(given)["output"].realize())

    def run() -> Any:
        output = jitted(**inputs)
        Device["CL"].synchronize()
        return output

    run()
    run()
    return run, run().numpy()
