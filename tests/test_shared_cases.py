"""The regression cases that are kept beside the repository, where they are present."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import gpufsa
from tests.harness import assert_close

CASES = sorted(Path(__file__).parents[2].glob("shared/cases/*/model.onnx"))


def tensors(folder, kind):
    protos = map(onnx.load_tensor, sorted(folder.glob(f"{kind}_*.pb")))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


@pytest.mark.parametrize("model", CASES, ids=lambda path: path.parent.name)
def test_case(model, device):
    session = gpufsa.InferenceSession(model, device, fallback=False)
    for folder in sorted(model.parent.glob("test_data_set_*")):
        expected = tensors(folder, "output")
        results = session.run(list(expected), tensors(folder, "input"))
        for actual, (name, wanted) in zip(results, expected.items(), strict=True):
            tolerances = (1e-2, 1e-2) if wanted.dtype == np.float16 else (1e-3, 1e-4)
            assert_close(actual, wanted, *tolerances, name)
