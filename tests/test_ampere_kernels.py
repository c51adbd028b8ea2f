"""The mma.sync families on each kind of card, on the small, awkward layers of the other kernel lists.

The emulator takes each card's limits. A real card runs that card's kernels, compiled as PTX. An
exhaustive search checks each tactic against the general kernels; the engine it ends with is checked against
the CPU device.
"""

import fnmatch
import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorkiln
import test_attention as attention
import test_hopper_kernels as products
from support import ROOT, Graph, assert_close

CARDS = [75, 80, 86, 87, 89, 90, 100, 120]
LEAST_CARD = {"fp16": 75, "int8": 75, "bf16": 80, "tf32": 80, "fp32": 80, "fp8": 89}


@pytest.fixture
def build(gpu, real_gpu, caplog, monkeypatch):
    """build(g, sm, kinds...) gives an engine after trying tactics of those kinds, and no other fast ones."""

    def run(g, sm, *kinds, precision="fp16", search="exhaustive", **options):
        if real_gpu and sm > 90:
            pytest.skip("PTX runs only on later cards")
        monkeypatch.setenv("KILN_EMULATOR_SM", str(sm))
        if search != "heuristic":
            monkeypatch.setenv("KILN_EMULATOR_SLOWDOWN", "1000")  # so that the tuner repeats little
        if real_gpu and sm != 90:
            options["target"] = f"compute_{sm}"
        if precision in ("int8", "fp8"):
            options |= {"samples": [g.feeds()], "calibration": "minmax"}
        options |= {"precision": precision, "search": search, "tactic_filter": f"@({'|'.join(kinds)})"}
        with caplog.at_level(logging.DEBUG):
            engine = tensorkiln.build(g.bytes(), device=gpu, no_cache=True, no_guard=True, **options)
        assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
        tried = re.findall(r"us \(guess[^)]*\) (.*) for ", caplog.text)
        tried += [step["tactic"] for step in engine.describe()["buckets"][0]["steps"]]
        assert [kind for kind in kinds if not fnmatch.filter(tried, kind)] == []
        return engine

    return run


def mostly_slow(cases, *quick):
    """A case is quick if it starts like one of `quick`."""
    return [
        pytest.param(
            *case,
            id="-".join(str(part) for part in case if not isinstance(part, list)),
            marks=() if any(case[: len(start)] == start for start in quick) else pytest.mark.slow,
        )
        for case in cases
    ]


def graph(make, opset=23):
    g = Graph(opset) if opset else Graph()
    make(g)
    return g


def compare(g, engine, precision="fp16", **sizes):
    feeds = g.feeds(**sizes)
    result = engine.run(feeds)
    expected = tensorkiln.build(g.bytes(), device="cpu", reference=True, examples=feeds).run(feeds)
    assert_close(result, expected, tolerance=products.TOLERANCES[precision])
    assert_close(engine.run(feeds), result, tolerance=0)


# ---- Products with constant weights ----

# The card, the precision, the case, and the tactics that it is there for.
PRODUCTS = [
    (80, "fp16", "pointwise", ["mma 256x128*", "mma 64x128/64x64*split 4"]),
    (75, "fp16", "3x3", ["mma 64x64/32x32*resident", "mma 32x16/16x16*split 4"]),
    (75, "fp16", "residual", ["mma 128x128/64x32*of 64*"]),
    (86, "fp16", "3x3", ["mma 16x16*split 8", "mma 32x64/32x32*split 4"]),
    (89, "fp16", "strided", ["mma 128x96*"]),
    (87, "fp16", "dilated_asymmetric", ["mma 128x48*"]),
    (120, "fp16", "grouped", ["mma 128x64/64x32*resident"]),
    (75, "fp16", "odd_channels", ["mma 128x32*"]),
    (100, "fp16", "residual", ["mma 128x128/64x64*resident", "mma 64x64*split 2"]),
    (90, "fp16", "shortcut", ["mma 64x64/32x32*resident", "mma 32x32/16x32*"]),
    (80, "fp16", "to_the_port", ["mma 64x32*resident"]),
    (86, "fp16", "one_row", ["mma 16x32*split 4"]),
    (75, "fp16", "one_dimension", ["mma 128x48*"]),
    (80, "fp16", "beside_an_earlier_part", ["mma 64x32*resident"]),
    (89, "fp16", "upsampled", ["mma 32x32*resident"]),
    (75, "fp16", "stem_pooled", ["mma_stem 4x19*"]),
    (80, "bf16", "stem_pooled", ["mma_stem 4x19*"]),
    (90, "tf32", "stem_pooled", ["mma_stem 2x10*", "stem 4x10*"]),
    (75, "fp16", "stem_of_24", ["mma_stem 4x19*stacked"]),
    (86, "tf32", "stem_grey", ["mma_stem 2x12*"]),
    (86, "bf16", "residual", ["mma 64x64*resident"]),
    (80, "tf32", "residual", ["mma 64x64*resident"]),
    (80, "fp32", "odd_channels", ["mma 32x32/16x32*"]),
    (75, "int8", "signed_residual", ["mma 64x96*"]),
    (80, "int8", "deep_and_odd", ["mma 32x16/16x16*", "mma 128x48*"]),
    (89, "fp8", "signed_residual", ["mma 64x32*resident"]),
]


