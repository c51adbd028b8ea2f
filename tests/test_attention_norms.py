"""Normalisations that the product after them takes in, against the general kernels and the CPU device."""

import fnmatch
import logging
import re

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
        g.MatMul(g.input("x", [3, 47, 16]), g.weight(16, CHANNELS, scale=0.25)), g.weight(CHANNELS, mean=3)
    )
    y = norm(g, x)
    wide = g.Gelu(g.Add(g.MatMul(y, g.weight(CHANNELS, 184, scale=0.1)), g.weight(184)))
    g.output(g.Add(g.MatMul(wide, g.weight(184, CHANNELS, scale=0.1)), y if adds_normalised else x))
    return g


CASES = {
    "before": (layer_norm, False, ["192x192*", "128x96/1*"]),
    "after": (layer_norm, True, ["64x16*", "128x96/1*"]),
    "spelled_out": (spelled_out, False, ["64x96*direct*"]),
    "rms": (rms_norm, True, ["128x32/2*"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_takes_in_its_normalisation(name, gpu, real_gpu, caplog, monkeypatch):
    monkeypatch.setenv("KILN_EMULATOR_MULTIPROCESSORS", "18" if name != "before" else "1")
    norm, adds_normalised, kinds = CASES[name]
    g, kinds = block(norm, adds_normalised), [f"wgmma {kind}normalising" for kind in kinds]
    options = {
        "search": "exhaustive",
        "tactic_filter": "*normalising" if real_gpu else f"@({'|'.join(kinds)})",
    }
    with caplog.at_level(logging.DEBUG):
        engine = tensorkiln.build(g.bytes(), device=gpu, precision="fp16", no_cache=True, **options)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    tried = re.findall(r"us \(guess[^)]*\) (.*) for ", caplog.text)
    assert [kind for kind in kinds if not fnmatch.filter(tried, kind)] == []
    feeds = g.feeds()
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True).run(feeds)
    assert_close(engine.run(feeds), expected, tolerance=3e-3)
