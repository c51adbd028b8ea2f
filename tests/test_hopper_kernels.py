"""Every Hopper family and kind of tactic on small, awkward sizes.

An exhaustive search checks each tactic against the general kernels and logs it; the engine it ends with is
checked against the CPU device.
"""

import fnmatch
import logging
import re

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, reference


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


def long_groups(g):
    """Tiles hold whole groups, and the last tap lies as far from the first as tensor maps allow."""
    x = lead_in(g, [1, 96, 60])
    lead_out(g, g.conv(x, 96, 96, [18], group=2, dilations=[15], pads=[112, 143]), rank=3)


def residual(g):
    x = lead_in(g, [2, 128, 9, 13])
    y = g.Add(conv(g, x, 128, 128), x)
    lead_out(g, g.PRelu(y, g.weight(128, 1, 1)))


def patches(g):
    x = lead_in(g, [2, 96, 17, 19])
    lead_out(g, g.Add(g.LeakyRelu(conv(g, x, 96, 96, 3)), x))


def few_channels(g):
    x = lead_in(g, [2, 16, 39, 11])
    lead_out(g, g.Add(conv(g, g.Concat(*[x] * 5, axis=1), 80, 16, 3), x))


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


def beside_an_earlier_part(g):
    """A tensor store would run on to channel 32."""
    x = lead_in(g, [2, 32, 17, 19])
    earlier = g.MaxPool(g.Slice(x, [0], [5], [1]), kernel_shape=[1, 1])
    lead_out(g, earlier)
    lead_out(g, conv(g, g.Concat(conv(g, x, 32, 27, 3), earlier, axis=1), 32, 16))


def joined_with_a_slice(g):
    a, b = g.Split(g.Relu(conv(g, lead_in(g, [1, 32, 9, 9]), 32, 64)), axis=1, outputs=2)
    lead_out(g, conv(g, g.Concat(a, g.Relu(conv(g, b, 32, 32, 3)), axis=1), 64, 64))


def upsampled(g):
    y = g.Relu(conv(g, lead_in(g, [2, 32, 7, 9]), 32, 32, 3))
    y = g.ConvTranspose(y, g.weight(32, 16, 2, 2, scale=0.2), g.weight(16), strides=[2, 2])
    lead_out(g, conv(g, y, 16, 16))


