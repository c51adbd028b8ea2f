"""A context whose shapes keep changing gives the bits of a fresh one, and repeats little work."""

from ctypes import c_size_t
from fnmatch import fnmatch
from functools import partial

import numpy as np
import pytest
import tensorkiln
from emulator.harness import Card
from support import Graph, assert_close, reference, small_resnet
from test_attention import heads, project
from test_driver_use import calls_in, driver  # noqa: F401


def encoder(layers=4):
    g = Graph(opset=23)
    x = g.input("input", ["batch", "tokens", 64])
    for _ in range(layers):
        y = g.Attention(*(heads(g, x, 2, 32, features=64) for _ in range(3)))
        x = g.Add(x, project(g, g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), 64, 64))
        x = g.LayerNormalization(x, g.weight(64), g.weight(64))
    g.output(x, "output")
    return g


def softmaxes(count=8):
    """Many cheap steps, none of which runs where the batch is 0."""
    g = Graph()
    x = g.input("input", ["batch", "tokens"])
    for layer in range(count):
        x = g.Softmax(g.Mul(x, 4.0), axis=layer % 2)
    g.output(x, "output")
    return g


def build(g, gpu, least, most, **options):
    shapes = {"input": (least, most, most)}
    return tensorkiln.build(
        g.bytes(), device=gpu, shapes=shapes, search="heuristic", no_guard=True, **options
    )


def feeds_of(shape, seed=0):
    return {"input": np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)}


def check(engine, context, shape):
    feeds = feeds_of(shape)
    np.testing.assert_array_equal(context.run(feeds)["output"], engine.context().run(feeds)["output"])


def bind(context, name, memory, size):
    context._drop_stale()  # this bypasses the package, which remembers what `run` bound
    context._kiln.kiln_context_bind(context._pointer, name.encode(), memory.value, size)


def check_queued(engine, shapes):
    """Nothing is waited for until the end, and each run has memory of its own."""
    context, runs = engine.context(), []
    with Card() as card:
        for seed, shape in enumerate(shapes):
            feeds = feeds_of(shape, seed)
            right = engine.context().run(feeds)["output"]
            runs.append((shape, card.upload(feeds["input"]), card.allocate(max(right.nbytes, 1)), right))
        for shape, source, target, right in runs:
            context.set_shape("input", shape)
            bind(context, "input", source, 4 * int(np.prod(shape)))
            bind(context, "output", target, right.nbytes)
            context.enqueue(card.stream.value)
        context.synchronize()
        for shape, _, target, right in runs:
            np.testing.assert_array_equal(card.download(target, right.shape, right.dtype), right, str(shape))


def test_an_encoder_follows_its_batch_and_length(gpu):
    engine = build(encoder(), gpu, (1, 33, 64), (2, 40, 64), precision="fp16")
    lengths = [(1, 33), (1, 40), (2, 35), (1, 34), (2, 40), (2, 40), (1, 37), (2, 33)]
    check_queued(engine, [(*shape, 64) for shape in lengths])


def perceptron():
    g = Graph(opset=20)
    x = project(g, g.input("input", ["batch", "tokens", 64]), 64, 256)
    for _ in range(2):
        y = g.LayerNormalization(x, g.weight(256), g.weight(256))
        x = g.Add(project(g, g.Gelu(project(g, y, 256, 512)), 512, 256), x)
    g.output(g.LayerNormalization(x, g.weight(256), g.weight(256)), "output")
    return g


@pytest.mark.parametrize("tactic", ["skinny*", "skinny*split*", "wgmma*", "wgmma*split*"])
def test_spare_blocks_and_rows_change_no_result(gpu, tactic):
    """One bucket serves 579 to 672 rows, and is tuned for the most."""
    g = perceptron()
    engine = build(g, gpu, (3, 193, 64), (4, 224, 64), precision="fp16", tactic_filter=tactic)
    assert any(fnmatch(step["tactic"], tactic) for step in engine.describe()["buckets"][0]["steps"])
    context = engine.context()
    for shape in ((3, 193, 64), (3, 224, 64), (4, 193, 64), (3, 194, 64)):
        feeds = feeds_of(shape)
        assert_close(context.run(feeds), reference(g, feeds), 1e-2)


def test_a_new_length_updates_only_attention(driver, gpu):  # noqa: F811
    engine = build(encoder(6), gpu, (1, 65, 64), (2, 80, 64), precision="fp16")
    context = engine.context()
    context.run(feeds_of((1, 80, 64)))
    run = partial(context.run, feeds_of((1, 66, 64)))
    assert calls_in(driver, run, b"cuGraphExecKernelNodeSetParams") == [6]


@pytest.fixture
def running(gpu):
    """A context that has run 80 tokens on a card's buffers, and a check that a call repeats that result."""
    engine = build(encoder(2), gpu, (1, 65, 64), (2, 80, 64), precision="fp16")
    context, feeds = engine.context(), feeds_of((1, 80, 64))
    right = engine.context().run(feeds)["output"]
    with Card() as card:
        source, target = card.upload(feeds["input"]), card.allocate(right.nbytes)
        context.run(feeds)
        bind(context, "input", source, feeds["input"].nbytes)
        bind(context, "output", target, right.nbytes)
        context.enqueue(card.stream.value)

        def check_result_of(launch, *arguments):
            card.cuMemsetD8Async(target, 0, c_size_t(right.nbytes), card.stream)
            launch(*arguments)
            np.testing.assert_array_equal(card.download(target, right.shape, right.dtype), right)

        yield engine, context, card, check_result_of


def test_a_captured_run_keeps_its_shape(running):
    engine, context, card, check_result_of = running
    instance = card.capture(context.enqueue)
    for _ in range(2):
        check(engine, context, (1, 66, 64))
        check_result_of(card.cuGraphLaunch, instance, card.stream)


def test_a_capture_at_another_shape_leaves_the_graph_right(running):
    _, context, card, check_result_of = running
    context.set_shape("input", (1, 66, 64))
    card.capture(context.enqueue)
    context.set_shape("input", (1, 80, 64))
    check_result_of(context.enqueue, card.stream.value)


def test_convolutions_follow_their_batch(gpu):
    g = small_resnet(size=16, width=16, blocks=(4,))
    engine = build(g, gpu, (5, 3, 16, 16), (8, 3, 16, 16), precision="fp16")
    check_queued(engine, [(batch, 3, 16, 16) for batch in (5, 8, 6, 7, 5)])


def test_an_empty_batch_among_others(gpu):
    engine = build(softmaxes(), gpu, (0, 9), (1, 16))
    context = engine.context()
    for shape in ((1, 9), (0, 10), (1, 11), (1, 12), (0, 12), (1, 13)):
        check(engine, context, shape)


def test_layers_that_are_alike_share_their_tensor_maps(driver, gpu):  # noqa: F811
    def encodings(layers):
        engine = build(encoder(layers), gpu, (1, 33, 64), (1, 40, 64), precision="fp16")
        context = engine.context()
        context.run(feeds_of((1, 33, 64)))
        return calls_in(driver, lambda: context.run(feeds_of((1, 37, 64))), b"cuTensorMapEncodeTiled")[0]

    assert 0 < encodings(6) == encodings(12)
