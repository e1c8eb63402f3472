"""onnxruntime's CPU provider, which answers and timings are compared with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from gpufsa.backend.onnx.files import ModelSource
from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.ort.library import cpu_session, import_onnxruntime
from gpufsa.core.errors import ModelError, UnsupportedError


class Reference:
    """Without `optimise`, every layer runs as the model states it. Its threads spin only if it is `timed`."""

    def __init__(self, model: ModelSource, optimise: bool = False, timed: bool = False) -> None:
        onnxruntime = import_onnxruntime("Comparing answers or times with the reference")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not timed:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        try:
            source = model if isinstance(model, bytes) else os.fspath(model)
            self._session = cpu_session(source, options)
        except Exception as error:  # onnxruntime's errors derive from Exception alone.
            raise ModelError(f"onnxruntime, the reference, cannot load the model: {error}") from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, {name: _native(data) for name, data in feeds.items()})
        except Exception as error:
            raise ModelError(f"onnxruntime, the reference, cannot run the model: {error}") from error
        return {output.name: r for output, r in zip(self._session.get_outputs(), results, strict=True)}


def to_rewrite(model: Model, what: str) -> onnx.ModelProto:
    """A copy of a model with its weights. `what` begins the error for one that is too large."""
    if (proto := model.whole()) is None:
        raise UnsupportedError(f"{what} only in models of less than 2 GB.")
    return proto


def _native(data: Any) -> Any:
    """onnxruntime reads big-endian arrays as if they were not, and takes no NumPy scalars."""
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data, None if data.dtype.isnative else data.dtype.newbyteorder("="))
    return [_native(item) for item in data] if isinstance(data, list) else data
