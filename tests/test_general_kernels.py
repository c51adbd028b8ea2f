"""Every general family, and each kind of tactic, on small awkward sizes against the unfused CPU reference.

An exhaustive search checks every tactic against the first, and a failed check is logged as a warning.
"""

import logging

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorkiln
from support import Graph, assert_close

slow = pytest.mark.slow


@pytest.fixture
def check(gpu, caplog, monkeypatch):
    """check(g, feeds...) builds one engine, compares it on all feeds, and returns its steps' tactics."""
    monkeypatch.setenv("KILN_EMULATOR_SLOWDOWN", "1000")  # the tuner then repeats each tactic less often

    def run(g, *all_feeds, tolerance=2e-5, search="exhaustive", **options):
        all_feeds = all_feeds or (g.feeds(),)
        options.setdefault("tactic_filter", "*")  # also those that are guessed to be far behind
        with caplog.at_level(logging.WARNING):
            engine = tensorkiln.build(g.bytes(), device=gpu, search=search, no_cache=True, **options)
        assert not caplog.records
        for feeds in all_feeds:
            reference = tensorkiln.build(g.bytes(), device="cpu", reference=True, examples=feeds)
            assert_close(engine.run(feeds), reference.run(feeds), tolerance)
        return [step["tactic"] for step in engine.describe()["buckets"][0]["steps"]]

    return run


def graph_of(function, *shapes, dtype=np.float32, opset=18):
    g = Graph(opset)
    results = function(g, *(g.input(f"x{k}", shape, dtype) for k, shape in enumerate(shapes)))
    for result in results if isinstance(results, list) else [results]:
        g.output(result)
    return g


def cast(g, x, dtype):
    return g.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def case(name, function, *shapes, marks=()):
    return pytest.param(function, shapes, id=name, marks=marks)


ONE_KERNEL = [
    case("broadcast", lambda g, x, b: g.Tanh(g.Mul(g.Add(x, b), x)), [2, 4, 7, 7], [4, 1, 1]),
    case("odd size", lambda g, x: g.Erf(x), [3, 101], marks=slow),
    case("scalar", lambda g, x: g.Exp(x), [], marks=slow),
    case("transpose", lambda g, x, y: g.Add(g.Transpose(x, perm=[0, 2, 1]), y), [2, 76, 20], [2, 20, 76]),
    case("staged transpose", lambda g, x: g.Neg(g.Transpose(x, perm=[0, 2, 1])), [2, 104, 136]),
    case("odd staged transpose", lambda g, x: g.Transpose(x, perm=[2, 0, 1]), [7, 15, 131], marks=slow),
    case("odd transpose", lambda g, x: g.Transpose(x, perm=[2, 1, 0]), [37, 3, 41], marks=slow),
    case("pixels to planes", lambda g, x: g.Transpose(x, perm=[0, 3, 1, 2]), [2, 6, 10, 3], marks=slow),
    case(
        "pixel shuffle",
        lambda g, x: g.DepthToSpace(g.Relu(x), blocksize=2, mode="CRD"),
        [1, 12, 5, 6],
        marks=slow,
    ),
    case(
        "slice and pad",
        lambda g, x: g.Pad(g.Abs(g.Slice(x, [-2], [0], [1], [-3])), [1, 2, 0, 3], 1.5),
        [5, 23],
    ),
    case("gather", lambda g, x: g.Neg(g.Gather(g.Exp(x), [[4, -1], [0, 2]], axis=0)), [5, 12]),
    case("concat", lambda g, x, y: g.Relu(g.Concat(x, y, x, axis=1)), [3, 8], [3, 5], marks=slow),
    case("softmax of rows", lambda g, x: g.Softmax(g.Mul(x, 3.0)), [5, 197]),
    case("softmax of columns", lambda g, x: g.Softmax(x, axis=1), [2, 21, 12], marks=slow),
    case("layer norm", lambda g, x: g.LayerNormalization(x, g.weight(96), g.weight(96)), [2, 3, 96]),
    case("mean, flattened", lambda g, x: g.Sigmoid(g.ReduceMean(x, [1], keepdims=0)), [2, 49, 40]),
    case("scattered axes", lambda g, x: g.ReduceL2(x, [0, 2]), [3, 5, 7, 2], marks=slow),
    case("first maximum", lambda g, x: g.ArgMax(g.Floor(x), axis=1), [6, 300]),
    case("first minimum of columns", lambda g, x: g.ArgMin(g.Floor(x), axis=0), [70, 8], marks=slow),
    case(
        "max pool", lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), [2, 3, 9, 8]
    ),
    case(
        "wide pool",
        lambda g, x: g.AveragePool(x, kernel_shape=[13, 11], pads=[6, 5] * 2),
        [1, 2, 14, 12],
        marks=slow,
    ),
    case("scan of rows", lambda g, x: g.CumSum(x, np.array(1)), [3, 301]),
    case("scan of columns", lambda g, x: g.CumSum(x, np.array(0)), [37, 11], marks=slow),
]


