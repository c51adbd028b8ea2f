"""Every Hopper family and kind of tactic on small, awkward sizes.

An exhaustive search checks each tactic against the general kernels and logs it; the engine it ends with is
checked against the CPU device.
"""

import logging
import re

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close


def conv(g, x, channels, filters, kernel=1, stride=1, **attributes):
    attributes.setdefault("pads", [kernel // 2] * 4)
    return g.conv(x, channels, filters, kernel, strides=[stride] * 2, **attributes)


def lead_in(g, shape):
    """A channels-last FP16 tensor that is no port, made by one cheap kernel."""
    return g.MaxPool(g.input("x", shape), kernel_shape=[1] * (len(shape) - 2))


def lead_out(g, y, rank=4):
    g.output(g.AveragePool(y, kernel_shape=[1] * (rank - 3) + [2]))


def layer(shape, filters, kernel=1, stride=1, **attributes):
    def make(g):
        lead_out(g, g.Relu(conv(g, lead_in(g, shape), shape[1], filters, kernel, stride, **attributes)))

    return make


def residual(g):
    x = lead_in(g, [2, 128, 9, 15])
    y = g.Add(conv(g, x, 128, 128), x)
    lead_out(g, g.PRelu(y, g.weight(128, 1, 1)))


def patches(g):
    x = lead_in(g, [2, 96, 17, 19])
    lead_out(g, g.Add(g.LeakyRelu(conv(g, x, 96, 96, 3)), x))


def shortcut(g):
    x = lead_in(g, [3, 64, 9, 10])
    y = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    lead_out(g, g.Relu(g.Add(conv(g, y, 64, 64, 3), conv(g, x, 64, 64, 1, 2))))


def to_the_port(g):
    """Odd columns in FP32 and NCHW, scaled image by image."""
    y = conv(g, lead_in(g, [2, 24, 5, 7]), 24, 19, 3)
    g.output(g.Mul(g.Mul(y, g.Sigmoid(y)), g.input("scale", [2, 19, 1, 1])))


def one_row(g):
    g.output(g.linear(g.input("x", [1, 520]), 520, 50))


def one_dimension(g):
    lead_out(g, g.conv(lead_in(g, [2, 32, 70]), 32, 48, [5], pads=[4, 0], dilations=[2]), rank=3)


def into_a_concat(g):
    x = lead_in(g, [1, 32, 9, 9])
    a, b = g.Split(x, axis=1, outputs=2)
    lead_out(g, g.Concat(conv(g, a, 16, 24), conv(g, b, 16, 40, 3), axis=1))


def stem(shape, filters, kernel, stride, pool=None, **attributes):
    def make(g):
        x = g.Mul(g.input("x", shape), g.weight(shape[1], 1, 1))
        y = g.LeakyRelu(conv(g, x, shape[1], filters, kernel, stride, **attributes))
        lead_out(g, g.MaxPool(y, **pool) if pool else y)

    return make


def bottleneck(width, projection):
    def make(g):
        x = lead_in(g, [2, width if projection else 128, 10 + 9 * projection, 11 + 10 * projection])
        y = g.MaxPool(g.input("y", [2, width, 10, 11]), kernel_shape=[1, 1])
        y = conv(g, g.Relu(conv(g, y, width, width, 3)), width, 128)
        y = g.Relu(g.Add(y, conv(g, x, width, 128, 1, 2) if projection else x))
        lead_out(g, g.Relu(conv(g, y, 128, width)))
        lead_out(g, y)

    return make


def perceptron(g):
    """The wide tensor stays on the chip, and the last product has the residual."""
    x = lead_in(g, [1, 96, 13, 13])
    y = conv(g, x, 96, 192)
    lead_out(g, g.Add(conv(g, g.Mul(y, g.Sigmoid(y)), 192, 96), x))


OVERLAPPING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
CASES = {
    "pointwise": (layer([3, 256, 7, 13], 256), ["multicast", "split 2", "128x256", "192x128"]),
    "3x3": (layer([2, 128, 5, 7], 64, 3), ["split 8", "64x16", "patch"]),
    "strided": (layer([2, 96, 19, 17], 96, 3, 2), ["128x96"]),
    "dilated_asymmetric": (layer([1, 16, 20, 21], 40, 3, dilations=[2, 3], pads=[0, 3, 1, 2]), ["128x48"]),
    "odd_channels": (layer([2, 61, 9, 8], 27, 3), ["direct", "128x32"]),
    "patches": (patches, ["patch 2x8", "by 2x1", "by 1x2", "kept"]),
    "residual": (residual, ["direct", "128x128"]),
    "shortcut": (shortcut, ["wgmma .* for Conv\\d+, Conv"]),
    "to_the_port": (to_the_port, ["direct"]),
    "one_row": (one_row, ["split 4"]),
    "one_dimension": (one_dimension, ["wgmma"]),
    "into_a_concat": (into_a_concat, ["wgmma"]),
    "stem_pooled": (stem([2, 3, 37, 75], 24, 7, 2, OVERLAPPING), ["stem .*MaxPool"]),
    "stem_grey": (stem([1, 1, 11, 70], 72, 3, 1, {"kernel_shape": [2, 2], "strides": [2, 2]}), ["stem .*MaxPool"]),
    "stem_patches": (stem([2, 3, 20, 24], 16, 4, 4, pads=[0] * 4), ["stem"]),
    "bottleneck": (bottleneck(64, False), ["chain 64 rows", "chain 192 rows.*multicast"]),
    "bottleneck_projected": (bottleneck(32, True), ["chain 128 rows"]),
    "perceptron": (perceptron, ["chain"]),
}
QUICK = {"3x3", "odd_channels", "residual", "to_the_port", "stem_patches", "perceptron"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_every_tactic(name, gpu, caplog, monkeypatch):
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", "4")
    make, kinds = CASES[name]
    g = Graph()
    make(g)
    feeds = g.feeds()
    with caplog.at_level(logging.DEBUG):
        engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", search="exhaustive", no_cache=True)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    for kind in kinds:
        assert re.search(kind, caplog.text), f"no tactic like {kind!r} was tried"
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds)
    assert_close(engine.run(feeds), expected, tolerance=3e-3)
    assert all(np.array_equal(a, b) for a, b in zip(engine.run(feeds).values(), engine.run(feeds).values(), strict=True))
