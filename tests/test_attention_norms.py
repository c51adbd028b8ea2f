"""Normalisations that the product after them takes in, against the general kernels and the CPU device."""

import logging

import pytest
import tensorkiln
from support import Graph, assert_close

CHANNELS = 120


def layer_norm(g, x):
    return g.LayerNormalization(x, g.weight(CHANNELS, scale=0.3, mean=1), g.weight(CHANNELS, scale=0.3))


def spelled_out(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 0.25))
    return g.Mul(g.weight(CHANNELS, mean=1), g.Div(centred, deviation))


def rms_norm(g, x):
    return g.RMSNormalization(x, g.weight(CHANNELS, scale=0.3, mean=1))


def block(norm, adds_normalised):
    """A transformer's perceptron, on rows whose mean is well above their deviation."""
    g = Graph(opset=23)
    x = g.Add(
        g.MatMul(g.input("x", [7, 37, 16]), g.weight(16, CHANNELS, scale=0.25)), g.weight(CHANNELS, mean=3)
    )
    y = norm(g, x)
    wide = g.Gelu(g.Add(g.MatMul(y, g.weight(CHANNELS, 384, scale=0.1)), g.weight(384)))
    g.output(g.Add(g.MatMul(wide, g.weight(384, CHANNELS, scale=0.1)), y if adds_normalised else x))
    return g


# Few multiprocessors make blocks take several tiles; many let each have one.
CASES = {
    "before": (layer_norm, False, 4, ["192x192*", "128x192*in turns, "]),
    "after": (layer_norm, True, 4, ["128x96/1*", "128x128*in turns, "]),
    "spelled_out": (spelled_out, False, 12, ["64x96*direct*"]),
    "rms": (rms_norm, True, 12, ["128x48/2*direct*"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_takes_in_its_normalisation(name, gpu, real_gpu, caplog, monkeypatch):
    norm, adds_normalised, multiprocessors, kinds = CASES[name]
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", str(multiprocessors))
    g = block(norm, adds_normalised)
    feeds = g.feeds()
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds)
    # An exhaustive search warns of any tactic that disagrees with the general kernels.
    searches = [("exhaustive", "*")] if real_gpu else [("heuristic", kind) for kind in kinds]
    for search, kind in searches:
        options = {"search": search, "tactic_filter": f"wgmma {kind}normalising", "no_cache": True}
        engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", **options)
        assert real_gpu or "normalising" in str(engine.describe())
        assert_close(engine.run(feeds), expected, tolerance=3e-3)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("multiprocessors", [1, 2])
def test_groups_take_tiles_in_turn(multiprocessors, gpu, real_gpu, monkeypatch):
    """Three tiles, with a residual: a block has three, or two, or one and an idle group."""
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", str(multiprocessors))
    g = block(layer_norm, adds_normalised=True)
    options = {"search": "heuristic", "tactic_filter": "wgmma 128x128*in turns", "no_cache": True}
    engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", **options)
    assert real_gpu or "in turns" in str(engine.describe())
    feeds = g.feeds()
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds)
    assert_close(engine.run(feeds), expected, tolerance=3e-3)
