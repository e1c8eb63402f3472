"""Streams of decoders, against onnxruntime with the caches handed on by hand."""

import functools
import gc

import numpy as np
import pyopencl.array
import pytest

import gpufsa
from gpufsa.opencl import queue
from gpufsa.workloads.runtime.executable import Executable
from tests.decoders import FORMS, POSITIONS, SHARED, SIZE, VOCABULARY, WINDOW, Decoder, Stepper, traced
from tests.harness import assert_close, floats
from tests.text_models import plans

close = functools.partial(assert_close, rtol=1e-3, atol=1e-4)


@functools.cache
def loaded(form):
    decoder = Decoder(form)
    return decoder, decoder.session()


def follow(stream, reference, steps):
    for feeds in steps:
        close(stream.run(["logits"], feeds), reference.run(feeds)[:1])


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_tokens_and_another_prompt(form, device):
    decoder = Decoder(form)
    stream, reference = decoder.session(device=device).stream(), Stepper(decoder)
    *steps, last = decoder.steps(5, 1, 1, 3, 1, 1)
    follow(stream, reference, steps)
    close(stream.run(None, last), reference.run(last))


@pytest.mark.parametrize("form", FORMS)
def test_tokens_are_appended_in_place_and_plan_nothing(form, monkeypatch):
    monkeypatch.setattr(queue, "MIN_GROWTH", 0)
    decoder, session = loaded(form)
    stream, reference = session.stream(), Stepper(decoder)
    steps = decoder.steps(4, *[1] * (POSITIONS - 4))
    follow(stream, reference, steps[:2])
    made, buffers = plans(session, monkeypatch), []
    for feeds in steps[2:-1]:
        follow(stream, reference, [feeds])
        buffers.append(next(iter(stream._state.values())).buffer)
    assert not made and 3 <= len(set(buffers)) <= len(buffers) // 2
    launched = traced(session, lambda: follow(stream, reference, steps[-1:]))
    # On a large GPU, attention's partial sums outnumber so small a cache.
    large = [kernel.template for kernel, written in launched if written >= POSITIONS * SIZE]
    assert [template for template in large if "attention_few" not in template] == ["append"] * 2


def test_a_tokens_sizes_are_bound_while_the_one_before_runs(monkeypatch):
    decoder, session = loaded("GroupQueryAttention")
    stream, reference, steps = session.stream(), Stepper(decoder), decoder.steps(4, *[1] * 6)
    follow(stream, reference, steps[:4])
    enqueue, ready = Executable._enqueue, []

    def watched(self, sizes, *others):
        ready.append(self._bound == sizes)
        return enqueue(self, sizes, *others)

    monkeypatch.setattr(Executable, "_enqueue", watched)
    follow(stream, reference, steps[4:])
    follow(session.stream(), Stepper(decoder), steps[:2])
    assert ready[:3] == [True] * 3 and not ready[-1]


@pytest.mark.parametrize("form", FORMS)
def test_a_padded_batch(form):
    """GroupQueryAttention pads on the right, and so writes each row at a place of its own."""
    decoder, session = loaded(form)
    stream, reference = session.stream(), Stepper(decoder)
    mask = np.int64([[1] * 5, [1, 1, 0, 0, 0] if form == "GroupQueryAttention" else [0, 0, 0, 1, 1]])
    feeds = decoder.step(np.arange(10).reshape(2, 5), mask)
    close(stream.run(["logits"], feeds)[0][mask > 0], reference.run(feeds)[0][mask > 0])
    for token in range(4):
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        follow(stream, reference, [decoder.step([[token], [token + 9]], mask)])


def test_a_padded_batch_leaves_the_caches_that_run_gives():
    decoder, session = loaded("GroupQueryAttention")
    feeds = decoder.step([[3], [4]], [[1] * 6, [1, 1, 0, 0, 0, 1]])
    past = session.stream().state.values()
    feeds |= {name: floats(2, SHARED, 5, SIZE, seed=i) for i, name in enumerate(past)}
    close(session.stream().run(None, feeds), session.run(None, feeds))


def test_sliding_caches_start_with_their_window():
    decoder = Decoder("GroupQueryAttention", windowed=[0])
    stream, plain = decoder.session().stream(), Decoder("GroupQueryAttention", windowed=[0])
    for attribute in (a for node in plain.nodes for a in node.attribute if a.name == "sliding_window_cache"):
        attribute.i = 0
    plain.windowed = ()
    reference = Stepper(plain)
    *steps, last = decoder.steps(6, 1, 1, 1, 1)
    follow(stream, reference, steps)
    keys = stream.run(["present.0.key", "present.1.key"], last)
    _, windowed, _, whole, _ = reference.run(last)
    close(keys, [windowed[:, :, -WINDOW:], whole])


