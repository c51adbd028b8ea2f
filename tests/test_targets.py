"""Engines for cards that are not there: targets, PTX, refusals and portable engines."""

import json
import logging
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import tensorkiln
import test_compile
from support import BUILD, ROOT, SHARED, Graph, assert_close, reference, small_resnet

from bench.command import shapes_flag
from bench.table import DEFAULT_SIZES
from bench.workload import random_row, with_weights

pytest_plugins = ["emulator.fixtures"]

SINCE_TURING = [75, 80, 86, 87, 89, 90, 100, 120]


def installed(path):
    """A part of the CUDA 12 wheels that `make test-all` installs, or None."""
    return next((found for folder in sys.path if (found := Path(folder, "nvidia", path)).exists()), None)


NVRTC_12, PTXAS_12 = installed("cuda_nvrtc/lib"), installed("cuda_nvcc/bin/ptxas")


def layers():
    g = Graph()
    x = g.Relu(g.conv(g.input("x", ["batch", 16, 9, 9]), 16, 24, 3, pads=[1] * 4))
    g.output(g.linear(g.Flatten(g.GlobalAveragePool(x)), 24, 10), "y")
    return g


def build(model, **options):
    shapes = {"x": [3, 16, 9, 9]}
    return tensorkiln.build(model, precision="fp16", no_guard=True, shapes=shapes, **options)


def check(engine, g):
    feeds = g.feeds(batch=3)
    assert_close(engine.run(feeds), reference(g, feeds), 4e-3)


@pytest.fixture
def card(emulator, monkeypatch):
    """card(86) fits that card, and card(None) takes it out."""

    def fit(sm, **settings):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if sm else "")
        for name, value in {"sm": sm or 90, **settings}.items():
            monkeypatch.setenv(f"KILN_EMULATOR_{name.upper()}", str(value))

    return fit


@pytest.mark.parametrize("sm", [75, 90, 120])
def test_an_engine_built_without_a_card_runs_on_a_smaller_one_of_its_kind(card, sm):
    g = layers()
    card(None)
    engine = build(g.bytes(), target=f"sm_{sm}")
    assert (engine.device, engine.describe()["target"]) == ("none", f"sm_{sm}")
    with pytest.raises(tensorkiln.KilnError, match=f"load it on a card like .*sm_{sm}"):
        check(engine, g)
    card(sm, multiprocessors=2)
    check(tensorkiln.load(engine.to_bytes()), g)


def test_the_wrong_card_is_refused_with_both_names(card):
    card(89, name="Other")
    saved = build(layers().bytes(), target="sm_75").to_bytes()
    with pytest.raises(tensorkiln.KilnError, match=r"Tesla T4 \(sm_75\) and cannot run on Other \(sm_89\)"):
        tensorkiln.load(saved)
    assert tensorkiln.load(saved, device="none").device_name == "Tesla T4"


@pytest.mark.parametrize("target", ["compute_75", "compute_80"])
def test_a_later_card_times_and_runs_ptx(gpu, target):
    g = layers()
    engine = build(g.bytes(), target=target)
    assert (engine.device, engine.describe()["target"]) == ("cuda:0", target)
    check(engine, g)


@pytest.mark.parametrize(("built", "sm"), [(80, 75), (90, 100)])
def test_ptx_does_not_serve_earlier_cards_nor_hoppers_later_ones(card, built, sm):
    card(sm)
    saved = build(layers().bytes(), target=f"compute_{built}").to_bytes()
    with pytest.raises(tensorkiln.KilnError, match=f"compute_{built}.*sm_{sm}"):
        tensorkiln.load(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "86"}, "write it as sm_86"),
        ({"target": "sm_8x"}, "write it as sm_86"),
        ({"target": "sm_35"}, "known are 50, .*, 120"),
        ({"target": "sm_86", "device": "cpu"}, "the CPU"),
    ],
)
def test_bad_targets(gpu, options, message):
    with pytest.raises(tensorkiln.KilnError, match=message):
        build(layers().bytes(), **options)


