"""The real NVRTC compiles a sample of each family's kernels with no spills and no serialised wgmma.

The emulator stands in for the card while engines are planned, and saves the sources. Nothing is run.
"""

import ctypes
import itertools
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import tensorkiln
from emulator.harness import KERNELS, compile_kernel
from support import ROOT, Graph, small_resnet

pytest_plugins = ["emulator.fixtures"]

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64" / "libnvrtc.so"
NVRTC = TOOLKIT if TOOLKIT.exists() else ROOT / ".cuda/nvidia/cu13/lib/libnvrtc.so.13"
WHOLE_SOURCES = ("image", "tuning")  # folders whose kernels need nothing generated
BEFORE_HOPPER = ("ampere/product.cu", "ampere/attention.cu")  # Hopper has faster ones


def complaints(source, sm=90):
    log = compile_kernel(source, "--ptxas-options=-v", "--no-cache", library=str(NVRTC), sm=sm)[1]
    assert "bytes spill stores" in log, f"the assembler gave no report:\n{log}"
    return re.findall(r".*(?:\b[1-9]\d* bytes spill|serialized|warpgroup.wait is injected).*", log)


@pytest.fixture(autouse=True)
def real_nvrtc():
    if not NVRTC.exists():
        pytest.skip(f"{NVRTC} is absent; CUDA_HOME names the toolkit")
    for builtins in NVRTC.parent.glob(
        "libnvrtc-builtins.so.*"
    ):  # the wheel's NVRTC does not look beside itself
        ctypes.CDLL(str(builtins))


PRELUDE = '#include "base.cuh"\n#include "ptx/wgmma.cuh"\nstruct Params { float *x; u64 a; int n; };\n'


def test_spills_are_noticed():
    body = """KERNEL(1024, 2) {
      float held[96];
      _Pragma("unroll") for (int i = 0; i < 96; i++) held[i] = p.x[i * p.n + threadIdx.x];
      sync_block();
      _Pragma("unroll") for (int i = 0; i < 96; i++) p.x[i * p.n + threadIdx.x + 1] = held[i];
    }"""
    assert "spill" in complaints(PRELUDE + body)[0]


def test_serialised_products_are_noticed():
    body = """KERNEL(128, 1) {
      float d[8] = {};
      mma_fence();
      for (int k = 0; k < p.n; k++) { mma(d, p.a, p.a + k); d[0] += p.x[k]; mma(d, p.a, p.a); mma_commit(); }
      mma_wait<0>();
      p.x[threadIdx.x] = d[1];
    }"""
    assert any("serialized" in line for line in complaints(PRELUDE + body))


class EnoughError(Exception):
    pass


def stop_before_timing(stage, done, total):
    if stage == "timing":
        raise EnoughError


def other_operators():
    g = Graph()
    x = g.input("input", ["batch", 64, 28, 28])
    y = g.conv(g.Sigmoid(x), 64, 64, 3, group=64, pads=[1] * 4)
    y = g.Softmax(g.Transpose(g.AveragePool(y, kernel_shape=[2, 2]), perm=[0, 2, 3, 1]))
    g.output(g.TopK(g.CumSum(g.MatMul(y, g.Transpose(y, perm=[0, 1, 3, 2])), 3), [5], outputs=2)[0])
    g.output(g.conv(g.Reshape(x, [0, 16, 4, 28, 28]), 16, 64, [3, 3, 3]))  # no fast family has three axes
    g.output(g.TopK(g.Flatten(x), [3000], outputs=2)[0])
    g.output(
        g.NonMaxSuppression(g.input("boxes", [1, 2000, 4]), g.input("scores", [1, 3, 2000]), [100], [0.5])
    )
    return g


def attention(tokens, size, masked):
    g = Graph(opset=23)
    q, k, v = g.Split(
        g.input("input", ["batch", 36, tokens, size], "float16"), axis=1, num_outputs=3, outputs=3
    )
    mask = g.input("mask", ["batch", 1, 1, tokens], "float16") if masked else None
    g.output(g.Attention(q, k, v, mask))
    return g


def filter_stack():
    g = Graph()
    x = g.input("input", ["batch", 3, 128, 128])
    for channels, filters in [(3, 64), (64, 64), (64, 128)]:
        x = g.Relu(g.conv(x, channels, filters, 3, pads=[1] * 4))
    g.output(
        g.DepthToSpace(g.conv(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 128, 48, 3), blocksize=4)
    )
    return g


