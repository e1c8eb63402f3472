"""Honouring onnxruntime's SessionOptions and RunOptions in a gpufsa session, or refusing them.

Replaced weights, fixed sizes and adapters can be put into those objects but not read back. So
onnxruntime is given a model with no layers, a probe, and shows what it makes of that.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gpufsa.backend.onnx.structure import bodies
from gpufsa.backend.ort.interface import config_entry, saves_model
from gpufsa.backend.ort.library import cpu_session, import_onnxruntime, is_onnxruntime
from gpufsa.backend.ort.values import to_array, to_value
from gpufsa.core.errors import InputError
from gpufsa.core.termination import stop_if_terminated, terminable

# Stands for a weight in the probe. No real weight has its shape.
_PLACEHOLDER = np.zeros((0,) * 7, np.uint8)
_FATAL_ONLY = 4
_lock = threading.Lock()


def apply_session_options(options: Any, model: onnx.ModelProto, has_path: bool) -> None:
    """Change a model's weights and sizes as the options would have onnxruntime do."""
    if saves_model(options):
        raise InputError(
            "gpufsa cannot save an optimised or compiled model, which the SessionOptions ask for."
        )
    if config_entry(options, "session.set_denormal_as_zero") == "1":
        raise InputError("session.set_denormal_as_zero is not supported: the device decides about denormals.")
    if options.enable_profiling:
        warnings.warn("enable_profiling records nothing here: use gpufsa.profile.", stacklevel=1)
    weights = list(_initializers(model.graph))
    free = [size for info in model.graph.input for size in info.type.tensor_type.shape.dim if _is_free(size)]
    with _silenced(options):
        try:
            probe = _open_probe(options, free, weights, has_path)
            sizes = {i.name: i.shape[0] if isinstance(i.shape[0], int) else None for i in probe.get_inputs()}
            feeds = {name: to_value(np.zeros(size or 0, np.float32)) for name, size in sizes.items()}
            values = probe.run_with_ort_values(None, feeds)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(f"The SessionOptions cannot be applied to the model: {error}") from error
    # add_free_dimension_override_by_name and by_denotation.
    for size, fixed in zip(free, sizes.values(), strict=True):
        if fixed is not None:
            size.dim_value = fixed
    # add_initializer, and the options that supply external data.
    given = {output.name: value for output, value in zip(probe.get_outputs(), values, strict=True)}
    for weight in weights:
        if tuple(given[weight.name].shape()) != _PLACEHOLDER.shape:
            weight.CopyFrom(onnx.numpy_helper.from_array(to_array(given[weight.name]), weight.name))


@contextlib.contextmanager
def _silenced(options: Any) -> Iterator[None]:
    """Keep probes from logging and from writing profiles. SessionOptions cannot be copied."""
    with _lock:
        before = options.log_severity_level, options.enable_profiling
        try:
            options.log_severity_level, options.enable_profiling = _FATAL_ONLY, False
            yield
        finally:
            options.log_severity_level, options.enable_profiling = before


def _open_probe(
    options: Any, free: Sequence[Any], weights: Sequence[onnx.TensorProto], has_path: bool
) -> Any:
    """A probe with placeholders for the weights, except for external ones that the options must supply."""
    external = [weight for weight in weights if weight.data_location == onnx.TensorProto.EXTERNAL]
    names = [weight.name for weight in weights]
    if has_path and external:
        # In an empty folder this opens only if the options replace the model's data files.
        with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "probe.onnx")).write_bytes(_probe(free, names, external))
            return cpu_session(str(path), options)
    return cpu_session(_probe(free, names, [] if has_path else external), options)


def _probe(free: Sequence[Any], names: Sequence[str], kept: Sequence[onnx.TensorProto]) -> bytes:
    """A model with an input of each free size, whose outputs are its weights."""
    weights = {name: onnx.numpy_helper.from_array(_PLACEHOLDER, name) for name in ("gpufsa probe", *names)}
    if len({weight.name for weight in kept}) < len(kept):
        raise InputError("two of its subgraphs have external weights of the same name")
    weights.update((weight.name, weight) for weight in kept)
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in weights]
    graph = onnx.helper.make_graph([], "probe", [], outputs, list(weights.values()))
    for position, size in enumerate(free):
        info = onnx.helper.make_tensor_value_info(f"gpufsa size {position}", onnx.TensorProto.FLOAT, [])
        info.type.tensor_type.shape.dim.append(size)
        graph.input.append(info)
    opsets = [onnx.helper.make_opsetid("", 21)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    return (tensor for body in bodies(graph) for tensor in body.initializer)


def _is_free(size: Any) -> bool:
    return not size.HasField("dim_value")


@contextlib.contextmanager
def checked_run(options: Any) -> Iterator[None]:
    """The context for a run that stops when its options say so."""
    if not is_onnxruntime(options, "RunOptions"):
        raise InputError(f"run_options is a {type(options).__name__}, not RunOptions.")
    with terminable(lambda: options.terminate):
        try:
            # An adapter feeds inputs, and the probe has none.
            _run_probe().run(None, {}, options)
        except Exception as error:
            stop_if_terminated()
            raise InputError(
                f"The RunOptions are refused. If they have a LoRA adapter, feed its weights instead: {error}"
            ) from error
        yield


@functools.cache
def _run_probe() -> Any:
    options = import_onnxruntime("RunOptions").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return cpu_session(_probe([], [], []), options)
