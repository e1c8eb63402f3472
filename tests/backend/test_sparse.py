import numpy as np
import pytest
from onnx import helper, numpy_helper

import gpufsa
from tests.harness import Model, assert_close, floats


def sparse(indices, shape=(2, 3)):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)


def test_sparse_constants_and_initializers_are_dense_to_the_model():
    model, x = Model(), floats(2, 3)
    flat = model.add("Constant", sparse_value=sparse([1, 5]))
    model.add("Add", model.add("Mul", model.input(x), flat), "w")
    proto = model.proto()
    proto.graph.sparse_initializer.append(sparse([[0, 0], [1, 1]]))
    before = proto.SerializeToString()
    (y,) = gpufsa.InferenceSession(proto, fallback=False).run(None, model.feeds)
    assert_close(y, x * np.float32([[0, 5, 0], [0, 0, 7]]) + np.float32([[5, 0, 0], [0, 7, 0]]))
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        (sparse([1, 6]), "indices"),
        (sparse([[0, 0], [0, -1]]), "indices"),
        (sparse([1]), "indices"),
        (sparse([0, 1], (2**20, 2**20)), "2 GB"),
    ],
)
def test_a_malformed_sparse_tensor_is_named(tensor, problem):
    model = Model()
    model.add("Constant", sparse_value=tensor)
    with pytest.raises(gpufsa.ModelError, match=f"'w'.*{problem}"):
        model.session()