def repeated(g):
    y = g.Relu(conv(g, lead_in(g, [2, 32, 7, 9]), 32, 40, 3))
    scales = np.float32([1, 1, 3, 2])
    y = g.Resize(y, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    lead_out(g, conv(g, y, 40, 16, 3, 2))


def shuffled(g):
    g.output(g.DepthToSpace(conv(g, lead_in(g, [2, 16, 9, 11]), 16, 12, 3), blocksize=2, mode="CRD"))


def pooled(g):
    y = g.Relu(conv(g, lead_in(g, [3, 16, 11, 13]), 16, 24, 3))
    lead_out(g, g.MaxPool(y, **APART))
    lead_out(g, y)


def with_a_head(channels, classes):
    def make(g):
        y = g.Relu(conv(g, lead_in(g, [2, 16, 19, 13]), 16, channels, 3))
        g.output(g.Sigmoid(conv(g, y, channels, classes)))

    return make


def stem(shape, filters, kernel, stride, pool=None, **attributes):
    def make(g):
        x = g.Mul(g.input("x", shape), g.weight(shape[1], 1, 1))
        y = g.LeakyRelu(conv(g, x, shape[1], filters, kernel, stride, **attributes))
        lead_out(g, g.MaxPool(y, **pool) if pool else y)

    return make


def after_a_stem(shape, first, second, pool=None):
    """Two convolutions, by their arguments. Outside the image, the first would not give zeros."""

    def make(g):
        x = g.Mul(g.input("x", shape), g.weight(shape[1], 1, 1))
        y = g.Sigmoid(conv(g, x, shape[1], **{"kernel": 3} | first))
        y = g.LeakyRelu(conv(g, y, first["filters"], **{"kernel": 3} | second))
        if pool:
            lead_out(g, g.MaxPool(y, **pool))
        lead_out(g, y)

    return make


def stem_between_residuals(g):
    """The input is already channels-last, and both epilogues load by position."""
    x = lead_in(g, [2, 4, 13, 19])
    other = g.Relu(conv(g, x, 4, 32))
    lead_out(g, other)
    y = g.Mul(conv(g, x, 4, 32, 3), g.input("mask", [2, 1, 13, 19]))
    lead_out(g, g.Add(conv(g, y, 32, 32, 3), other))


def stem_before_a_head(g):
    y = g.Relu(conv(g, g.Relu(conv(g, g.input("x", [1, 2, 14, 21]), 2, 16, 5)), 16, 16, 3))
    g.output(conv(g, y, 16, 3))


def bottleneck(width, projection):
    def make(g):
        x = lead_in(g, [2, width if projection else 128, 10 + 9 * projection, 11 + 10 * projection])
        y = g.Slice(g.MaxPool(x, kernel_shape=[1, 1], strides=[1 + projection] * 2), [0], [width], [1])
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
APART = {"kernel_shape": [2, 2], "strides": [2, 2]}
# Each case with the tactics that it is there for. The slow run tries all the others too.
CASES = {
    "pointwise": (layer([3, 256, 7, 13], 256), ["wgmma 128x256*multicast", "wgmma 192x128*"]),
    "3x3": (layer([2, 128, 3, 7], 64, 3), ["wgmma 64x64*split 8*", "wgmma 64x16*resident, direct"]),
    "strided": (layer([2, 96, 19, 17], 96, 3, 2), ["wgmma 256x96*"]),
    "dilated_asymmetric": (
        layer([1, 16, 20, 21], 40, 3, dilations=[2, 3], pads=[0, 3, 1, 2]),
        ["wgmma 128x64/1*", "patch 1x8x10 by 1x1*"],
    ),
    "wide_groups": (
        layer([2, 120, 6, 7], 135, 3, group=5),
        ["wgmma 64x64*2 resident", "patch 1x8x6 by 2x1*"],
    ),
    "multiplied_channels": (layer([1, 52, 6, 7], 156, 1, group=52), ["wgmma 64x64*2 resident"]),
    "long_groups": (
        long_groups,
        ["wgmma 64x48*split 2*", "wgmma 256x48*"],
    ),
    "grouped": (layer([2, 80, 9, 8], 80, 3, group=10), ["wgmma 64x64*2 resident", "patch 1x8x10 by 2x1*"]),
    "odd_channels": (layer([2, 61, 9, 8], 27, 3), ["wgmma 64x32*split 2*", "wgmma 128x32/1*"]),
    "few_filters": (layer([1, 96, 8, 12], 20, 3), ["patch 1x8x8 by 1x1, 27 stages kept, 2 resident"]),
    "patches": (patches, ["patch 2x8x6 by 2x1*", "patch 1x8x10 by 1x2*"]),
    "residual": (residual, ["wgmma 128x32/2*direct", "wgmma 128x64/1*2 resident"]),
    "shortcut": (shortcut, ["wgmma 64x64*2 resident for *Conv*Conv"]),
    "to_the_port": (to_the_port, ["wgmma 64x32*split 2*"]),
    "one_row": (one_row, ["wgmma 64x64*split 4*"]),
    "one_dimension": (one_dimension, ["wgmma 128x64/1*"]),
    "into_a_concat": (into_a_concat, ["wgmma 128x16*"]),
    "beside_an_earlier_part": (beside_an_earlier_part, ["patch 1x8x10 by 1x1*"]),
    "joined_with_a_slice": (joined_with_a_slice, ["chain 64 rows*2 resident"]),
    "upsampled": (upsampled, ["chain 64 rows*2 resident", "wgmma 128x32/1*"]),
    "repeated": (repeated, ["wgmma 128x64/1* for *Resize"]),
    "shuffled": (shuffled, ["patch 1x8x10 by 1x1* for *DepthToSpace", "patch 1x8x16 by 2x1*stacked"]),
    "pooled": (pooled, ["patch 1x8x6 by 2x1* for *MaxPool", "patch 1x8x12 by 1x1*stacked for *MaxPool"]),
    "few_channels": (few_channels, ["patch 2x8x24 by 1x1*stacked", "patch 1x8x20 by 2x1*stacked"]),
    "stem_pooled": (stem([2, 3, 37, 75], 24, 7, 2, OVERLAPPING), ["stem 4x19* for *MaxPool"]),
    "stem_grey": (stem([1, 1, 11, 70], 72, 3, 1, APART), ["stem 2x12* for *MaxPool"]),
    "stem_patches": (stem([2, 3, 20, 24], 16, 4, 4, pads=[0] * 4), ["stem 4x6*stacked"]),
    "stem_of_24": (stem([2, 3, 21, 37], 24, 3, 2), ["stem 4x19*stacked"]),
    "stem_of_40": (stem([1, 3, 5, 37], 40, 3, 1), ["stem 2x19*resident"]),
    "stem_in_patch": (
        after_a_stem([3, 3, 45, 29], {"filters": 32}, {"filters": 32}, APART),
        ["patch 1x8x16 by 3x1*stacked, with stem for *MaxPool", "patch 1x8x24 by 2x1*resident, with stem"],
    ),
    "stem_in_strided_patch": (
        after_a_stem([3, 3, 75, 53], {"filters": 32}, {"filters": 56, "stride": 2}),
        ["patch 1x8x14 by 3x1*with stem", "patch 1x8x6 by 4x1*with stem"],
    ),
    "strided_stem_in_patch": (
        after_a_stem(
            [2, 3, 41, 70], {"filters": 16, "stride": 2}, {"filters": 32, "stride": 2, "pads": [0, 0, 1, 1]}
        ),
        ["patch 1x8x4 by 2x1*with stem"],
    ),
    "wide_stem_in_patch": (
        after_a_stem(
            [2, 1, 17, 22], {"filters": 64, "pads": [0, 2, 0, 1]}, {"filters": 40, "dilations": [2, 1]}
        ),
        ["patch 1x8x8 by 2x1*with stem"],
    ),
    "stem_between_residuals": (stem_between_residuals, ["patch 1x8x16 by 3x1*stacked, with stem"]),
    "stem_before_a_head": (stem_before_a_head, ["patch 1x8x16 by 2x1*with stem for *Conv*Conv*Conv"]),
    "two_classes": (with_a_head(32, 2), ["patch 1x8x20 by 2x1*stacked for *Conv*Conv"]),
    "many_classes": (with_a_head(48, 21), ["patch 2x8x10 by 2x1* for *Conv*Conv"]),
    "bottleneck": (bottleneck(64, False), ["chain 64 rows*2 resident for *Conv*Conv*Conv"]),
    "bottleneck_projected": (bottleneck(32, True), ["chain 128 rows*3 slots* for *Conv*Conv*Conv*Conv"]),
    "perceptron": (perceptron, ["chain 192 rows*"]),
}


def bottleneck_of_bytes(g):
    """Wide enough for two chunks of 128 bytes."""
    x = g.Relu(conv(g, lead_in(g, [2, 32, 10, 11]), 32, 256))
    y = g.Relu(conv(g, g.Relu(conv(g, x, 256, 64)), 64, 64, 3))
    y = g.Relu(g.Add(conv(g, y, 64, 256), x))
    lead_out(g, conv(g, g.Relu(conv(g, y, 256, 32)), 32, 32, 3))
    lead_out(g, conv(g, y, 256, 16))


def between_layers(make_middle, channels, filters, size=(2, 9, 11)):
    """Under 8 bits, only a tensor between two products is stored as bytes."""

    def make(g):
        x = conv(g, lead_in(g, [size[0], 32, *size[1:]]), 32, channels)
        lead_out(g, conv(g, make_middle(g, x), filters, 32))

    return make


BYTE_CASES = {
    "bottleneck": (bottleneck_of_bytes, ["chain 128 rows*3 slots* for *Conv*Conv*Conv"]),
    "signed_residual": (
        between_layers(lambda g, x: g.Add(g.LeakyRelu(conv(g, x, 96, 96, 3)), x), 96, 96, (2, 17, 19)),
        ["patch 1x8x12 by 1x2*", "wgmma 256x96*"],
    ),
    "deep_and_odd": (
        between_layers(lambda g, x: g.Relu(conv(g, g.Relu(x), 250, 43, 3)), 250, 43, (1, 5, 7)),
        ["wgmma 64x16*resident, direct", "wgmma 128x32/2*split 2*"],
    ),
    "pooled": (
        between_layers(lambda g, x: g.MaxPool(g.Relu(conv(g, g.Relu(x), 32, 32, 3)), **APART), 32, 32),
        ["patch 1x8x12 by 1x1* for *MaxPool", "patch 1x8x16 by 1x1*stacked for *MaxPool"],
    ),
    "stem": (
        lambda g: lead_out(
            g,
            conv(
                g,
                g.MaxPool(g.Relu(conv(g, g.input("x", [2, 3, 37, 75]), 3, 32, 7, 2)), **OVERLAPPING),
                32,
                32,
                3,
            ),
        ),
        ["stem 4x19* for *MaxPool"],
    ),
}
SPLIT_CASES = {
    "pointwise": (CASES["pointwise"][0], ["wgmma 128x128/2*", "wgmma 192x64*"]),
    **{name: CASES[name] for name in ["3x3", "shortcut", "to_the_port", "one_row"]},
    "odd_channels": (CASES["odd_channels"][0], ["wgmma 64x32*split 2*", "wgmma 128x32/2*1 resident"]),
    "residual": (residual, ["wgmma 64x64/1*resident, direct", "wgmma 64x64/1*2 resident"]),
}
LISTS = {
    "fp16": CASES,
    "bf16": {
        name: CASES[name]
        for name in [
            "patches",
            "pooled",
            "stem_pooled",
            "bottleneck",
            "residual",
            "two_classes",
            "stem_in_patch",
        ]
    },
    "tf32": {
        name: CASES[name]
        for name in ["grouped", "shuffled", "bottleneck", "residual", "strided", "stem_of_24"]
    },
    "fp32": SPLIT_CASES,
    "int8": BYTE_CASES,
    "fp8": BYTE_CASES,
}
# Of the largest result: a few roundings of the type.
TOLERANCES = {"fp16": 3e-3, "bf16": 2.4e-2, "tf32": 3e-3, "fp32": 3e-6, "int8": 4e-2, "fp8": 1.5e-1}
EACH_CASE = [(precision, name) for precision, cases in LISTS.items() for name in cases]


def check(precision, case, gpu, caplog, monkeypatch, everything=False):
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", "4")  # so that blocks take several tiles
    monkeypatch.setenv("KILN_EMULATOR_SLOWDOWN", "1000")  # so that the tuner repeats little
    make, kinds = case
    g = Graph()
    make(g)
    feeds = g.feeds()
    names = "|".join(kind.split(" for ")[0] for kind in kinds)
    options = {"search": "exhaustive", "tactic_filter": "*" if everything else f"@({names})"}
    if precision in ("int8", "fp8"):
        options |= {"samples": [feeds], "calibration": "minmax"}
    with caplog.at_level(logging.DEBUG):
        engine = tensorkiln.build(
            g.bytes(), device=gpu, precision=precision, no_cache=True, no_guard=True, **options
        )
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    tried = re.findall(r"us \(guess[^)]*\) (.*)", caplog.text)
    assert [
        kind for kind in kinds if not fnmatch.filter(tried, kind + ("*" if " for " in kind else " for *"))
    ] == []
    result = engine.run(feeds)
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds)
    assert_close(result, expected, tolerance=TOLERANCES[precision])
    assert_close(engine.run(feeds), result, tolerance=0)


