"""How the runtime uses the driver: what a run costs, and what happens when a call fails."""

import ctypes
import gc
import os
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
import tensorkiln
from emulator.harness import Card, controls
from support import BUILD, ROOT, Graph, assert_close, reference
from tensorkiln import KilnError, Status
from tensorkiln._library import library
from test_runtime import RANGES, Bindings, mixer, refusal

OUT_OF_MEMORY, UNKNOWN = 2, 999


@pytest.fixture
def driver(gpu, real_gpu):
    if real_gpu:
        pytest.skip("only the emulator counts and fails calls")
    gc.collect()
    yield controls()
    controls().emulator_fail(None, 0, 0)


@pytest.fixture(scope="module")
def engine(gpu):
    return tensorkiln.build(mixer().bytes(), device=gpu, shapes=RANGES, search="heuristic")


def calls_in(driver, action, *names):
    """How often each function is called; None stands for all."""
    before = [driver.emulator_calls(name) for name in names]
    action()
    return [driver.emulator_calls(name) - count for name, count in zip(names, before, strict=True)]


def test_a_run_costs_only_what_changed(driver, engine):
    with Bindings(engine, 0) as bindings:
        enqueue, names = bindings.context.enqueue, (None, b"cuGraphLaunch", b"cuGraphExecKernelNodeSetParams")
        bindings.run(mixer().feeds(batch=4))
        # Beside the launch: entering and leaving the context, and asking about capture.
        assert calls_in(driver, enqueue, *names) == [4, 1, 0]
        bindings.place(0)
        assert calls_in(driver, enqueue, *names) == [4, 1, 0]
        bindings.bind("total", bindings.at["total"] + 256, 256)
        assert calls_in(driver, enqueue, *names) == [5 + len(Bindings.NAMES), 1, 1]


def test_calibrating_and_checking_make_no_graph(driver, gpu):
    """The driver's memory for a huge one would break the build's limit."""
    g = Graph()
    g.output(g.MatMul(g.input("x", [64, 64]), g.rng.standard_normal((64, 64), np.float32)))
    options = {"precision": "int8", "samples": [g.feeds()], "search": "heuristic", "no_cache": True}
    graphs, launches = calls_in(
        driver,
        lambda: tensorkiln.build(g.bytes(), device=gpu, **options),
        b"cuGraphCreate",
        b"cuLaunchKernelEx",
    )
    assert graphs == 0
    assert launches >= 4  # the model in FP32, its histogram, and the finished engine


def test_shapes_that_were_seen_allocate_nothing(driver, engine):
    context = engine.context()

    def sweep():
        for batch in (300, 1, 4, 17, 3):
            context.run(mixer().feeds(batch=batch))

    sweep()
    names = (b"cuMemAlloc", b"cuMemHostAlloc", b"cuGraphCreate", b"cuModuleLoadData", b"cuGraphLaunch")
    assert calls_in(driver, sweep, *names) == [0, 0, 0, 0, 5]


def test_memory_of_any_kind_serves_either_call(engine):
    feeds, kiln = mixer().feeds(batch=4), library()
    with Bindings(engine, 0) as bindings, Card() as card:
        pinned = card.create(card.cuMemHostAlloc, card.cuMemFreeHost, ctypes.c_size_t(4096), 0)
        pageable = np.zeros(4096, np.uint8)
        for name, address in (
            ("a", pinned.value),
            ("y", pageable.ctypes.data),
            ("b", pageable.ctypes.data + 2048),
        ):
            bindings.at[name] = address
            bindings.bind(name, address, 2048)
        for sign, start in ((1, None), (-1, lambda: kiln.kiln_context_run(bindings.context._pointer))):
            signed = {name: sign * array for name, array in feeds.items()}
            assert_close(bindings.run(signed, start), reference(mixer(), signed))


def test_an_inference_can_be_captured(engine):
    with Bindings(engine, 0) as bindings, Card() as card:
        bindings.run(mixer().feeds(batch=4))
        bindings.context.enqueue(card.stream.value)
        card.cuStreamSynchronize(card.stream)
        instance = card.capture(bindings.context.enqueue)

        feeds = mixer().feeds(seed=5, batch=4)
        results = bindings.run(feeds, lambda: card.cuGraphLaunch(instance, None))
        assert_close(results, reference(mixer(), feeds))


