"""Reductions that are large enough for plans of their own: wide strips, clusters and joint passes."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, reference

slow = pytest.mark.slow


def mean(*axes):
    return lambda g, x: g.ReduceMean(x, list(axes))


def softmax(axis):
    return lambda g, x: g.Softmax(x, axis=axis)


def layer_norm(g, x):
    return g.LayerNormalization(x, g.weight(40000), g.weight(40000))


def instance_norm(g, x):
    return g.InstanceNormalization(x, [1.0], [0.0])


def graph_of(function, shape, dtype=np.float32):
    g = Graph(18)
    g.output(function(g, g.input("x", shape, dtype)), "y")
    return g


def build(g, gpu, tactic, **options):
    engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic", **options)
    assert tactic in engine.describe()["buckets"][-1]["steps"][0]["tactic"]
    return engine


def case(name, function, shape, tactic, dtype=np.float32, marks=slow):
    return pytest.param(function, shape, dtype, tactic, id=name, marks=marks)


CASES = [
    case("whole rows", mean(1), [12, 1000, 96], "21 threads each, 24 abreast, split", marks=()),
    case("strips", mean(0), [1100, 1000], "32 abreast, split"),
    case("unaligned strips", mean(0), [6000, 1001], "256 abreast, split", np.float16),
    case("ranked strips", lambda g, x: g.ArgMax(g.Floor(x), axis=0), [1100, 1000], "32 abreast, split"),
    case("short rows", mean(1), [40000, 49], "8 threads each"),
    case("short softmax", softmax(1), [20000, 21], "8 threads each"),
    case("pairs of rows", softmax(1), [20002, 21], "tiles of 2, 8 threads each", np.float16),
    case("pairs of means", mean(1), [600002, 3], "tiles of 2, 1 thread each", np.float16),
    case("odd rows", softmax(1), [6, 50257], "clusters of 7", marks=()),
    case("rows of halves", softmax(1), [18, 128256], "clusters of 8", np.float16),
    case("rows in the cache", softmax(1), [9, 262144], "clusters of 8", np.float16),
    case("rows of doubles", softmax(1), [20, 30000], "clusters of", np.float64),
    case("wide norm", layer_norm, [28, 40000], "clusters of 5"),
    case("columns", softmax(1), [2, 1000, 560], "clusters of 4", marks=()),
    case("columns of halves", softmax(1), [1, 150, 15000], "clusters of 3", np.float16),
    case("three columns", softmax(1), [140, 2000, 3], "tiles of 3"),
    case("odd columns", softmax(1), [12, 150, 999], "128 abreast, clusters of 2"),
    case("long columns", softmax(0), [40000, 64], "16 abreast, split"),
    case("logarithms", lambda g, x: g.LogSoftmax(x, axis=0), [20000, 60], "15 abreast, split"),
]


@pytest.mark.parametrize(("function", "shape", "dtype", "tactic"), CASES)
def test_matches_the_reference(function, shape, dtype, tactic, gpu):
    g = graph_of(function, shape, dtype)
    feeds = g.feeds()
    assert_close(build(g, gpu, tactic).run(feeds), reference(g, feeds), 1e-3 if dtype == np.float16 else 2e-5)


@pytest.mark.parametrize("length", [5000, pytest.param(70001, marks=slow)])
def test_one_pass_finds_a_softmax_of_infinities(length, gpu):
    x = np.random.default_rng(0).standard_normal((length, 8), np.float32) * 30
    x[:-1, 0] = x[1:, 1] = x[:, 2] = -np.inf
    x[77, 3], x[78, 4], x[:, 5] = np.inf, np.nan, np.finfo(np.float32).min
    y = build(graph_of(softmax(0), x.shape), gpu, "split").run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(0), dtype=np.float64)
    np.testing.assert_allclose(y, powers / powers.sum(0), rtol=2e-5, atol=1e-30)


def test_one_pass_finds_a_small_variance_about_a_large_mean(gpu):
    x = np.random.default_rng(0).standard_normal((2, 300001), np.float32) + np.float32([[1000], [0]])
    g = graph_of(lambda g, x: g.LayerNormalization(x, np.ones(300001, np.float32)), x.shape)
    wide = x.astype(np.float64)
    right = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    y = build(g, gpu, "reduce").run({"x": x})["y"]
    np.testing.assert_allclose(y, right, atol=4 * np.spacing(np.float32(1000)))


@slow
def test_a_cluster_takes_open_sizes(gpu):
    g = graph_of(softmax(1), ["rows", "length"])
    engine = build(g, gpu, "clusters", shapes={"x": ([97, 32769], [100, 50000], [100, 60000])})
    for rows, length in (97, 32769), (99, 49999), (100, 60000):
        feeds = g.feeds(rows=rows, length=length)
        assert_close(engine.run(feeds), reference(g, feeds), 2e-5)


@pytest.mark.parametrize(("target", "clusters"), [("sm_75", False), ("sm_80", False), ("sm_90", True)])
def test_only_hopper_gets_clusters(target, clusters, kiln, tmp_path):
    model = graph_of(softmax(1), [2048, 32000]).save(tmp_path / "rows.onnx")
    assert ("clusters" in kiln("inspect", model, f"--target={target}").stdout) == clusters


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [[65536, 1024], [524288, 128], [8, 65536, 128]])
def test_sums_down_large_columns_read_long_runs(shape, dtype, kiln, tmp_path):
    size = np.dtype(dtype).itemsize
    report = kiln(
        "inspect", graph_of(mean(-2), shape, dtype).save(tmp_path / "columns.onnx"), "--target=sm_90"
    )
    assert f"{min(shape[-1] * size, 512) // 16} abreast, split" in report.stdout


def test_squares_about_a_finite_centre_stay_infinite(gpu):
    x = np.ones((1, 1_000_000), np.float32)
    x[0, 5] = np.inf

    def spread(g, x):
        gap = g.Sub(x, g.Clip(g.ReduceMean(x, [1]), -1.0, 1.0))
        return g.ReduceSum(g.Mul(gap, gap), [1])

    assert build(graph_of(spread, x.shape), gpu, "reduce").run({"x": x})["y"] == np.inf


@pytest.mark.parametrize("length", [2**22, "n"])
@pytest.mark.parametrize("function", [softmax(2), instance_norm], ids=["softmax", "norm"])
def test_rows_past_the_chip_are_read_twice(function, length, gpu):
    shapes = {"x": ([1, 1, 2**22 - 9], [1, 1, 2**22], [1, 1, 2**22])} if length == "n" else None
    engine = build(graph_of(function, [1, 1, length]), gpu, "split", shapes=shapes)
    assert len(engine.describe()["buckets"][-1]["steps"]) == 2


def test_a_softmax_down_few_long_columns_has_a_block_for_most_multiprocessors(kiln, tmp_path):
    model = graph_of(softmax(0), [16000, 512], np.float16).save(tmp_path / "columns.onnx")
    assert "64 abreast, split 64 ways" in kiln("inspect", model, "--target=sm_90").stdout
