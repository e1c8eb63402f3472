"""How a stream's graph differs from the model's, as plain data."""

from __future__ import annotations

from typing import NamedTuple


class Growing(NamedTuple):
    """State that goes from an output to an input, by their positions. Both have their `axis` moved first."""

    output: int
    input: int
    axis: int


class StreamForm(NamedTuple):
    """The outputs in `last_position` are cut down to the last position along their second axis.

    Those in `state` stay on the device.
    """

    growing: tuple[Growing, ...] = ()
    last_position: tuple[int, ...] = ()
    state: tuple[int, ...] = ()