def two_first_layers(filters, stride):
    g = Graph()
    x = g.LeakyRelu(g.conv(g.input("input", ["batch", 3, 512, 512]), 3, 32, 3, pads=[1] * 4))
    x = g.LeakyRelu(g.conv(x, 32, filters, 3, strides=[stride] * 2, pads=[1] * 4))
    g.output(g.GlobalAveragePool(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])))
    return g


def depthwise_layers():
    g = Graph()
    x = g.Relu(g.conv(g.input("input", ["batch", 192, 28, 28]), 192, 192, 5, group=192, pads=[2] * 4))
    x = g.Mul(x, g.Sigmoid(g.conv(g.Relu(g.conv(g.GlobalAveragePool(x), 192, 12, 1)), 12, 192, 1)))
    x = g.Transpose(g.conv(x, 192, 192, 7, group=192, pads=[3] * 4), perm=[0, 2, 3, 1])
    g.output(g.LayerNormalization(x, g.weight(192), g.weight(192)))
    return g


def separable_layers():
    g = Graph()
    x = g.Relu(g.conv(g.input("input", ["batch", 24, 56, 56]), 24, 24, 1))
    y = g.Relu(g.conv(g.Relu(g.conv(x, 24, 144, 1)), 144, 144, 3, group=144, pads=[1] * 4))
    x = g.Add(g.conv(y, 144, 24, 1), x)
    g.output(g.GlobalAveragePool(g.Add(g.conv(g.Mul(g.Relu(x), g.weight(24, 1, 1)), 24, 24, 1), x)))
    return g


def bordered_layers():
    def reflected(x):
        return g.Pad(x, [0, 0, 1, 1] * 2, mode="reflect")

    g = Graph(opset=21)
    x = g.Relu(g.conv(g.input("input", ["batch", 128, 64, 64]), 128, 128, 3, pads=[1] * 4))
    y = g.InstanceNormalization(g.conv(reflected(x), 128, 128, 3), g.weight(128), g.weight(128))
    y = g.GroupNormalization(g.conv(reflected(y), 128, 128, 3), g.weight(128), g.weight(128), num_groups=8)
    x = g.Add(g.MaxPool(x, kernel_shape=[1, 1]), g.Relu(g.conv(y, 128, 128, 1)))
    z = g.Mul(x, g.Sigmoid(g.conv(x, 128, 1, 1)))
    g.output(g.Add(g.conv(reflected(z), 128, 128, 3), z))
    return g


def normalised_perceptron(tokens=128):
    g = Graph(opset=20)
    x = g.MatMul(g.input("input", ["batch", tokens, 64]), g.weight(64, 768))
    y = g.LayerNormalization(x, g.weight(768), g.weight(768))
    g.output(g.Add(g.MatMul(g.Gelu(g.MatMul(y, g.weight(768, 3072))), g.weight(3072, 768)), x))
    return g


def real_layers():
    """Models, each with a precision and a batch size."""
    resnet = small_resnet(size=224, width=64, blocks=(2, 2, 1), classes=1000)
    builds = [(resnet, "fp16", 1), (resnet, "fp16", 64), (resnet, "fp32", 8), (other_operators(), "fp16", 8)]
    builds += [(attention(128, 64, True), "fp16", 32), (attention(1500, 128, False), "fp16", 1)]
    builds += [
        (filter_stack(), "fp16", 8),
        (two_first_layers(32, 1), "fp16", 8),
        (two_first_layers(64, 2), "fp16", 8),
    ]
    builds += [(depthwise_layers(), "fp16", 1), (depthwise_layers(), "fp16", 32)]
    builds += [(separable_layers(), "fp16", 1), (separable_layers(), "fp16", 32)]
    builds += [(bordered_layers(), "fp16", 4)]
    builds += [(normalised_perceptron(), "fp16", 48), (normalised_perceptron(), "fp16", 1)]
    return builds


def calibrated(graph, precision, file):
    """Options for a build in bytes. The emulator would be slow over layers of real sizes."""
    options = {"calibration": "minmax", "calibration_cache": file}
    samples = [graph.feeds(batch=1)]
    tensorkiln.build(
        graph.bytes(),
        device="cpu",
        precision=precision,
        samples=samples,
        no_guard=True,
        no_cache=True,
        **options,
    )
    return options