def test_a_portable_engine_rebuilds_itself_once(gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)
    g, files = layers(), [tmp_path / "model.onnx", tmp_path / "weights"]
    onnx.save(g.model(), files[0], save_as_external_data=True, location="weights", size_threshold=0)
    options = {"search": "heuristic", "metadata": "note", "tactic_filter": "none"}
    saved = build(files[0], target="sm_87", portable=True, **options).to_bytes()
    for file in files:
        file.unlink()
    for from_cache in (False, True):
        caplog.clear()
        engine = tensorkiln.load(saved)
        assert ("found the engine in the cache" in caplog.text) == from_cache
        check(engine, g)
    direct = build(g.bytes(), **options).describe()
    assert engine.describe()["portable"]
    assert not direct["portable"]
    for key in ("target", "precision", "metadata", "inputs", "buckets"):
        assert engine.describe()[key] == direct[key]


def test_a_portable_engine_keeps_its_calibration(gpu):
    g = layers()
    options = {"precision": "int8", "search": "heuristic", "shapes": {"x": [3, 16, 9, 9]}}
    samples = [g.feeds(seed, batch=3) for seed in range(3)]
    away = tensorkiln.build(g.bytes(), target="sm_87", portable=True, samples=samples, **options)
    here = tensorkiln.build(g.bytes(), samples=samples, **options)
    assert_close(tensorkiln.load(away.to_bytes()).run(samples[0]), here.run(samples[0]), 1e-3)


def test_an_engine_from_a_newer_nvrtc_than_the_driver_is_refused(card):
    saved = build(layers().bytes(), search="heuristic").to_bytes()
    card(90, driver_version=12040)
    with pytest.raises(
        tensorkiln.KilnError, match="NVRTC 13, and the driver is for CUDA 12; update the driver"
    ):
        tensorkiln.load(saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"KILN_EMULATOR_DRIVER_VERSION": "12040"}, "NVRTC 13 is newer than the driver"),
        ({"KILN_EMULATOR_SM": "61"}, "NVRTC 13 no longer compiles for"),
    ],
)
def test_the_message_says_which_nvrtc_to_install(emulator, kiln, tmp_path, settings, message):
    if "libnvrtc.so.12" in subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout:
        pytest.skip("NVRTC 12 is installed")
    errors = kiln("build", layers().save(tmp_path / "m.onnx"), "-o", tmp_path / "e", env=settings, status=1)
    assert message in errors.stderr
    assert "install NVRTC 12" in errors.stderr


# ---- With the real NVRTC ----


def stack_frames(engine):
    """Each function's bytes of local memory, where registers spill: EIATTR_FRAME_SIZE in .nv.info."""
    data, frames = engine.read_bytes(), []
    for cubin in re.finditer(rb"\x7fELF\x02\x01\x01", data):
        (table,) = struct.unpack_from("<Q", data, cubin.start() + 0x28)
        frames += re.findall(
            rb"\x04\x11\x08\x00.\x00\x00\x00(....)", data[cubin.start() : cubin.start() + table], re.DOTALL
        )
    return [int.from_bytes(frame, "little") for frame in frames]


def build_for(kiln, model, sm, folder, *options, cuda_12=False):
    """The description of an engine that the real NVRTC compiled; for cards before Turing, NVRTC 12."""
    if (cuda_12 or sm < 75) and not NVRTC_12:
        pytest.skip("the wheel nvidia-cuda-nvrtc-cu12 is absent")
    if cuda_12:
        (folder / "libnvrtc.so.13").write_text("the loader gives up at a file that is no library")
    env = {"LD_LIBRARY_PATH": f"{folder}:{NVRTC_12}"} if cuda_12 or sm < 75 else {}
    engine = folder / f"{sm}.engine"
    kiln("build", model, "-o", engine, "--target", f"sm_{sm}", "--no-guard", *options, env=env)
    description = json.loads(kiln("inspect", engine, "--json").stdout)
    description["frames"] = stack_frames(engine)
    engine.unlink()
    return description