@pytest.mark.parametrize(("function", "shapes"), ONE_KERNEL)
def test_chain_is_one_kernel(check, function, shapes):
    assert len(check(graph_of(function, *shapes))) == 1


def conv_transpose(channels, filters, kernel, group=1, **attributes):
    return lambda g, x: g.ConvTranspose(
        x, g.weight(channels, filters // group, *kernel), group=group, **attributes
    )


SEVERAL_TACTICS = [
    case(
        "residual",
        lambda g, x, y: g.Relu(g.Add(g.conv(x, 12, 37, 3, pads=[1] * 4), y)),
        [2, 12, 5, 7],
        [2, 37, 5, 7],
    ),
    case(
        "groups",
        lambda g, x: g.conv(x, 6, 40, [3], group=2, dilations=[2], strides=[3]),
        [2, 6, 41],
        marks=slow,
    ),
    case(
        "volume",
        lambda g, x: g.conv(x, 3, 10, [2, 3, 2], pads=[1, 0, 0, 0, 2, 1]),
        [1, 3, 4, 5, 3],
        marks=slow,
    ),
    case("filter as input", lambda g, x, w: g.Conv(x, w), [1, 5, 6, 6], [18, 5, 2, 3], marks=slow),
    case("depthwise", lambda g, x: g.conv(g.conv(x, 8, 8, 3, group=8, pads=[1] * 4), 8, 3, 1), [2, 8, 5, 8]),
    case(
        "wide depthwise",
        lambda g, x: g.Neg(g.conv(x, 12, 24, 7, group=12, pads=[3] * 4)),
        [1, 12, 7, 7],
        marks=slow,
    ),
    case(
        "transposed",
        conv_transpose(6, 20, [3, 4], strides=[2, 3], pads=[1, 0, 0, 2]),
        [2, 6, 4, 3],
        marks=slow,
    ),
    case(
        "dilated transposed",
        conv_transpose(4, 6, [3], group=2, strides=[2], dilations=[2]),
        [1, 4, 9],
        marks=slow,
    ),
    case(
        "depthwise transposed",
        conv_transpose(8, 8, [4, 4], group=8, strides=[2, 2]),
        [1, 8, 3, 3],
        marks=slow,
    ),
    case(
        "batches",
        lambda g, a, b: g.MatMul(a, g.Transpose(b, perm=[0, 1, 3, 2])),
        [2, 3, 35, 19],
        [2, 1, 21, 19],
        marks=slow,
    ),
    case("deep product", lambda g, a, b: g.Gemm(a, b, transA=1), [700, 20], [700, 24], marks=slow),
    case("one pixel", lambda g, x: g.Sigmoid(g.conv(x, 72, 22, 1)), [2, 72, 1, 1], marks=slow),
    case("few filters", lambda g, x: g.conv(g.conv(x, 3, 20, 1), 20, 3, 3), [2, 3, 5, 10], marks=slow),
    case("few rows", lambda g, x: g.Relu(g.linear(x, 130, 20)), [3, 130], marks=slow),
    case("one row", lambda g, x: g.MatMul(x, g.weight(2100, 12)), [1, 2100], marks=slow),
    case("long sum", lambda g, x: g.Sqrt(g.ReduceSumSquare(x)), [40003]),
    case("long softmax", lambda g, x: g.Softmax(x), [2, 70001], marks=slow),
    case("long maximum", lambda g, x: g.ArgMax(g.Floor(x)), [40003], marks=slow),
    case("long columns", lambda g, x: g.Softmax(x, axis=0), [5000, 8], marks=slow),
    case("long scan", lambda g, x: g.CumSum(x, np.array(0)), [20011], marks=slow),
    case("many parts", lambda g, x, y: g.Concat(*[x, y] * 9, axis=1), [2, 3], [2, 4], marks=slow),
    case(
        "short sorts",
        lambda g, x: g.TopK(g.Floor(x), [5], axis=0, largest=0, outputs=2),
        [13, 21],
        marks=slow,
    ),
    case("long sort", lambda g, x: g.TopK(g.Round(g.Mul(x, 50.0)), [2500], outputs=2), [2, 4500]),
    case(
        "empty",
        lambda g, x, y: g.Concat(g.ReduceSum(x, [1]), g.Exp(x), y, axis=1),
        [3, 0],
        [3, 2],
        marks=slow,
    ),
]


@pytest.mark.parametrize(("function", "shapes"), SEVERAL_TACTICS)
def test_every_tactic_agrees(check, function, shapes):
    check(graph_of(function, *shapes))


@pytest.mark.parametrize(
    "reduction", ["add", pytest.param("none", marks=slow), pytest.param("max", marks=slow)]
)
def test_colliding_updates_combine_in_order(check, reduction):
    g = Graph(18)
    data, rows = g.input("data", [10, 12]), g.input("rows", [40, 1], np.int64)
    g.output(g.ScatterND(data, rows, g.input("updates", [40, 12]), reduction=reduction))
    places = g.input("places", [300, 9], np.int64)
    g.output(g.ScatterElements(data, places, g.input("values", [300, 9]), reduction=reduction))
    check(g, tolerance=0)


@pytest.mark.parametrize("limit", [1000, pytest.param(37, marks=slow)])
def test_suppression_over_several_batches_of_boxes(check, limit):
    g = Graph()
    boxes, scores = g.input("boxes", [1, 600, 4]), g.input("scores", [1, 2, 600])
    g.output(g.NonMaxSuppression(boxes, scores, [limit], [0.3], [-1.5]))
    check(g, search="heuristic")


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.uint64])
@slow
def test_products_of_other_types(check, dtype):
    check(graph_of(lambda g, a, b: g.MatMul(a, b), [19, 21], [21, 34], dtype=dtype), tolerance=1e-14)


