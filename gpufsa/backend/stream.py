"""Stream: runs of a session that hand their state on, on the device."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpufsa.backend.feeds import accept, check_outputs, deliver
from gpufsa.backend.ort.interface import obeying
from gpufsa.backend.stages.stream_form import Growing, StreamForm
from gpufsa.backend.stages.values import RunValue, dtype_of, on_host
from gpufsa.backend.state import Pair, check_fits, find_pairs, initial
from gpufsa.core.errors import InputError
from gpufsa.opencl.handles import TensorHandle

if TYPE_CHECKING:
    from gpufsa.backend.session import InferenceSession

# The input by which a merged decoder chooses between its first step and the later ones.
USE_CACHE = "use_cache_branch"


class Stream:
    """A series of runs in which some outputs feed some inputs of the next run. `session.stream()` makes one.

    Streams share their session's weights and nothing else. A run that fails leaves the state as it was.
    """

    def __init__(
        self, session: InferenceSession, state: Mapping[str, str] | None, last_position: Collection[str]
    ) -> None:
        self._session, self._queue = session, session._factory.queue
        inputs, outputs = session._inputs, session._outputs
        last_position = [last_position] if isinstance(last_position, str) else last_position
        check_outputs(outputs, last_position)
        pairs = find_pairs(inputs, session.get_outputs(), state)
        self._names = list(inputs)
        # Each pair, by the position of its input.
        self._pairs = {self._names.index(pair.input.name): pair for pair in pairs}
        self._by_output = {pair.output: position for position, pair in self._pairs.items()}
        if cut := [name for name in last_position if name in self._by_output]:
            raise InputError(f"Output {cut[0]!r} is state, so the next run needs all its positions.")
        self._others = {p: value for p, value in enumerate(inputs.values()) if p not in self._pairs}
        growing = (
            Growing(outputs[p.output], i, p.axis) for i, p in self._pairs.items() if p.axis is not None
        )
        last, kept = ({outputs[name] for name in names} for names in (last_position, self._by_output))
        self._form = StreamForm(tuple(sorted(growing)), tuple(sorted(last)), tuple(sorted(kept)))
        self._is_merged = USE_CACHE in inputs
        self._state: dict[int, RunValue] = {}

    @property
    def state(self) -> dict[str, str]:
        """The outputs that are state, each with the input that it feeds."""
        return {pair.output: pair.input.name for pair in self._pairs.values()}

    def reset(self) -> None:
        """Forget the state, and free its memory. The next run starts as the first did."""
        with self._session._factory.lock:
            self._state = {}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """As `session.run`, but state need not be fed. State that is fed replaces the stream's.

        State that is asked for, as it all is with None for the names, is copied out.
        """
        check_outputs(self._session._outputs, output_names or ())
        names = output_names or list(self._session._outputs)
        with obeying(run_options):
            return self._session._factory.exclusively(self._run, names, input_feed, on_device)

    def _run(self, names: Sequence[str], given: Mapping[str, Any], on_device: bool) -> list[Any]:
        queue, positions = self._queue, self._session._outputs
        fed = self._accept(given)
        feeds = self._with_state(fed)

        def chosen(results: list[RunValue]) -> tuple[list[Any], dict[int, RunValue]]:
            state = self._following(results, feeds, fed)
            wanted = [
                self._shown(self._by_output[name], state)
                if name in self._by_output
                else results[positions[name]]
                for name in names
            ]
            held = [*feeds.values(), *state.values()] if on_device else []
            return deliver(wanted, held, queue, on_device), state

        try:
            outputs, state = self._session._runner.run(feeds, chosen, self._form, for_host=not on_device)
        except InputError as error:
            if not (held := self._positions()):
                raise
            raise InputError(f"{error} The stream holds {held:,} positions, and is unchanged.") from error
        queue.wait()
        if on_device:
            queue.cl.flush()
        self._state = state
        return outputs

    def _accept(self, given: Mapping[str, Any]) -> dict[int, RunValue]:
        if self._is_merged and isinstance(given, Mapping) and USE_CACHE not in given:
            has_past = bool(self._state) or any(pair.input.name in given for pair in self._pairs.values())
            shape = (1,) * len(self._session._inputs[USE_CACHE].shape or ())
            given = {**given, USE_CACHE: np.full(shape, has_past)}
        return accept(self._session._inputs, given, self._queue, optional=self._pairs)

    def _with_state(self, fed: dict[int, RunValue]) -> dict[int, RunValue]:
        """All that the run takes, in the order of the model's inputs, with state as it is stored."""
        feeds = {position: data for position, data in fed.items() if position not in self._pairs}
        others = [(self._others[position], data) for position, data in feeds.items()]
        for position, pair in self._pairs.items():
            if position in fed:
                feeds[position] = self._stored(pair, fed[position])
            elif self._state:
                feeds[position] = self._state[position]
            elif not pair.input.has_default:
                feeds[position] = self._stored(pair, initial(pair, others))
        return dict(sorted(feeds.items()))

    def _stored(self, pair: Pair, data: RunValue) -> RunValue:
        """A run may append to growing state, so that is never the caller's memory."""
        if pair.axis is None:
            return data
        return np.moveaxis(on_host(self._queue, data), pair.axis, 0).copy()

    def _shown(self, position: int, state: Mapping[int, RunValue]) -> RunValue:
        """State as the model's output gives it."""
        axis = self._pairs[position].axis
        return (
            state[position] if axis is None else np.moveaxis(on_host(self._queue, state[position]), 0, axis)
        )

    def _following(
        self, results: Sequence[RunValue], feeds: Mapping[int, RunValue], fed: Mapping[int, RunValue]
    ) -> dict[int, RunValue]:
        """The state for the next run. No part of it shares memory with another, or with what was fed."""
        state, positions = {}, self._session._outputs
        taken = {id(data.buffer) for data in fed.values() if isinstance(data, TensorHandle)}
        for position, pair in self._pairs.items():
            value = results[positions[pair.output]]
            if self._is_merged and 0 in value.shape and position in feeds:
                # After its first step, a merged decoder yields nothing for the encoder's keys and values.
                value = feeds[position]
            if not self._state:
                check_fits(pair, dtype_of(value), value.shape)
            if not isinstance(value, TensorHandle):
                value = np.array(value)
            elif id(value.buffer) in taken:
                value = self._queue.copy(value)
            else:
                taken.add(id(value.buffer))
            state[position] = value
        return state

    def _positions(self) -> int:
        """The length of the longest state that grows. An encoder's keys and values do not."""
        growing = (
            p for p, pair in self._pairs.items() if pair.axis is not None and "encoder" not in pair.output
        )
        return max((self._state[p].shape[0] for p in growing if p in self._state), default=0)