def test_streams_share_weights_and_nothing_else():
    decoder, session = loaded("GroupQueryAttention")
    pairs = [(session.stream(), Stepper(decoder)) for _ in range(2)]
    first, second = decoder.steps(3, 1, 1, 1), decoder.steps(6, 1, 1, 1, seed=1)
    follow(*pairs[0], first[:2])
    constants = len(list(session._factory.workspace.constants.values()))
    follow(*pairs[1], second[:2])
    for both in zip(first[2:], second[2:], strict=True):
        for pair, feeds in zip(pairs, both, strict=True):
            follow(*pair, [feeds])
    assert len(list(session._factory.workspace.constants.values())) == constants


def test_reset_and_fed_state():
    decoder, session = loaded("Concat")
    stream, reference, steps = session.stream(), Stepper(decoder), decoder.steps(4, 1, 1)
    follow(stream, Stepper(decoder), decoder.steps(3, 1, seed=1))
    stream.reset()
    follow(stream, reference, steps[:1])
    kept = [pyopencl.array.to_device(session.queue, data) for data in reference.past]
    expected = [reference.run(feeds)[0] for feeds in steps[1:]]
    for _ in range(2):
        past = dict(zip(stream.state.values(), kept, strict=True))
        close(stream.run(["logits"], steps[1] | past), expected[:1])
        close(stream.run(["logits"], steps[2]), expected[1:])


def test_outputs_on_the_device_are_not_the_state():
    decoder, session = loaded("Attention")
    stream, reference, steps = session.stream(), Stepper(decoder), decoder.steps(4, 1, 1)
    for feeds in steps:
        outputs = stream.run(None, feeds, on_device=True)
        close([output.get() for output in outputs], reference.run(feeds))
        for output in outputs:
            pyopencl.enqueue_fill_buffer(session.queue, output.base_data, np.float32("nan"), 0, output.nbytes)


@pytest.mark.parametrize("form", FORMS)
def test_a_run_that_fails_leaves_the_state(form, monkeypatch):
    decoder, session = loaded(form)
    stream, reference, steps = session.stream(), Stepper(decoder), decoder.steps(4, 1, 1, 1)
    follow(stream, reference, steps[:2])
    wrong = [decoder.step([[VOCABULARY]], 6), decoder.step([[VOCABULARY]], 3), {"input_ids": [[1]]}]
    if form == "GroupQueryAttention":
        wrong.append(decoder.step([[1]], [[0] * 6]))
    for feeds in wrong:
        with pytest.raises(gpufsa.Error):
            stream.run(["logits"], feeds)

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executable, "verify", interrupt)
        stream.run(["logits"], decoder.step([[7]], 6))
    follow(stream, reference, steps[2:])


@pytest.mark.parametrize("form", FORMS)
def test_running_out_of_positions(form):
    decoder, session = loaded(form)
    stream, steps = session.stream(), decoder.steps(POSITIONS - 1, 1, 1)
    follow(stream, Stepper(decoder), steps[:2])
    with pytest.raises(gpufsa.InputError, match=f"out of range.* holds {POSITIONS} positions"):
        stream.run(["logits"], steps[2])


@pytest.mark.parametrize("form", ["GroupQueryAttention", "Concat"])
def test_the_last_position_alone(form):
    decoder, session = loaded(form)
    stream, reference = session.stream(last_position=["logits"]), Stepper(decoder)
    first, second = decoder.steps(7, 1, batch=2)
    launched = traced(
        session, lambda: close(stream.run(["logits"], first)[0], reference.run(first)[0][:, -1:])
    )
    assert not [kernel for kernel, written in launched if written == 2 * 7 * VOCABULARY]
    follow(stream, reference, [second])


def live_objects():
    """Each collection stops tracking one more level of nested tuples."""
    for _ in range(8):
        gc.collect()
    return len(gc.get_objects())


def test_only_the_cache_grows_over_many_tokens(monkeypatch):
    decoder = Decoder("GroupQueryAttention", layers=1, positions=4096)
    session, ids = decoder.session(), np.random.default_rng(0).integers(VOCABULARY, size=(1, 4000))
    stream, allocate, allocated = session.stream(), queue.Queue.allocate, []

    def run(start, end):
        for n in range(start, end):
            (logits,) = stream.run(["logits"], decoder.step(ids[:, n : n + 1], n + 1))
        return logits

    def counting(self, nbytes):
        allocated.append(nbytes)
        return allocate(self, nbytes)

    stream.run(["logits"], decoder.step(ids[:, :5], 5))
    run(5, 10)
    monkeypatch.setattr(queue.Queue, "allocate", counting)
    run(10, 3000)
    objects = live_objects()
    logits = run(3000, 4000)
    assert live_objects() < objects + 200
    cache = 4000 * SHARED * SIZE * 4
    assert len(allocated) < 30 and max(allocated) <= cache * 9 // 8 + queue.MIN_GROWTH
    assert session._factory.queue._pool.managed_bytes < 2 << 20
    close(logits, Stepper(decoder).run(decoder.step(ids, 4000))[0][:, -1:])
