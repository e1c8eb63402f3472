"""The edge of a session: checking what comes in, and handing out results that nothing else holds."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl.array

from gpufsa.backend.interface import Port
from gpufsa.backend.ort.library import is_onnxruntime
from gpufsa.backend.stages.values import RunValue, as_data_type, dtype_of, unboxed
from gpufsa.core.errors import InputError
from gpufsa.core.types import DataType, Dim, show_shape
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.queue import Queue

# Asking for the abstract class takes ten times as long.
_MAPPINGS = dict, Mapping


@dataclass(frozen=True)
class NodeArg:
    """An input or output as onnxruntime describes it; `type` is such as "tensor(float)"."""

    name: str
    type: str
    shape: list[Dim]

    @staticmethod
    def of(port: Port) -> NodeArg:
        return NodeArg(port.name, port.type, list(port.shape or ()))


def check_outputs(outputs: Collection[str], names: Iterable[str]) -> None:
    for name in names:
        if name not in outputs:
            raise InputError(f"The model has no output {name!r}. It has {list(outputs)}.")


def accept(
    inputs: Mapping[str, Port], given: Mapping[str, Any], queue: Queue, optional: Container[int] = ()
) -> dict[int, RunValue]:
    """Check feeds against the model's inputs, and give them by the positions of those.

    The inputs at the `optional` positions may be left out.
    """
    if not isinstance(given, _MAPPINGS):
        raise InputError(f"The feeds must map input names to arrays, but are a {type(given).__name__}.")
    for name in given:
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}. It has {list(inputs)}.")
    feeds: dict[int, RunValue] = {}
    for position, (name, value) in enumerate(inputs.items()):
        data = given.get(name)
        if data is not None and "seq" in value.container:
            feeds[position] = [_tensor(value, item, queue) for item in data]
        elif data is not None:
            feeds[position] = _tensor(value, data, queue)
        elif "optional" in value.container:
            feeds[position] = None
        elif not value.has_default and position not in optional:
            raise InputError(f"Input {name!r} is missing.")
    return feeds


def _tensor(value: Port, data: Any, queue: Queue) -> RunValue:
    if type(data) is not np.ndarray or not data.dtype.isnative:
        data = _converted(value, data, queue)
    _check(value, data.dtype, data.shape)
    return data


def _converted(value: Port, data: Any, queue: Queue) -> RunValue:
    """A tensor on the device, or a plain array in the host's byte order."""
    if not isinstance(data, np.ndarray) and is_onnxruntime(data, "OrtValue"):
        from gpufsa.backend.ort.values import to_array

        data = to_array(data)
    if isinstance(data, pyopencl.array.Array):
        return queue.adopt(data)
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data, data.dtype.newbyteorder("=") if not data.dtype.isnative else None)
    try:
        return np.asarray(data, value.dtype and value.dtype.numpy)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Input {value.name!r} is not an array of {value.dtype}: {error}.") from error


@functools.lru_cache(1024)
def _check(value: Port, dtype: Any, shape: tuple[int, ...]) -> None:
    """Most runs feed what the last one did, so what has passed is remembered."""
    if value.dtype and (given := as_data_type(dtype)) is not value.dtype:
        raise InputError(f"Input {value.name!r} is {given}, but the model takes {value.dtype}.")
    if value.shape is not None and "seq" not in value.container and not fits(shape, value.shape):
        raise InputError(
            f"Input {value.name!r} has shape {show_shape(shape)},"
            f" but the model takes {show_shape(value.shape)}."
        )


def fits(shape: Sequence[int], declared: Sequence[Dim]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and not any(isinstance(a, int) and a != b for a, b in pairs)


def deliver(
    results: Sequence[RunValue], feeds: Iterable[RunValue], queue: Queue, on_device: bool
) -> list[Any]:
    """Results as arrays that share memory with no feed, constant or other result.

    Their copies may still be under way: read them only after the queue's `wait`.
    """
    held = None
    if on_device:
        held = {id(item) for feed in feeds for item in (feed if isinstance(feed, list) else [feed])}
    return [_own(result, queue, held) for result in results]


def _own(result: RunValue, queue: Queue, held: set[int] | None) -> Any:
    """`held` has the identities of the tensors that others hold, or is None if results go to the host."""
    if isinstance(result, TensorHandle):
        if held is None:
            return queue.download_later(result)
        shared = id(result) in held
        held.add(id(result))
        return queue.as_array(queue.copy(result) if shared else result)
    if isinstance(result, list):
        return [_own(item, queue, held) for item in result]
    if not isinstance(result, np.ndarray):
        return result
    if held is not None and dtype_of(result) is not DataType.STRING:
        return queue.as_array(queue.upload(result))
    return unboxed(np.array(result, order="C"))
