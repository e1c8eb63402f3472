"""Graphs that LLVM 14 miscompiles with AVX-512, unless kernels are kept from its faults."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto

from gpufsa.opencl.discovery import open_device
from tests.harness import Model, as_gpu, floats


@pytest.fixture(params=["chains", "no chains", "small GPU"])
def options(request):
    return {"device": as_gpu()} if request.param == "small GPU" else {"profiling": "no" in request.param}


def test_divisions_by_dynamic_sizes_under_a_test(options):
    model = Model()
    for dtype in (np.float32, np.int64):
        x = model.input((floats(7, 9, 3) * 99).astype(dtype), ["a", "b", 3])
        model.add("Pad", model.add("Transpose", x, perm=[1, 0, 2]), np.int64([0, 0, 1, 0, 0, 1]))
    scores, boxes = (model.input(floats(2, 100, n), ["n", "boxes", n]) for n in (1, 4))
    model.add("Concat", scores, model.add("Mul", boxes, model.input(floats(2, 1, 4), ["n", 1, 4])), axis=2)
    model.check(rtol=0, atol=0, **options)


def test_a_test_of_each_row_meets_a_vector(options):
    model = Model()
    for width, op in itertools.product((4, 16), ("And", "Or")):
        score, x = model.input(floats(9, 1)), model.input(floats(9, width))

        def row_test(score=score, op=op):
            low, high = np.float32([-0.5, 0.5] if op == "And" else [0.5, -0.5])
            return model.add(op, model.add("Greater", score, low), model.add("Less", score, high))

        model.add(
            "Where", model.add("And", row_test(), model.add("Less", x, np.float32(1))), x, np.float32(-7)
        )
        small = model.input(np.arange(9 * width, dtype=np.uint8).reshape(9, width))
        model.add("BitwiseAnd", model.add("Cast", row_test(), to=TensorProto.UINT8), small)
    model.check(rtol=0, atol=0, **options)


def test_each_work_item_gathers_lanes_in_an_array_of_its_own(options):
    model = Model()
    x, rows = model.input(floats(3, 9, 8), ["a", "b", 8]), model.input(np.int64([-1, 0] * 8))
    padded = model.add("Pad", x, np.int64([0, 0, 1, 0, 0, 0]), np.float32(-2))
    model.add(
        "MatMul", model.add("Tile", model.add("Gather", padded, rows), np.int64([1, 1, 2])), floats(16, 18, 7)
    )
    model.check(**options)


def test_roundings_keep_ties_signs_and_large_values(options):
    edges = np.float32([0.5, 1.5, 2.5, 0.49999997, 0, 1e-30, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf, np.nan])
    model, data = Model(), np.resize([*edges, *-edges], 70)
    for op in ("Round", "Floor", "Ceil"):
        model.add(op, model.input(data))
    results = model.session(**options).run(None, model.feeds)
    for actual, expected in zip(results, (np.rint(data), np.floor(data), np.ceil(data)), strict=True):
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


LOOPS = """
import numpy as np, pyopencl as cl, sys
from gpufsa.opencl.discovery import open_device
device = open_device()
source = '''
kernel void written(global float *x) { for (int i = 1; i < (int)x[0]; ++i) x[i] += 1; }
kernel void items(global float *x) { x[get_global_id(0)] += 1; }
kernel void phases(global float *x) {
  global float *own = x + get_local_id(0);
  barrier(CLK_GLOBAL_MEM_FENCE);
  if (*own > 0) *own += 1;
}'''
program = device.build(source) if sys.argv[1] == "ours" else cl.Program(device.context, source).build()
queue = cl.CommandQueue(device.context)
buffer = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(64, np.float32))
for kernel in program.all_kernels():
    kernel(queue, (64,), (64,), buffer)
queue.finish()
"""


def test_loops_are_vectorised_in_other_programs_only():
    if "PoCL 3.0" not in open_device().cl.platform.version:
        pytest.skip("reads the remarks of PoCL 3.0")

    def remarks(whose):
        settings = os.environ | {"POCL_VECTORIZER_REMARKS": "1", "POCL_KERNEL_CACHE": "0"}
        command = [sys.executable, "-c", LOOPS, whose]
        done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    assert "vectorized loop" in remarks("another")
    assert "vectorized loop" not in remarks("ours")


CALLER = """
from gpufsa.opencl.discovery import open_device
open_device().build('''
static float small_callee(float x) { return x + 1; }
kernel void caller(global float *x) { *x = small_callee(*x); }''')
"""


def test_a_program_is_not_optimised_before_its_first_launch(tmp_path):
    if "PoCL 3.0" not in open_device().cl.platform.version:
        pytest.skip("reads the cache of PoCL 3.0")
    settings = os.environ | {"POCL_KERNEL_CACHE": "1", "POCL_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CALLER], env=settings, check=True)
    assert any(b"small_callee" in path.read_bytes() for path in tmp_path.glob("*/*/program.bc"))
