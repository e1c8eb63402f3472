import numpy as np

from tests.harness import Model, assert_close, floats


def test_matrices_of_any_side(device):
    model = Model()
    model.add("Det", model.input(floats(3, 2, 2), [3, "side", "side"]))
    session = model.session(device=device)
    singular = np.float32([[[0, 1], [0, 2]], [[1, 2], [2, 4]], [[0, 1], [1, 0]]])
    # The first pivots alone would overflow.
    lopsided = np.float32([np.diag([1e30, 1e30, 1e-30, 1e-30])] * 3)
    for x in (singular, lopsided, floats(3, 5, 5), floats(3, 70, 70) / 5):
        assert_close(
            session.run(None, {"x0": x})[0], np.linalg.det(x.astype(float)).astype(np.float32), 1e-3, 0
        )