@pytest.mark.parametrize(("precision", "name"), EACH_CASE)
def test_each_kind_of_tactic(precision, name, gpu, caplog, monkeypatch):
    check(precision, LISTS[precision][name], gpu, caplog, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "name"), EACH_CASE)
def test_every_tactic(precision, name, gpu, caplog, monkeypatch):
    check(precision, LISTS[precision][name], gpu, caplog, monkeypatch, everything=True)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_groups_take_tiles_of_bytes_in_turns(precision, gpu, real_gpu, caplog, monkeypatch):
    """That takes more tiles than there are multiprocessors."""
    size = (60 if real_gpu else 2, 17, 19)
    make = between_layers(lambda g, x: g.Add(g.LeakyRelu(conv(g, x, 96, 96)), x), 96, 96, size)
    check(precision, (make, ["wgmma 128x128*in turns"]), gpu, caplog, monkeypatch)


def test_groups_in_turns_share_their_weights(gpu, real_gpu, caplog, monkeypatch):
    """The last cluster has rows for only one of its blocks."""
    size = (100 if real_gpu else 5, 13, 17)
    make = between_layers(lambda g, x: g.Add(conv(g, x, 384, 384), x), 384, 384, size)
    kinds = [f"wgmma 128x{columns}*multicast, in turns" for columns in (128, 192)]
    check("fp16", (make, kinds), gpu, caplog, monkeypatch)


