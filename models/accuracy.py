"""The accuracy of digits.onnx on its held-out digits, with every layer on the OpenCL device."""

from pathlib import Path

import numpy as np

import gpufsa

HERE = Path(__file__).parent

session = gpufsa.InferenceSession(HERE / "digits.onnx", fallback=False)
(logits,) = session.run(None, dict(np.load(HERE / "digits_inputs.npz")))
predicted, answers = logits.argmax(1), np.load(HERE / "digits_answers.npy")
right = predicted == answers
print("predicted", *predicted[:30])
print("written  ", *answers[:30])
print(f"accuracy  {right.mean():.1%} ({right.sum()} of {right.size} held-out digits)")
