"""Whole transformer encoders: how few steps they take, and that those agree with the CPU device."""

import sys

import numpy as np
import pytest
import tensorkiln
from support import BUILD, Graph, assert_close

from bench import encoders

BATCH, TOKENS, WIDTH = 2, 37, 128


def linear(g, x, features, outputs):
    return g.Add(g.MatMul(x, g.weight(features, outputs, scale=features**-0.5)), g.weight(outputs, scale=0.1))


def norm(g, x):
    return g.LayerNormalization(x, g.weight(WIDTH, scale=0.1, mean=1), g.weight(WIDTH, scale=0.1))


def attention(g, x, size=64):
    parts = [g.Reshape(linear(g, x, WIDTH, WIDTH), [0, 0, -1, size]) for _ in "qkv"]
    y = g.Attention(*(g.Transpose(part, perm=[0, 2, 1, 3]) for part in parts))
    return linear(g, g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), WIDTH, WIDTH)


def perceptron(g, x):
    return linear(g, g.Gelu(linear(g, x, WIDTH, 384)), 384, WIDTH)


def encoder(norm_first, size=64):
    g = Graph(opset=23)
    words, kinds = (g.Gather(g.weight(10, WIDTH), g.input(name, [BATCH, TOKENS], np.int64)) for name in "ab")
    x = norm(g, g.Add(g.Add(words, kinds), g.weight(TOKENS, WIDTH)))
    for layer in (perceptron, lambda g, x: attention(g, x, size)):
        x = g.Add(layer(g, norm(g, x)), x) if norm_first else norm(g, g.Add(layer(g, x), x))
    g.output(x)
    return g


def steps_of(g, gpu, precision="fp16", tolerance=4e-3, **options):
    feeds = g.feeds()
    options |= {"samples": [feeds]} if precision in ("fp8", "int8") else {}
    engine = tensorkiln.build(
        g.bytes(), device=gpu, precision=precision, search="heuristic", no_guard=True, **options
    )
    assert_close(
        engine.run(feeds),
        tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds),
        tolerance=tolerance,
    )
    return engine.describe()["buckets"][0]["steps"]


def families(steps):
    return [step["tactic"].split()[0] for step in steps]


def test_embeddings_take_one_step_and_so_do_queries_keys_and_values(gpu):
    steps = steps_of(encoder(norm_first=False), gpu)
    assert steps[0]["nodes"].count("Gather") == 2
    assert "LayerNormalization" in steps[0]["nodes"]
    assert families(steps).count("attention") == 1
    assert len(steps) <= 8  # with four products and two normalisations


@pytest.mark.parametrize(("precision", "size", "tolerance"), [("fp8", 64, 0.1), ("int8", 32, 0.03)])
def test_bytes_leave_attention_and_normalisations_directly(precision, size, tolerance, gpu):
    steps = families(steps_of(encoder(False, size), gpu, precision, tolerance))
    assert steps.count("attention") == 1
    assert steps.count("reduce-pair") == 2
    assert "elementwise" not in steps


def grouped_as_instances(g, x):
    """GroupNorm as PyTorch exports it."""
    y = g.InstanceNormalization(g.Reshape(x, [0, 4, -1]), np.ones(4, np.float32), np.zeros(4, np.float32))
    return g.Add(g.Mul(g.Reshape(y, g.Shape(x)), g.weight(16, 1, 1)), g.weight(16, 1, 1))


ONE_STEP = {
    "layer": lambda g, x: g.LayerNormalization(x, g.weight(8), g.weight(8)),
    "rms": lambda g, x: g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-6))),
    "instance": lambda g, x: g.InstanceNormalization(x, g.weight(16), g.weight(16)),
    "group": lambda g, x: g.GroupNormalization(x, g.weight(16), g.weight(16), num_groups=4),
    "grouped_as_instances": grouped_as_instances,
    "softmax": lambda g, x: g.Div(e := g.Exp(g.Sub(x, g.ReduceMax(x, [-1]))), g.ReduceSum(e, [-1])),
}


@pytest.mark.parametrize("name", ONE_STEP)
def test_a_normalisation_is_one_step(name, gpu):
    g = Graph(opset=21)
    g.output(ONE_STEP[name](g, g.input("x", [2, 16, 5, 8])))
    assert len(steps_of(g, gpu)) == 1


def test_batched_products_read_strided_operands_in_place(gpu):
    g = Graph()
    a, b = (g.input(name, [2, 70, 3, 64], np.float16) for name in "ab")
    g.output(g.MatMul(g.Transpose(a, perm=[0, 2, 1, 3]), g.Transpose(b, perm=[0, 2, 3, 1])))
    assert len(steps_of(g, gpu)) == 1


@pytest.mark.slow
def test_the_report_measures_spellings_and_open_shapes(gpu, real_gpu, monkeypatch, tmp_path, capsys):
    g = Graph(opset=23)
    x = g.Gather(g.weight(1000, WIDTH), g.input("input_ids", ["batch", "tokens"], np.int64))
    mask = g.Cast(g.Unsqueeze(g.input("attention_mask", ["batch", "tokens"], np.int64), [2]), to=1)
    g.output(g.Mul(attention(g, x), mask), "output")
    for spelling in encoders.SPELLINGS:
        g.save(tmp_path / f"bert.{spelling}.onnx")
    sizes = {"SMALLEST": (1, 8), "USUAL": (2, 8), "LARGEST": (2, 16), "FIXED_SHAPES": [(2, 9)]}
    for name, value in (sizes | {"PEERS": {("bert", 1): (0, 1)}, "ROUND_MILLISECONDS": 0}).items():
        monkeypatch.setattr(encoders, name, value)
    if not real_gpu:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "emulator"))
    options = ["--search=heuristic", "--requests=20", "--only", "speed", "ranges", "changes"]
    monkeypatch.setattr(sys, "argv", ["encoders", f"--graphs={tmp_path}", *options])
    assert encoders.main() == 1  # no engine beats a peer that takes no time
    report = capsys.readouterr().out
    assert "MISSED: bert at batch 1 takes" in report
    for claim in ("its spellings take", "one engine is at most", "99th percentile", "the heap by"):
        assert claim in report


def test_layers_that_differ_only_in_their_scales_share_kernels(gpu):
    def kernel_count(layers):
        g = Graph(opset=23)
        x = norm(g, g.input("x", [BATCH, TOKENS, WIDTH]))
        for _ in range(layers):
            x = norm(g, g.Add(perceptron(g, x), x))
        g.output(x)
        options = {"precision": "fp8", "samples": [g.feeds()], "search": "heuristic", "no_guard": True}
        return tensorkiln.build(g.bytes(), device=gpu, **options).describe()["kernel_count"]

    assert kernel_count(4) == kernel_count(2)