@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.float8_e4m3fn,
        *(pytest.param(each, marks=slow) for each in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)),
        *(pytest.param(each, marks=slow) for each in (np.int8, np.uint16, np.int64, np.uint64, np.bool_)),
    ],
)
def test_casts_round_and_saturate_as_on_the_cpu(check, dtype):
    ties = np.ldexp(
        np.arange(1, 4097, 16)[:, None] + [0, 1, 15, 1e-9], np.arange(-32, 32).reshape(-1, 1, 1)
    ).ravel()
    values = np.concatenate([ties, -ties, [0, np.inf, -np.inf, np.nan]])
    g = Graph(19)
    x = g.input("x", values.shape, np.float64)
    narrow = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    options = {"saturate": 0} if "float8" in np.dtype(dtype).name else {}
    for source in (x, cast(g, x, np.float32)):
        g.output(cast(g, g.Cast(source, to=narrow, **options), np.float64))
    check(g, {"x": values}, tolerance=0, search="heuristic")


@slow
def test_open_sizes_share_one_engine(check):
    g = Graph(18)
    x = g.conv(g.input("x", ["n", 3, "h", "w"]), 3, 20, 3, strides=[2, 1])
    x = g.MaxPool(g.Relu(x), kernel_shape=[2, 2], pads=[1, 0, 1, 1])
    g.output(g.Softmax(g.Reshape(x, [0, 20, -1])))
    g.output(g.CumSum(g.ReduceMax(x, [1]), np.array(2)))
    shapes = {"x": ([1, 3, 3, 3], [2, 3, 8, 9], [3, 3, 30, 33])}
    sizes = [{"n": 1, "h": 3, "w": 3}, {"n": 2, "h": 17, "w": 8}, {"n": 3, "h": 30, "w": 33}]
    check(g, *(g.feeds(**each) for each in sizes), shapes=shapes, search="heuristic")