@pytest.mark.parametrize(("multiple", "fetchable"), [(32, True), (512, False)])
def test_padding_that_follows_an_open_size(gpu, multiple, fetchable):
    """A tensor map holds 127 pixels of padding at most, and must do so at every size."""
    g = Graph()
    x = lead_in(g, [1, 32, "h", 40])
    missing = g.Mod(g.Sub([512], g.Shape(x, start=2, end=3)), [multiple])
    lead_out(g, conv(g, g.Pad(x, g.Concat([0] * 6, missing, [0], axis=0)), 32, 16, 3, 2))
    shapes = {"x": [(1, 32, height, 40) for height in (257, 500, 512)]}
    engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", search="heuristic", shapes=shapes)
    steps = engine.describe()["buckets"][0]["steps"]
    assert any(step["tactic"].startswith("wgmma") for step in steps) == fetchable
    feeds = g.feeds(h=257)
    assert_close(engine.run(feeds), reference(g, feeds), tolerance=3e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_stem_in_a_patch_at_open_sizes(gpu, monkeypatch, stride):
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", "4")
    g = Graph()
    after_a_stem([2, 3, "h", "w"], {"filters": 32}, {"filters": 32, "stride": stride})(g)
    shapes = {"x": [(2, 3, 33, 33), (2, 3, 50, 50), (2, 3, 64, 64)]}
    options = {"search": "heuristic", "tactic_filter": "*with stem", "shapes": shapes, "no_guard": True}
    engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", **options)
    assert all("with stem" in bucket["steps"][0]["tactic"] for bucket in engine.describe()["buckets"])
    for height, width in [(33, 64), (64, 35)]:
        feeds = g.feeds(h=height, w=width)
        assert_close(engine.run(feeds), reference(g, feeds), tolerance=3e-3)


@pytest.mark.parametrize("reader", ["none", "later", "taps", "flipped"])
def test_a_result_overwrites_a_residual_that_nothing_else_reads(gpu, monkeypatch, reader):
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", "4")
    g = Graph()
    narrow = lead_in(g, [1, 16, 24, 24])
    x = conv(g, narrow, 16, 64, 3)
    y = conv(g, x, 64, 64, 3) if reader == "taps" else conv(g, g.Neg(narrow), 16, 64, 3)
    y = g.Mul(y, x)
    if reader == "flipped":
        y = g.Add(y, g.Slice(x, [-1], [-100], [2], [-1]))
    if reader == "later":
        y = g.Mul(g.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4), x)
    lead_out(g, y)
    engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", search="heuristic", no_guard=True)
    feeds = g.feeds()
    assert_close(engine.run(feeds), reference(g, feeds), tolerance=3e-3)
    wide_bytes = 64 * 24 * 24 * 2
    assert (engine.describe()["buckets"][0]["scratch_bytes"] < 2 * wide_bytes) == (reader == "none")