def sources_by_file(folder, builds, searches):
    """What the builder compiles, by the file that holds the kernel."""
    for (graph, precision, batch), search in itertools.product(builds, searches):
        shapes = {
            name: [batch, *shape[1:]] for name, (shape, _) in graph.inputs.items() if shape[0] == "batch"
        }
        options = {
            "precision": precision,
            "search": search,
            "shapes": shapes,
            "no_cache": True,
            "no_guard": True,
        }
        if precision in ("int8", "fp8"):
            options |= calibrated(graph, precision, folder / f"{precision}.scales")
        with suppress(EnoughError):
            tensorkiln.build(graph.bytes(), device="cuda", progress=stop_before_timing, **options)
    sources = defaultdict(list)
    for path in sorted(folder.glob("*.cu")):
        sources[re.findall(r'#include "(.*)"', path.read_text())[-1]].append(path)
    return sources


def assert_no_complaints(sources, sample, sm=90):
    found = [
        f"{name} ({path}): {line}"
        for name, paths in sources.items()
        for path in paths[:sample]
        for line in complaints(path.read_text(), sm)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("searches", "sample"),
    [(["heuristic"], 20), pytest.param(["heuristic", "timed"], 40, marks=pytest.mark.slow)],
    ids=["guessed", "shortlisted"],
)
def test_kernels_neither_spill_nor_serialise(emulator, monkeypatch, tmp_path, searches, sample):
    monkeypatch.setenv("KILN_EMULATOR_DUMP", str(tmp_path))
    monkeypatch.setenv("KILN_EMULATOR_L2_BYTES", str(50 << 20))
    sources = sources_by_file(tmp_path, real_layers(), searches)
    for file in KERNELS.rglob("*.cu"):
        name = str(file.relative_to(KERNELS))
        if file.parent.name in WHOLE_SOURCES:
            sources[name] = [file]
        assert sources[name] or name in BEFORE_HOPPER, f"no model here uses {name}: add one"
    assert_no_complaints(sources, sample)


def a_few_layers():
    resnet = small_resnet(size=224, width=64, blocks=(1, 1), classes=1000)
    return [(resnet, "fp16", 32), (attention(1500, 128, False), "fp16", 1)]


def other_precisions():
    resnet = small_resnet(size=224, width=64, blocks=(2, 1), classes=1000)
    builds = [(resnet, precision, 32) for precision in ("int8", "fp8", "bf16", "tf32")]
    return [*builds, (attention(512, 64, True), "fp16", 8)]


@pytest.mark.parametrize(
    ("sm", "layers", "sample"),
    [(75, a_few_layers, 3)]
    + [pytest.param(sm, real_layers, 12, marks=pytest.mark.slow) for sm in (75, 80, 86, 87, 89, 100, 120)]
    + [pytest.param(sm, other_precisions, 30, marks=pytest.mark.slow) for sm in (89, 100)],
)
def test_other_cards_kernels_do_not_spill(emulator, monkeypatch, tmp_path, sm, layers, sample):
    monkeypatch.setenv("KILN_EMULATOR_DUMP", str(tmp_path))
    monkeypatch.setenv("KILN_EMULATOR_SM", str(sm))
    sources = sources_by_file(tmp_path, layers(), ["heuristic"])
    assert all(sources[name] for name in BEFORE_HOPPER)
    assert_no_complaints(sources, sample, sm)


def test_steady_kernels_neither_spill_nor_serialise(emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_EMULATOR_DUMP", str(tmp_path))
    monkeypatch.setenv("KILN_EMULATOR_L2_BYTES", str(50 << 20))
    model = normalised_perceptron("tokens").bytes()
    for batch in (1, 48):
        shapes = {"input": ([batch, 120, 64], [batch, 128, 64], [batch + 1, 128, 64])}
        tensorkiln.build(
            model, device="cuda", precision="fp16", search="heuristic", shapes=shapes, no_guard=True
        )
    steady = [path for path in sorted(tmp_path.glob("*.cu")) if "load_posted" in path.read_text()]
    assert steady
    assert_no_complaints({"steady": steady}, 30)
