"""Chains for NVIDIA's GPUs. Elsewhere the tests force them, on a compiler that is spared the PTX."""

import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl.array
import pytest

import gpufsa
from gpufsa.core.sizes import Scope
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.kernels.chains.chain_nvidia import GroupChain
from gpufsa.workloads.planning.emit import emit
from gpufsa.workloads.runtime import late_chains
from tests.decoders import FORMS, Decoder, Stepper
from tests.graphs import RandomGraph, encoder, tokens
from tests.harness import Model, as_gpu, assert_close, floats, launches_of
from tests.workloads.kernels.test_tensor_cores import plan_for_hopper

FENCE = "mem_fence(CLK_GLOBAL_MEM_FENCE);"


@pytest.fixture(autouse=True)
def _chains_win(monkeypatch):
    """Whatever the clock says."""
    monkeypatch.setattr(late_chains, "wins", lambda *_: True)


@pytest.fixture
def forced(monkeypatch):
    """Makes a GPU that chains everything. Its work-groups have one size, so none needs PTX's `exit`."""
    monkeypatch.setattr(GroupChain, "pays", lambda *_: True)

    def make(rejects=False, **limits):
        device = Device(open_device().cl, as_gpu(max_work_group=32, **limits).target)

        def build(source):
            if not open_device().probed.ptx:
                source = re.sub(r'asm volatile\("(fence|trap|nanosleep).*', FENCE, source)
                source = re.sub(r'asm volatile\("ld.acquire.*', f"seen = *done; {FENCE}", source)
            return Device.build(device, "#error" if rejects and "chain_" in source else source)

        device.build = build
        return device

    return make


def test_a_chain_serves_other_sizes_and_reports_a_bad_index(forced):
    model = encoder(3)
    session = model.check(device=forced())
    (chain,) = launches_of(session)
    assert len(chain.kernels) >= 6
    for feeds in (tokens(8), tokens(7), tokens(136)):
        assert_close(session.run(None, feeds), model.expected(feeds))
    with pytest.raises(gpufsa.InputError, match="Gather"):
        session.run(None, {"x0": np.arange(43, 51)})
    assert_close(session.run(None, model.feeds), model.expected())


@pytest.mark.parametrize("length", [3, 7, 17])
def test_a_chain_takes_no_row_past_the_last(forced, length):
    model, feeds = encoder(3), tokens(length)
    session = model.check(device=forced())
    assert len(launches_of(session)) == 1
    # The indices begin a longer buffer, whose other words are out of range.
    longer = pyopencl.array.to_device(session.queue, np.concatenate([feeds["x0"], np.full(32, 99)]))
    assert_close(session.run(None, {"x0": longer[:length]}), model.expected(feeds))


def test_a_chain_ends_where_its_arguments_run_out(forced):
    model = encoder(12)
    session = model.check(device=forced(max_parameter_bytes=128))
    assert sum(len(launch.kernels) > 1 for launch in launches_of(session)) > 1
    assert max(len(launch.arguments) for launch in launches_of(session)) <= 16
    assert_close(session.run(None, model.feeds), model.expected())


def test_no_run_waits_for_a_chain(forced):
    model, device, asked, allowed = encoder(3), forced(), threading.Event(), threading.Event()
    build = device.build

    def slow_build(source):
        if "chain_" in source:
            asked.set()
            assert allowed.wait(60)
        return build(source)

    device.build = slow_build
    session = model.session(device=device)
    first = session.run(None, model.feeds)
    assert not asked.is_set()
    assert_close(session.run(None, model.feeds), first, 0, 0)
    assert asked.wait(60)
    assert_close(session.run(None, model.feeds), first, 0, 0)
    (executable,) = session.factory.workspace.executables
    assert len(executable.kernels) >= 6
    allowed.set()
    for thread in [thread for thread in threading.enumerate() if thread.name == "gpufsa chains"]:
        thread.join()
    assert_close(session.run(None, model.feeds), first, 0, 0)
    assert len(executable.kernels) == 1


@pytest.mark.parametrize("wins", [False, True])
def test_a_chain_stays_only_if_it_wins_and_timing_it_draws_no_numbers(forced, monkeypatch, wins):
    monkeypatch.setattr(late_chains, "wins", lambda *_: wins)
    model = encoder(3)
    model.add("RandomNormal", shape=[4])
    session, apart = (model.session(device=forced(), seed=1, chains=chains) for chains in (True, False))
    for _ in range(3):
        assert_close(session.run(None, model.feeds), apart.run(None, model.feeds), 0, 0)
        session.factory.finish_builds()
    assert (len(launches_of(session)) < len(launches_of(apart))) == wins


