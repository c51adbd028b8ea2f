"""Products treat the ends of FP32's range as plain FP32 arithmetic does."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, reference

LARGEST = np.finfo(np.float32).max


def extreme_factors(rng):
    """Each extreme number has a row or a column of the result to itself."""
    left, right = (rng.uniform(-0.9, 0.9, shape).astype(np.float32) for shape in [(256, 256), (256, 64)])
    extremes = [np.inf, -np.inf, LARGEST, -LARGEST, np.nan]
    for i, number in enumerate(extremes):
        left[i, i] = right[8 + i, i] = number
    left[8] *= np.float32(1e-30)
    return left, right


@pytest.mark.parametrize("family", ["wgmma", "mma", "mma_batched"])
def test_fp32_products(gpu, family):
    g = Graph()
    left, right = extreme_factors(g.rng)
    feeds = {"left": left} | ({"right": right} if family == "mma_batched" else {})
    inputs = {name: g.input(name, array.shape) for name, array in feeds.items()}
    g.output(g.MatMul(inputs["left"], inputs.get("right", right)), "y")
    engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic", tactic_filter=f"{family} *")
    assert [step["tactic"].split()[0] for step in engine.describe()["buckets"][0]["steps"]] == [family]
    with np.errstate(invalid="ignore"):
        terms = left.astype(np.float64)[:, :, None] * right
        expected, bound = terms.sum(1), 1e-6 * np.abs(terms).sum(1)
    actual, finite = engine.run(feeds)["y"], np.isfinite(expected)
    # Where two extreme numbers meet, FP32 may overflow on the way.
    alone = np.ones_like(finite)
    alone[:5, :5] = False
    np.testing.assert_array_equal(actual[alone & ~finite], expected[alone & ~finite])
    assert (np.abs(actual[alone & finite] - expected[alone & finite]) <= bound[alone & finite]).all()


def product_by(gpu, left, right):
    g = Graph()
    g.output(g.MatMul(g.input("x", left.shape), right), "y")
    engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic", tactic_filter="wgmma *")
    assert [step["tactic"].split()[0] for step in engine.describe()["buckets"][0]["steps"]] == ["wgmma"]
    return engine.run({"x": left})["y"]


def test_fp32_products_do_not_shrink(gpu, real_gpu):
    """The emulator rounds to nearest, so it shows what is added against a card's rounding towards zero."""
    rng = np.random.default_rng(0)
    left, right = np.maximum(rng.standard_normal((256, 256), np.float32), 0), rng.standard_normal((256, 128))
    exact = left.astype(np.float64) @ right.astype(np.float32)
    growth = ((product_by(gpu, left, right.astype(np.float32)) - exact) * exact).sum() / (exact**2).sum()
    assert growth == pytest.approx(0 if real_gpu else 8e-8, abs=2e-8)


def test_fp32_products_of_whole_numbers_are_exact(gpu):
    rng = np.random.default_rng(0)
    left, right = rng.integers(-2, 3, (256, 64)), rng.integers(-20_000, 20_000, (64, 128))
    np.testing.assert_array_equal(product_by(gpu, np.float32(left), np.float32(right)), left @ right)


@pytest.mark.parametrize(("op", "number"), [("Div", 0), ("Mul", np.inf)])
def test_an_infinite_factor_after_a_byte_product(op, number):
    g = Graph()
    x = g.DequantizeLinear(g.input("x", [8, 16], np.int8), 0.0625)
    weights = g.DequantizeLinear(g.rng.integers(-99, 99, (16, 4)).astype(np.int8), 0.0625)
    g.output(g.node(op, g.Add(g.MatMul(x, weights), 0.3), np.float32([number, 1, 2, 3])))
    assert_close(tensorkiln.build(g.bytes(), device="cpu").run(g.feeds()), reference(g, g.feeds()))
