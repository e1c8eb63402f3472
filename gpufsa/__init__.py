"""Run ONNX models on any OpenCL device."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gpufsa.backend.ort_provider.registration import register_provider
    from gpufsa.backend.session import InferenceSession
    from gpufsa.core.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
    from gpufsa.core.tensor import Map, Tensor
    from gpufsa.core.types import DataType, Status, TensorInfo
    from gpufsa.layer_support.extensions import register_operator
    from gpufsa.workloads.factory import WorkloadFactory
    from gpufsa.workloads.sketch import LayerSupport, Sketch

# Names load on first use, so that `gpufsa --help` need not wait for onnx and pyopencl.
_MODULES = {
    "DataType": "core.types",
    "DeviceError": "core.errors",
    "Error": "core.errors",
    "InferenceSession": "backend.session",
    "InputError": "core.errors",
    "LayerSupport": "workloads.sketch",
    "Map": "core.tensor",
    "ModelError": "core.errors",
    "Sketch": "workloads.sketch",
    "Status": "core.types",
    "Tensor": "core.tensor",
    "TensorInfo": "core.types",
    "UnsupportedError": "core.errors",
    "WorkloadFactory": "workloads.factory",
    "register_operator": "layer_support.extensions",
    "register_provider": "backend.ort_provider.registration",
}
__all__ = [
    "DataType",
    "DeviceError",
    "Error",
    "InferenceSession",
    "InputError",
    "LayerSupport",
    "Map",
    "ModelError",
    "Sketch",
    "Status",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "WorkloadFactory",
    "register_operator",
    "register_provider",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gpufsa' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpufsa.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