def test_a_stored_program_keeps_its_chain(forced, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUFSA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("GPUFSA_CACHE_MB", raising=False)
    model = encoder(3)
    model.check(device=forced())
    session = model.check(device=forced())
    assert session.startup.cache_hit and len(launches_of(session)) == 1
    assert_close(session.run(None, model.feeds), model.expected())


def test_a_chain_whose_launch_is_rejected_gives_way_to_its_kernels(forced):
    model = encoder(3)
    session = model.check(device=forced())
    session.factory.finish_builds()
    (executable,) = session.factory.workspace.executables
    (chain,) = executable.kernels
    chain.local_size = (3,)
    with pytest.warns(gpufsa.ScheduleWarning, match="one by one.*rejected the launch"):
        assert_close(session.run(None, model.feeds), model.expected())
    assert len(launches_of(session)) >= 6


@pytest.mark.parametrize("options", [{"profiling": True}, {"chains": False}])
def test_kernels_are_launched_one_by_one_on_request(forced, options):
    assert len(launches_of(encoder(3).check(device=forced(), **options))) >= 6


def test_a_rejected_chain_gives_way_to_its_kernels(forced):
    with pytest.warns(gpufsa.ScheduleWarning, match="one by one"):
        assert len(launches_of(encoder(3).check(device=forced(rejects=True)))) >= 6


def test_of_plans_on_tensor_cores_only_small_ones_are_chained():
    def pays(on_tensor_cores, rows):
        kernel = SimpleNamespace(on_tensor_cores=on_tensor_cores, decodes=False, flops=rows * 500_000)
        target = replace(as_gpu().target, compute_units=132, ptx=90)
        return GroupChain.pays([SimpleNamespace(kernel=kernel, grid=(rows,))] * 10, target)

    scope = Scope()
    assert pays(True, scope.symbol("rows", 128)) and len(scope.guards) == 1
    assert not pays(True, 4096) and not pays(False, 128)


def test_a_token_is_chained_between_the_products_with_large_weights():
    model = Model(23)
    x = model.input(floats(1, 1, 256))
    for layer in range(2):
        keys, values = (model.input(floats(1, 40, 256)) for _ in range(2))
        x = model.add("MatMul", x, floats(256, 256, seed=layer))
        x = model.add("Attention", x, keys, values, q_num_heads=4, kv_num_heads=4)
        x = model.add("MatMul", x, floats(256, 256, seed=layer + 2))
        x = model.add("MatMul", model.add("MatMul", x, floats(256, 16384)), floats(16384, 256))
    program = emit(plan_for_hopper(model), defaultdict(str), chains=True).program
    chain = ["matvec_gpu", "attention_few_warps", "matvec_gpu"]
    templates = [[kernel.template for kernel in launch.kernels] for launch in program.chained]
    assert templates == [chain, ["matvec_gpu"], ["matvec_gpu"]] * 2


def stream_through_chains(decoder, steps, **options):
    """The logits of each step. The change to chains comes after the first token, and so does a bad one."""
    session, logits = decoder.session(**options), []
    stream = session.stream()
    for feeds in steps:
        if len(logits) == 2:
            session.factory.finish_builds()
            with pytest.raises(gpufsa.InputError, match="is unchanged"):
                stream.run(["logits"], feeds | {"input_ids": feeds["input_ids"] + 1000})
        with session.factory.workspace.tracing() as trace:
            logits += stream.run(["logits"], feeds)
    chained = {traced.kernel.template for traced in trace if len(traced.launch.kernels) > 1}
    assert ("append" in chained) == options.get("chains", True)
    return logits


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_changes_to_chains_between_two_tokens(forced, form):
    decoder = Decoder(form, layers=1)
    steps, stepper = decoder.steps(5, 1, 1, 1, 1), Stepper(decoder)
    expected = [stepper.run(feeds)[0] for feeds in steps]
    assert_close(stream_through_chains(decoder, steps, device=forced()), expected)


@pytest.fixture
def tensor_cores():
    if open_device().probed.ptx < 80:
        pytest.skip("needs tensor cores")


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("seed", range(200, 212))
def test_random_graphs_as_chains(monkeypatch, seed):
    monkeypatch.setattr(GroupChain, "pays", lambda *_: True)
    model = RandomGraph(seed, dynamic=seed % 2)
    session = model.check(fusion=False, rtol=1e-3, atol=1e-3)
    session.factory.finish_builds()
    assert_close(session.run(None, model.feeds), model.expected(), 1e-3, 1e-3)
    assert any(len(k.kernels) > 1 for e in session._factory.workspace.executables for k in e.program.launches)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_chains_of_several_sessions_at_once_give_the_bits_of_separate_launches(precision):
    model, feeds = encoder(4, attention=True), [tokens(n) for n in (200, 77, 301)]
    apart = model.session(precision=precision, chains=False)
    expected = [apart.run(None, given)[0] for given in feeds]
    assert_close(expected[0], model.expected(feeds[0])[0], 5e-2, 5e-2)

    def work(_):
        session = model.session(precision=precision)
        for turn in range(100):
            if turn == 50:
                session.factory.finish_builds()
            for given, output in zip(feeds, expected, strict=True):
                np.testing.assert_array_equal(session.run(None, given)[0], output)
        return launches_of(session)

    with ThreadPoolExecutor(4) as pool:
        for (chain,) in pool.map(work, range(4)):
            assert len({member.template for member in chain.kernels}) > 2


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("form", FORMS)
def test_tokens_in_chains_give_the_bits_of_separate_launches(form):
    """The cache grows past the length at which attention splits its keys."""
    decoder = Decoder(form, positions=600)
    steps = decoder.steps(200, *[1] * 400, batch=2)
    assert_close(*(stream_through_chains(decoder, steps, chains=chains) for chains in (True, False)), 0, 0)
