"""Chains for PoCL on a CPU. There, most other tests run as chains too."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpufsa
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.kernels import chains
from tests.graphs import encoder, tokens
from tests.harness import Model, as_gpu, assert_close, floats, launches_of


@pytest.fixture(autouse=True)
def pocl():
    if not open_device().probed.can_wait:
        pytest.skip("needs PoCL on x86-64 Linux")


def cpu(**limits):
    return as_gpu(kind="cpu", vector_width=8, **limits)


def test_one_launch_serves_every_size_and_reports_a_bad_index():
    model = encoder(3, attention=True)
    session = model.check(tokens(2), tokens(7), tokens(1500), atol=1e-4)
    (chain,) = launches_of(session)
    assert {"attention_cpu", "matmul_cpu", "reduction"} <= {member.template for member in chain.kernels}
    with pytest.raises(gpufsa.InputError, match="Gather"):
        session.run(None, {"x0": np.arange(43, 51)})
    assert_close(session.run(None, model.feeds), model.expected(), atol=1e-4)


@pytest.mark.parametrize("cores", [1, 3, 16])
def test_any_number_of_threads_may_really_run(cores):
    session = encoder(3).check(tokens(3), tokens(300), device=cpu(compute_units=cores))
    assert len(launches_of(session)) == 1


def test_a_chain_ends_at_its_limits_and_at_a_kernel_that_cannot_join(monkeypatch):
    session = encoder(12).check(device=cpu(max_parameter_bytes=128))
    assert sum(len(launch.kernels) > 1 for launch in launches_of(session)) > 1
    assert max(len(launch.arguments) for launch in launches_of(session)) <= 16

    monkeypatch.setattr(chains, "MAX_KERNELS", 4)
    model = Model()
    x = model.input(floats(5, 40))
    for op in [*["Softmax"] * 7, "CumSum", *["Softmax"] * 3]:
        x = model.add(op, x, *[np.int64(1)] * (op == "CumSum"))
    assert [len(launch.kernels) for launch in launches_of(model.check(fusion=False))] == [4, 3, 1, 3]


@pytest.mark.parametrize(
    ("widths", "lengths"),
    [([16, 24, 32, 40, 48, 56, 64], [3, 3]), ([16, 24, 32, 40, 16, 24, 32], [6])],
    ids=["all different", "repeating"],
)
def test_much_code_becomes_a_chain_for_each_core_unless_they_would_share_it(monkeypatch, widths, lengths):
    monkeypatch.setattr(chains, "MIN_SHARE_CHARACTERS", 1000)
    monkeypatch.setattr("gpufsa.workloads.runtime.build.MIN_BATCH_CHARACTERS", 1000)
    model = Model()
    x = model.input(floats(50, widths[0]))
    for shape in itertools.pairwise(widths):
        x = model.add("MatMul", x, floats(*shape) / 5)
    session = model.check(device=cpu(compute_units=2))
    assert [len(launch.kernels) for launch in launches_of(session)] == lengths


def test_a_device_whose_threads_cannot_wait_gets_none():
    session = encoder(3).check(device=cpu(can_wait=False))
    assert not any(len(launch.kernels) > 1 for launch in launches_of(session))


def test_several_sessions_at_once_give_the_bits_of_separate_launches():
    model, feeds = encoder(4, attention=True), [tokens(n) for n in (200, 5, 77)]
    apart = model.session(chains=False)
    expected = [apart.run(None, given)[0] for given in feeds]
    assert_close(expected[0], model.expected(feeds[0])[0], atol=1e-4)

    def work(_):
        session = model.session()
        for turn in range(150):
            np.testing.assert_array_equal(session.run(None, feeds[turn % 3])[0], expected[turn % 3])
        return len(launches_of(session))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [1, 1, 1]
