"""Group and instance normalisation of channels-last images, as exporters spell them, on awkward sizes."""

import logging
import re

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, reference


def image(g, shape, offset=0.0):
    """Channels-last, because it comes from a convolution."""
    x = g.conv(g.input("x", [shape[0], 8, *shape[2:]]), 8, shape[1], [1] * (len(shape) - 2))
    return g.Add(x, offset) if offset else x


def finish(g, y, shape):
    g.output(g.conv(y, shape[1], 8, [1] * (len(shape) - 2)))


def per_channel(g, shape, **options):
    return g.weight(shape[1], *[1] * (len(shape) - 2), scale=0.3, **options)


def torch_norm(g, x, shape, groups):
    ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    y = g.Reshape(g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), ones, zeros), g.Shape(x))
    return g.Add(g.Mul(y, per_channel(g, shape, mean=1)), per_channel(g, shape))


def as_torch(shape, groups, offset=0.0):
    return lambda g: finish(g, g.Relu(torch_norm(g, image(g, shape, offset), shape, groups)), shape)


def as_operator(g, shape=(2, 48, 7, 9)):
    y = g.GroupNormalization(image(g, shape), g.weight(48), g.weight(48), num_groups=4)
    finish(g, g.Mul(y, g.Sigmoid(y)), shape)


def instances(shape):
    def make(g):
        x = image(g, shape)
        finish(g, g.Add(g.InstanceNormalization(x, g.weight(shape[1]), g.weight(shape[1])), x), shape)

    return make


def conditioned(g, shape=(2, 40, 6, 11)):
    """A term for each image and channel before it, and a factor after it."""
    step = g.input("step", [2, 80, 1, 1])
    before, after = g.Split(step, [40, 40], axis=1, outputs=2)
    y = torch_norm(g, g.Add(g.MaxPool(image(g, shape), kernel_shape=[1, 2]), before), shape, 4)
    finish(g, g.Mul(y, g.Add(after, 1.0)), shape)


CASES = {
    "eight_channels_a_group": as_torch((2, 64, 13, 11), 8),
    "three_channels_a_group": as_torch((1, 24, 19, 33), 8),
    "one_group": as_torch((3, 20, 2, 3), 1),
    "one_axis": as_torch((2, 32, 301), 16),
    "operator": as_operator,
    "instances": instances((2, 40, 17, 9)),
    "odd_instances": instances((1, 7, 30, 31)),
    "conditioned": conditioned,
}
QUICK = {"three_channels_a_group"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in CASES]
)
def test_normalisations(gpu, caplog, name):
    """The tuner holds both kinds of tactic against the general kernels, whichever then wins."""
    g = Graph(opset=21)
    CASES[name](g)
    options = {
        "search": "exhaustive",
        "tactic_filter": "groups*by 128 threads*",
        "no_guard": True,
        "no_cache": True,
    }
    with caplog.at_level(logging.DEBUG):
        engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", **options)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert re.search("groups .* whole", caplog.text)
    assert re.search("groups .* chunks", caplog.text)
    assert_close(engine.run(g.feeds()), reference(g, g.feeds()), tolerance=3e-3)


@pytest.mark.slow
def test_a_mean_far_larger_than_the_deviation(gpu):
    g, plain = Graph(), Graph()
    as_torch((1, 16, 40, 50), 4, offset=1000.0)(g)
    as_torch((1, 16, 40, 50), 4)(plain)
    (expected,) = reference(plain, g.feeds()).values()
    for kind in ("whole", "chunks"):
        engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic", tactic_filter=f"groups*{kind}")
        assert any(step["tactic"].endswith(kind) for step in engine.describe()["buckets"][0]["steps"])
        assert_close(engine.run(g.feeds()), {g.outputs[0]: expected}, tolerance=1e-3)


@pytest.mark.slow
def test_open_sizes(gpu):
    g = Graph()
    as_torch((2, 32, "h", 40), 4)(g)
    for kind in ("whole", "chunks"):
        options = {"search": "heuristic", "no_guard": True, "tactic_filter": f"groups*{kind}"}
        shapes = {"x": ([2, 8, 17, 40], [2, 8, 20, 40], [2, 8, 32, 40])}
        engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", shapes=shapes, **options)
        assert any(step["tactic"].endswith(kind) for step in engine.describe()["buckets"][0]["steps"])
        for h in (17, 31):
            assert_close(engine.run(g.feeds(h=h)), reference(g, g.feeds(h=h)), tolerance=3e-3)


@pytest.mark.parametrize("shape", [(1, 512, 15999), (4, 64, 256, 256)])
def test_estimates_count_that_general_kernels_read_a_large_image_in_each_pass(shape, kiln, tmp_path):
    g = Graph()
    instances(shape)(g)
    flags = "--target=sm_90", "--precision=fp16", "--no-guard"
    assert re.search("groups .* chunks", kiln("inspect", g.save(tmp_path / "norm.onnx"), *flags).stdout)