def test_loops_and_branches_launch_singly_and_refuse_capture(gpu):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        collatz (int64 start, int64 limit) => (int64 end, int64[?] path) {
          go = Constant<value = bool {1}>()
          end, path = Loop(limit, go, start) <body = step (int64 i, bool c, int64 n)
                                                     => (bool more, int64 next, int64 seen) {
            one = Constant<value = int64 {1}>()
            two = Add(one, one)
            rest = Mod(n, two)
            odd = Equal(rest, one)
            next = If(odd) <
              then_branch = up () => (int64 a) { d = Mul(n, two) t = Add(d, n) a = Add(t, one) },
              else_branch = down () => (int64 b) { b = Div(n, two) }>
            more = Greater(next, one)
            seen = Identity(next)
          }>
        }""").SerializeToString()
    limit = {"limit": np.array(12)}
    context = tensorkiln.build(model, device=gpu, constants=limit, search="heuristic").context()
    for start in (6, 2, 27):
        feeds = {"start": np.array(start)} | limit
        assert_close(context.run(feeds), reference(model, feeds))
    context.time(feeds, 1)
    with Card() as card:
        graph = ctypes.c_void_p()
        card.cuStreamBeginCapture_v2(card.stream, 0)
        with refusal(Status.UNSUPPORTED, "cannot be captured"):
            context.enqueue(card.stream.value)
        card.cuStreamEndCapture(card.stream, ctypes.byref(graph))
        card.cuGraphDestroy(graph)


@pytest.mark.parametrize("code", [OUT_OF_MEMORY, UNKNOWN])
@pytest.mark.parametrize("job", ["load", "build"])
def test_each_driver_call_may_fail(driver, engine, job, code):
    data, model, feeds = engine.to_bytes(), mixer().bytes(), mixer().feeds(batch=4)

    def work():
        if job == "load":
            tensorkiln.load(data).run(feeds)
        else:
            # New metadata misses the cached engine, and finds the cached kernels.
            tensorkiln.build(
                model, device="cuda", examples=feeds, search="heuristic", metadata=os.urandom(8).hex()
            )

    work()
    handles = driver.emulator_live_handles()
    total, *spared = calls_in(driver, work, None, b"cuCtxPushCurrent", b"cuCtxPopCurrent")
    failures = 0
    for nth in range(1, total - sum(spared) + 1):
        driver.emulator_fail(None, nth, code)
        try:
            work()
        except KilnError as error:
            assert error.status == (Status.OUT_OF_MEMORY if code == OUT_OF_MEMORY else Status.DEVICE_ERROR)
            failures += 1
        driver.emulator_fail(None, 0, 0)
        if driver.emulator_live_handles() != handles:
            gc.collect()
        assert driver.emulator_live_handles() == handles, f"call {nth} leaks"
    assert failures > total / 3


def test_a_context_recovers_from_each_failure(driver, engine):
    cases = [mixer().feeds(batch=batch) for batch in (4, 3, 100)]
    expected = [reference(mixer(), feeds) for feeds in cases]
    for nth in range(1, 1000):
        context, failed = engine.context(), False
        driver.emulator_fail(None, nth, UNKNOWN)
        for feeds, wanted in zip(cases, expected, strict=True):
            try:
                results = context.run(feeds)
            except KilnError:
                failed, results = True, context.run(feeds)
            assert_close(results, wanted)
        if not failed:
            break
    assert 20 < nth < 999


def test_running_out_of_gpu_memory_says_how_much(driver, engine):
    driver.emulator_fail(b"cuMemAlloc", 1, OUT_OF_MEMORY)
    with refusal(Status.OUT_OF_MEMORY, f"{engine.describe()['weight_bytes']} more bytes were needed"):
        tensorkiln.load(engine.to_bytes())


def test_another_card_is_refused_with_both_names(driver, engine, monkeypatch, caplog):
    monkeypatch.setenv("KILN_EMULATOR_NAME", "Other Card")
    tensorkiln.load(engine.to_bytes())
    assert f"tuned for {engine.device_name}" in caplog.text
    monkeypatch.setenv("KILN_EMULATOR_SM", "89")
    with refusal(Status.UNSUPPORTED, r"built for .+ \(sm_90\) and cannot run on Other Card \(sm_89\)"):
        tensorkiln.load(engine.to_bytes())


def test_only_a_missing_gpu_falls_back(driver, engine, monkeypatch, caplog):
    driver.emulator_fail(b"cuInit", 1, UNKNOWN)
    with refusal(Status.DEVICE_ERROR, "cuInit failed"):
        tensorkiln.build(mixer().bytes())
    with refusal(Status.INVALID_ARGUMENT, "no device cuda:7"):
        tensorkiln.load(engine.to_bytes(), device="cuda:7")
    monkeypatch.setenv("KILN_EMULATOR_DEVICES", "0")
    assert tensorkiln.build(mixer().bytes()).device == "cpu"
    assert "no NVIDIA GPU" in caplog.text
    with refusal(Status.DEVICE_ERROR, "no NVIDIA GPU"):
        tensorkiln.load(engine.to_bytes())


def test_an_engine_runs_on_a_second_card(driver, engine, monkeypatch):
    monkeypatch.setenv("KILN_EMULATOR_DEVICES", "2")
    second, feeds = tensorkiln.load(engine.to_bytes(), device="cuda:1"), mixer().feeds(batch=2)
    assert second.device == "cuda:1"
    assert_close(second.run(feeds), engine.run(feeds), tolerance=0)


def test_loading_and_running_open_only_the_driver(gpu, real_gpu, tmp_path):
    g = Graph()
    g.output(g.Neg(g.input("x", [2])), "y")
    tensorkiln.build(g.bytes(), device=gpu, search="heuristic").save(tmp_path / "engine")
    script = """import sys, tensorkiln
assert tensorkiln.load(sys.argv[1]).run({"x": [1, 2]})["y"].tolist() == [-1, -2]
print(open("/proc/self/maps").read())"""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    env |= {} if real_gpu else {"LD_LIBRARY_PATH": str(BUILD / "emulator")}
    maps = subprocess.check_output([sys.executable, "-c", script, tmp_path / "engine"], env=env, text=True)
    assert "libcuda.so" in maps
    assert not any(name in maps for name in ("libnvrtc", "libnvjpeg", "libcudart", "libdnnl"))