def test_a_large_ranking_fits_the_shared_memory_of_pascal(kiln, tmp_path):
    g = Graph()
    g.output(g.ArgMax(g.input("x", [1_000_000, 7]), axis=0))
    assert build_for(kiln, g.save(tmp_path / "model.onnx"), 61, tmp_path)["target"] == "sm_61"


@pytest.mark.parametrize("sm", [50, 89])
def test_the_command_builds_with_no_gpu(kiln, tmp_path, sm):
    model = layers().save(tmp_path / "model.onnx")
    description = build_for(kiln, model, sm, tmp_path, "--precision", "fp16", "--shapes", "x:3x16x9x9")
    assert description["target"] == f"sm_{sm}"
    assert description["kernel_count"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in SHARED.glob("graphs/*.onnx")) or ["absent"])
def test_every_network_builds_for_every_target(kiln, shared, tmp_path, name):
    graph = onnx.load(shared / "graphs" / name).graph
    shapes = shapes_flag({value.name: random_row(graph, value, DEFAULT_SIZES, 0) for value in graph.input})
    model = with_weights(shared / "graphs" / name, tmp_path)
    spills = {}
    for sm in [*SINCE_TURING, *([50] if NVRTC_12 else [])]:
        description = build_for(kiln, model, sm, tmp_path, "--precision", "fp16", shapes)
        assert description["target"] == f"sm_{sm}"
        assert len(description["frames"]) >= description["kernel_count"]
        spills[sm] = [frame for frame in description["frames"] if frame]
    model.unlink()
    assert {sm: frames for sm, frames in spills.items() if frames and sm in SINCE_TURING} == {}


@pytest.mark.slow
@pytest.mark.parametrize("sm", [50, 61, 70, 75, 89, 90, 120])
def test_nvrtc_12_compiles_every_family(kiln, tmp_path, sm):
    resnet = small_resnet(size=224, width=64, blocks=(2, 1))
    builds = [(resnet, precision) for precision in ("fp32", "tf32", "fp16", "bf16")]
    builds += [(test_compile.attention(128, 64, True), "fp16")]
    for name in (
        "other_operators",
        "filter_stack",
        "depthwise_layers",
        "separable_layers",
        "normalised_perceptron",
    ):
        builds.append((getattr(test_compile, name)(), "fp16"))
    for g, precision in builds:
        options = ["--precision", precision, shapes_flag(g.feeds(batch=8))]
        description = build_for(kiln, g.save(tmp_path / "model.onnx"), sm, tmp_path, *options, cuda_12=True)
        assert description["kernel_count"] > 0


@pytest.mark.skipif(not PTXAS_12, reason="the wheel nvidia-cuda-nvcc-cu12 is absent")
def test_the_image_kernels_suit_maxwell_under_cuda_12(tmp_path):
    texts = re.findall(rb"// source: image/[^\0]+", (BUILD / "libkiln.so").read_bytes())
    assert texts
    for text in texts:
        (tmp_path / "kernel.ptx").write_bytes(text)
        subprocess.run([PTXAS_12, "-arch=sm_50", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no cross-compiler for aarch64")
def test_the_host_code_compiles_for_aarch64(tmp_path):
    """With the build's own flags. Other libraries' headers are the host's, so nothing is linked."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    product = [e for e in entries if e["file"].endswith(".c") and not e["file"].startswith(f"{ROOT}/tests")]
    assert product
    hosts = ["-idirafter", "/usr/include", "-idirafter", "/usr/include/x86_64-linux-gnu"]
    for entry in product:
        words = shlex.split(entry["command"])
        flags = words[1 : words.index("-o")]
        command = ["aarch64-linux-gnu-gcc", *flags, *hosts, "-c", entry["file"], "-o", tmp_path / "object.o"]
        subprocess.run(command, cwd=entry["directory"], check=True)