@slow
def test_half_precision_stays_close(check):
    g = Graph(20)
    x = g.Gelu(g.conv(g.input("x", [2, 3, 10, 12]), 3, 20, 3))
    x = g.conv(x, 20, 20, 3, group=20, pads=[1] * 4)
    x = g.Mul(x, g.Sigmoid(g.conv(g.GlobalAveragePool(x), 20, 20, 1)))
    g.output(g.Tanh(g.conv(g.AveragePool(x, kernel_shape=[2, 2]), 20, 3, 3)))
    check(g, precision="fp16", no_guard=True, tolerance=5e-3)


def test_indices_past_32_bits(gpu, real_gpu):
    if not real_gpu:
        pytest.skip("five billion elements are too many for the emulator")
    g = Graph(18)
    sums = g.output(g.Add(g.input("a", [96000, 1], np.uint8), g.input("b", [1, 48000], np.uint8)), "sums")
    g.output(g.ReduceMax(g.Transpose(sums), [0]), "largest")
    feeds = g.feeds()
    results = tensorkiln.build(g.bytes(), device=gpu, search="heuristic").run(feeds)
    assert_close(results["sums"][::-1000], feeds["a"][::-1000] + feeds["b"])
    assert_close(results["largest"], feeds["a"].T + feeds["b"].max())


def test_a_product_takes_the_maps_behind_a_transpose(check):
    """As in ConvNeXt: channels-last products with a scale and a residual, between convolutions."""
    g = Graph()
    x = g.conv(g.input("x", [2, 8, 3, 5]), 8, 20, 1)
    for _ in range(2):
        y = g.Relu(g.MatMul(g.Transpose(x, perm=[0, 2, 3, 1]), g.weight(20, 20, scale=0.2)))
        x = g.Add(g.Mul(g.weight(20, 1, 1), g.Transpose(y, perm=[0, 3, 1, 2])), x)
    g.output(g.conv(x, 20, 20, 1))
    families = [tactic.split()[0] for tactic in check(g, search="heuristic")]
    assert len(families) - (families[0] == "elementwise") == 4  # tensor cores read a copy of the input


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_odd_transpose_stores_aligned_lines(gpu, dtype):
    g = Graph()
    g.output(g.Transpose(g.Neg(g.input("x", [2, 1027, 1031], dtype)), perm=[0, 2, 1]), "y")
    engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic")
    assert "turned" in str(engine.describe())
    assert (engine.run(g.feeds())["y"] == -g.feeds()["x"].transpose(0, 2, 1)).all()


@pytest.mark.parametrize("last", [0, 1])
def test_the_extreme_of_an_empty_axis_is_the_cpus(last, check):
    g = graph_of(lambda g, x: g.ArgMin(x, axis=1, select_last_index=last), [3, "n"])
    check(g, g.feeds(n=0), g.feeds(n=5), shapes={"x0": ([3, 0], [3, 5], [3, 5])}, search="heuristic")