QUICK_PRODUCTS = [
    (75, "fp16", "3x3"),
    (89, "fp16", "strided"),
    (90, "fp16", "shortcut"),
    (75, "fp16", "stem_pooled"),
    (80, "fp32"),
    (75, "int8"),
]


@pytest.mark.parametrize(("sm", "precision", "name", "kinds"), mostly_slow(PRODUCTS, *QUICK_PRODUCTS))
def test_each_kind_of_product(build, sm, precision, name, kinds):
    g = graph((products.CASES | products.LISTS[precision])[name][0], None)
    compare(g, build(g, sm, *kinds, precision=precision), precision)


# So little work that a general kernel is the best guess: the tuner has to try these.
TOO_SMALL_TO_GUESS = {
    **dict.fromkeys(
        ["grouped", "one_row", "wide_groups", "multiplied_channels", "long_groups"], "mma 64x64*resident"
    ),
    **dict.fromkeys(["shuffled", "few_channels"], "mma 32x16*"),
    **dict.fromkeys(["stem_patches", "stem_before_a_head"], "mma_stem*"),
}


def every_case(sm):
    return [(sm, precision, name) for precision, name in products.EACH_CASE if sm >= LEAST_CARD[precision]]


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "precision", "name"), [case for sm in CARDS for case in every_case(sm)])
def test_every_product_on_every_card(build, sm, precision, name):
    g = graph(products.LISTS[precision][name][0], None)
    if name in TOO_SMALL_TO_GUESS:
        engine = build(g, sm, TOO_SMALL_TO_GUESS[name], precision=precision)
    else:
        engine = build(g, sm, "mma*", precision=precision, search="heuristic")
    compare(g, engine, precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "precision", "name"),
    [
        (75, "fp16", "shortcut"),
        (80, "fp16", "residual"),
        (80, "fp32", "odd_channels"),
        (75, "int8", "signed_residual"),
    ],
)
def test_every_tile(build, sm, precision, name):
    g = graph(products.LISTS[precision][name][0], None)
    compare(g, build(g, sm, "mma*", precision=precision), precision)


def test_open_sizes(build):
    def make(g):
        y = products.conv(g, products.lead_in(g, ["n", 40, "h", "w"]), 40, 24, 3, 2)
        products.lead_out(g, y)

    g = graph(make, None)
    shapes = {"x": [(3, 40, 17, 17), (4, 40, 30, 30), (4, 40, 32, 32)]}
    engine = build(g, 86, "mma *", search="heuristic", shapes=shapes)
    for n, h, w in [(3, 17, 32), (4, 31, 18)]:
        compare(g, engine, n=n, h=h, w=w)


# ---- Products of two tensors ----


def batched(left, right, left_order=None, right_order=None, constant=None):
    """Each factor is an input that may be read transposed; or one is a constant."""

    def make(g):
        factors = []
        for name, shape, order in (("a", left, left_order), ("b", right, right_order)):
            x = g.weight(*shape) if name == constant else g.input(name, shape)
            factors.append(g.Transpose(x, perm=order) if order else x)
        y = g.MatMul(*factors)
        g.output(g.Relu(g.Sub(y, g.ReduceMax(factors[0], [-1]))))

    return make


