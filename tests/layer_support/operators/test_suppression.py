import numpy as np
import pytest

import gpufsa
from tests.harness import Model, assert_close


def detections(count, most=10_000, iou=0.3, floor=0.2):
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 60, (2, count, 2))
    # Whole numbers make many overlaps equal the threshold; some boxes are flipped or flat.
    boxes = np.concatenate([corners, corners + rng.integers(-3, 12, corners.shape)], 2)
    values = (
        np.float32(boxes),
        np.float32(rng.random((2, 3, count)).round(2)),
        [most],
        np.float32([iou]),
        np.float32([floor]),
    )
    return {f"x{i}": np.asarray(value) for i, value in enumerate(values)}


def test_any_number_of_boxes(device):
    model = Model()
    shapes = [[2, "boxes", 4], [2, 3, "boxes"], [1], [1], [1]]
    model.add("NonMaxSuppression", *map(model.input, detections(40).values(), shapes))
    others = [
        detections(1500, iou=0.25),
        detections(700, most=300),
        detections(257, most=2, iou=0),
        detections(90, floor=0.97),
    ]
    session = model.check(*others, device=device)
    assert len(session._factory.workspace.executables) == 2
    for nothing in (detections(30, floor=1), detections(30, most=0), detections(0)):
        assert_close(session.run(None, nothing)[0], np.zeros((0, 3), np.int64))
    with pytest.raises(gpufsa.Error, match="iou_threshold must be"):
        session.run(None, detections(40, iou=1.5))


def test_centred_boxes_with_no_limit():
    model, feeds = Model(), detections(50)
    boxes, scores = model.input(np.abs(feeds["x0"])), model.input(feeds["x1"] - 0.5)
    model.add("NonMaxSuppression", boxes, scores, [2**63 - 1], np.float32([0.5]), center_point_box=1)
    model.check()
