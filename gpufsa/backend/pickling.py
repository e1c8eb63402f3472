"""What a pickled session holds: its model with all weights, and its options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gpufsa.backend.onnx.loader import Model
from gpufsa.core.errors import InputError


def recipe(opener: Callable[..., Any], model: Model, options: Mapping[str, Any], device_name: str) -> Any:
    """The result of `__reduce__`: a call of the public constructor, which outlives any layout of ours."""
    if not isinstance(options["device"], str | int | None):
        options = {**options, "device": device_name}  # A driver's handle means nothing in another process.
    return functools.partial(opener, **options), (_serialised(model),)


def _serialised(model: Model) -> bytes:
    """The model as it was loaded. Its files may have changed since, or be on another machine."""
    if (proto := model.whole()) is None:
        raise InputError("A model over 2 GB cannot be pickled: open it by its path in each process.")
    return bytes(proto.SerializeToString())