BATCHED = {
    "plain": (batched([3, 70, 200], [3, 200, 136]), ["64x64*", "32x32*"]),
    "both_transposed": (batched([2, 104, 128], [2, 120, 104], [0, 2, 1], [0, 2, 1]), ["128x128/64x32*"]),
    "heads_and_broadcast": (batched([2, 19, 3, 24], [1, 3, 24, 40], [0, 2, 1, 3]), ["16x64*"]),
    "odd": (batched([2, 37, 53], [2, 53, 29]), ["64x32*"]),
    "innermost_batch": (batched([21, 45, 2], [45, 18, 2], [2, 0, 1], [2, 0, 1]), ["64x16*"]),
    "constant_left": (batched([20, 48], [3, 48, 56], constant="a"), ["32x64*"]),
    "constant_batch": (batched([3, 20, 48], [3, 48, 27], constant="b"), ["32x32*"]),
}
QUICK_BATCHED = [(75, "fp16", "both_transposed"), (90, "fp32", "odd")]
ALL_BATCHED = [
    (sm, precision, name)
    for sm in CARDS
    for precision in ["fp16", "bf16", "tf32", "fp32"]
    for name in BATCHED
    if sm >= LEAST_CARD[precision] and (precision == "fp16" or sm in (86, 90))
]


@pytest.mark.parametrize(("sm", "precision", "name"), mostly_slow(ALL_BATCHED, *QUICK_BATCHED))
def test_batched_products(build, sm, precision, name):
    make, kinds = BATCHED[name]
    if precision == "fp32":  # its second set of sums leaves no registers for the largest tiles
        kinds = [kind.replace("128x128/64x32", "64x64") for kind in kinds]
    g = graph(make)
    compare(g, build(g, sm, *(f"mma_batched {kind}" for kind in kinds), precision=precision), precision)


def test_batched_products_of_open_sizes(build):
    g = graph(batched(["n", "m", "k"], ["n", "k", "m"]))
    least, most = (3, 65, 129), (4, 128, 256)
    shapes = {"a": [least, most, most], "b": [(n, k, m) for n, m, k in (least, most, most)]}
    engine = build(g, 90, "mma_batched *", search="heuristic", shapes=shapes)
    compare(g, engine, n=3, m=67, k=131)


# ---- Attention ----

ATTENTION = {name: make for name, (make, _) in (attention.SPELLINGS | attention.TACTICS).items()}
ATTENTION["ragged_features"] = attention.operator(9, 40, size=16, value_size=8)
SOME_ATTENTION = [
    (75, "refilled", "64x64*"),
    (80, "causal", "128x64*"),
    (86, "wide_heads", "64x64*"),
    (89, "three_panels", "128x48*"),
    (120, "unequal_heads", "64x80*"),
    (75, "from_and_to_ports", "128x48*"),
    (90, "shifted_windows", "64x32*"),
]


@pytest.mark.parametrize(
    ("sm", "name", "kind"), mostly_slow(SOME_ATTENTION, (75, "refilled"), (80, "causal"))
)
def test_each_kind_of_attention(build, sm, name, kind):
    g = graph(ATTENTION[name])
    attention.compare(g, build(g, sm, f"mma_attention {kind}", search="heuristic"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("sm", CARDS)
def test_every_attention_on_every_card(build, sm, name):
    g = graph(ATTENTION[name])
    too_small_to_guess = sm == 90 and name in ("unequal_heads", "ragged_features")
    search = "exhaustive" if too_small_to_guess or (sm == 75 and name in attention.TACTICS) else "heuristic"
    attention.compare(g, build(g, sm, "mma_attention *", search=search))


@pytest.mark.slow
def test_attention_in_bf16(build):
    g = graph(attention.plain(70, 64))
    compare(g, build(g, 80, "mma_attention *", precision="bf16", search="heuristic"), "bf16")


@pytest.mark.slow
def test_attention_of_open_length(build):
    g = graph(attention.pytorch(-np.inf, batch=2, tokens="tokens"))
    shapes = {"x": ([2, 65, 32], [2, 100, 32], [2, 128, 32]), "mask": ([2, 65], [2, 100], [2, 128])}
    # Two tiles of keys in each bucket: 48 up to 96 tokens, and 64 beyond.
    engine = build(g, 86, "mma_attention 64x[46][48]*", search="heuristic", shapes=shapes)
    for tokens in (65, 128):
        attention.compare(g, engine, tokens=tokens)


# ---- The families that need no tensor cores ----


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_general_kernels.py", "test_depthwise.py"])
@pytest.mark.parametrize("sm", [75, 86])
def test_the_other_lists_under_the_smallest_limits(gpu, real_gpu, sm, name):
    if real_gpu:
        pytest.skip("needs the emulator")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "not slow", f"tests/{name}"]
    if sm < 80:  # a depthwise kernel takes in the pointwise layer after it only with cp.async
        command += ["-k", "not projected and not gated"]
    environment = os.environ | {"KILN_EMULATOR_SM": str(sm)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
