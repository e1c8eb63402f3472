import numpy as np
import pytest

import gpufsa
from tests.harness import assert_close, floats, launches
from tests.text_models import Text, plans


def test_a_sequence_that_planning_can_follow_costs_no_kernel():
    model = Text(
        """
    g (float[3, n] x) => (float[?, ?] y, int64 count) {
        rows = SplitToSequence<keepdims = 0>(x)
        last = Constant<value = int64 {-1}>()
        row = SequenceAt(rows, last)
        more = SequenceInsert(rows, row, last)
        fewer = SequenceErase(more)
        count = SequenceLength(more)
        joined = ConcatFromSequence<axis = -1, new_axis = 1>(fewer)
        y = Relu(joined)
    }""",
        x=floats(3, 5),
    )
    assert len(launches(model.check(), model.feeds)) == 1


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_positions_and_parts_that_come_from_data(axis):
    model = Text(
        f"""
    g (float[?, ?, ?] x, int64[?] parts, int64 step, int64 at)
            => (seq(float[?, ?, ?]) chunks, float[?, ?, ?] y, float[?, ?, ?] z, int64 count) {{
        pieces = SplitToSequence<axis = {axis}>(x, parts)
        chunks = SplitToSequence<axis = {axis}>(x, step)
        piece = SequenceAt(pieces, at)
        more = SequenceInsert(chunks, piece, at)
        fewer = SequenceErase(more, step)
        count = SequenceLength(fewer)
        y = ConcatFromSequence<axis = {axis}>(fewer)
        slices = SplitToSequence<axis = {axis}, keepdims = 0>(x)
        z = ConcatFromSequence<axis = 1, new_axis = 1>(slices)
    }}"""
    )
    model.feeds, *more = (
        {"x": floats(n, n, n), "parts": np.array(parts), "step": np.array(step), "at": np.array(at)}
        for n, parts, step, at in [(5, [2, 3], 2, -1), (7, [1, 4, 2], 3, 1), (2, [2], 1, 0)]
    )
    model.check(*more)


def test_a_sequence_grows_in_a_loop_without_planning(monkeypatch):
    model = Text(
        """
    g (seq(float[?]) given) => (seq(float[?]) doubled, float[?] whole) {
        count = SequenceLength(given)
        none = SequenceEmpty()
        doubled = Loop(count, "", none) <body = body (int64 i, bool go, seq(float[?]) have)
                => (bool on, seq(float[?]) more) {
            on = Identity(go)
            item = SequenceAt(given, i)
            twice = Add(item, item)
            more = SequenceInsert(have, twice)
        }>
        whole = ConcatFromSequence<axis = 0>(doubled)
    }""",
        given=[floats(2), floats(3)],
    )
    session = model.check()
    made, feeds = plans(session, monkeypatch), {"given": [floats(n) for n in range(2, 50)]}
    assert_close(session.run(None, feeds), model.expected(feeds))
    assert not made


def test_sequence_map():
    model = Text(
        """
    g (seq(float[?]) a, float[1] b) => (seq(float[?]) sums, seq(int64[1]) shapes) {
        sums, shapes = SequenceMap(a, b) <body = body (float[?] p, float[1] q) => (float[?] r, int64[1] s) {
            r = Add(p, q)
            s = Shape(p)
        }>
    }""",
        a=[floats(2), floats(5), floats(3)],
        b=floats(1),
    )
    assert model.check().run(None, {"a": [], "b": floats(1)}) == [[], []]


def test_an_optional_input_chooses_a_branch():
    session = Text("""
    g (optional(float[3]) maybe, float[3] x) => (float[3] y, optional(float[3]) same) {
        has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = t () => (float[3] r) { given = OptionalGetElement(maybe)  r = Add(x, given) },
            else_branch = e () => (float[3] s) { s = Identity(x) }>
        same = Identity(maybe)
    }""").session()
    x, maybe = floats(3), floats(3, seed=1)
    assert_close(session.run(None, {"x": x, "maybe": maybe}), [x + maybe, maybe])
    y, same = session.run(None, {"x": x})
    assert_close(y, x)
    assert same is None


def test_errors_name_the_layer():
    session = Text("""
    g (seq(float[?, ?]) items, int64 at) => (float[?, ?] item, float[?, ?] whole) {
        item = SequenceAt(items, at)
        whole = ConcatFromSequence<axis = 0>(items)
    }""").session()
    with pytest.raises(gpufsa.Error, match=r"SequenceAt .*: position 2 is outside a sequence of length 2"):
        session.run(None, {"items": [floats(1, 2)] * 2, "at": np.array(2)})
    with pytest.raises(gpufsa.Error, match=r"ConcatFromSequence .*1x2 and float32 1x3 cannot be joined"):
        session.run(None, {"items": [floats(1, 2), floats(1, 3)], "at": np.array(0)})
