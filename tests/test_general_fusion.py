"""Seeded chains of moves, maps and reductions on tensors of any rank, with two open sizes.

They exercise the index arithmetic of fused kernels. KILN_FUSION_CHAINS=N tries N seeds.
"""

import os
import random

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, reference

SIZES = [{"m": 2, "n": 3}, {"m": 3, "n": 8}, {"m": 5, "n": 21}]
SEEDS = range(int(os.environ.get("KILN_FUSION_CHAINS", "24")))


class Chain:
    """Each step takes a tensor and an axis, and returns a tensor, or None where it does not apply.

    `shapes[tensor]` has a row for each of SIZES.
    """

    def __init__(self, seed):
        self.random, self.g, self.shapes = random.Random(seed), Graph(18, seed), {}
        self.is_open = seed % 2
        choices = [1, 2, 3, 4, 6, 8, 12, 16, 33] + ["m", "n"] * 2 * self.is_open
        shape = self.random.choices(choices, k=self.random.randint(2, 3))
        x = self.note(self.g.input("x", shape), [[sizes.get(d, d) for d in shape] for sizes in SIZES])
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.shapes) < 12:
            axis = self.random.randrange(self.shapes[x].shape[1])
            y = self.random.choice(steps)(x, axis)
            if y and self.shapes[y].prod(axis=1).max() < 50000:
                x = y
        self.g.output(self.g.Abs(x))
        self.g.output(self.g.Neg(self.random.choice(list(self.shapes)[:6])))

    def note(self, tensor, shapes):
        self.shapes[tensor] = np.array(shapes)
        return tensor

    def resized(self, tensor, x, axis, size_of):
        shapes = self.shapes[x].copy()
        shapes[:, axis] = size_of(shapes[:, axis])
        return self.note(tensor, shapes)

    def step_transpose(self, x, _):
        rank = self.shapes[x].shape[1]
        order = self.random.sample(range(rank), rank)
        return self.note(self.g.Transpose(x, perm=order), self.shapes[x][:, order])

    def reshape(self, x, axis, count, sizes):
        """Replaces `count` axes by `sizes`, of which one is -1."""
        g, shapes = self.g, self.shapes[x]
        target = g.Concat(g.Shape(x, end=axis), sizes, g.Shape(x, start=axis + count), axis=0)
        rest = shapes[:, axis : axis + count].prod(axis=1) // -np.prod(sizes)
        middle = [rest if size < 0 else np.full(len(SIZES), size) for size in sizes]
        return self.note(
            g.Reshape(x, target), np.column_stack([shapes[:, :axis], *middle, shapes[:, axis + count :]])
        )

    def step_merge(self, x, axis):
        return self.reshape(x, axis, 2, [-1]) if axis + 1 < self.shapes[x].shape[1] else None

    def step_split(self, x, axis):
        part = self.random.choice([2, 3, 4])
        if self.shapes[x].shape[1] > 4 or (self.shapes[x][:, axis] % part).any():
            return None
        return self.reshape(x, axis, 1, self.random.sample([part, -1], 2))

    def step_slice(self, x, axis):
        step = self.random.choice([1, 2, -1, -3])
        if self.shapes[x][:, axis].min() < 2:
            return None
        ends = ([1], [2**62]) if step > 0 else ([-2], [-(2**62)])
        return self.resized(
            self.g.Slice(x, *ends, [axis], [step]), x, axis, lambda n: (n - 2) // abs(step) + 1
        )

    def step_pad(self, x, axis):
        pads = self.random.choices([0, 1, 4], k=2)
        mode = self.random.choice(["constant", "constant", "edge"])
        return self.resized(self.g.Pad(x, pads, 0.5, [axis], mode=mode), x, axis, lambda n: n + sum(pads))

    def step_concat(self, x, axis):
        others = np.delete(self.shapes[x], axis, 1)
        y = self.random.choice(
            [
                y
                for y, shapes in self.shapes.items()
                if shapes.shape == self.shapes[x].shape and (np.delete(shapes, axis, 1) == others).all()
            ]
        )
        return self.resized(
            self.g.Concat(y, self.g.Tanh(x), axis=axis), x, axis, lambda n: n + self.shapes[y][:, axis]
        )

    def step_gather(self, x, axis):
        size = int(self.shapes[x][:, axis].min())
        indices = self.random.choices(range(-size, size), k=self.random.choice([3, 8]))
        return self.resized(self.g.Gather(x, indices, axis=axis), x, axis, lambda _: len(indices))

    def step_combine(self, x, _):
        own = self.shapes[x]
        y = self.random.choice(
            [
                y
                for y, shapes in self.shapes.items()
                if shapes.shape == own.shape and ((shapes == own).all(0) | (shapes == 1).all(0)).all()
            ]
        )
        return self.note(self.g.Add(self.g.Sin(x), y), own)

    def reduce(self, x, axis):
        axes = sorted({axis, self.random.choice([axis, 0])})
        return self.g.node(self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin"]), x, axes), axes

    def step_reduce(self, x, axis):
        y, axes = self.reduce(x, axis)
        return self.resized(y, x, axes, lambda _: 1) if self.shapes[x].prod(axis=1).min() > 30 else None

    def step_centre(self, x, axis):
        return self.note(self.g.Sub(x, self.g.Mul(self.reduce(x, axis)[0], 0.5)), self.shapes[x])

    def step_softmax(self, x, axis):
        return self.note(self.g.Add(self.g.Softmax(x, axis=axis), x), self.shapes[x])

    def step_scan(self, x, axis):
        y = self.g.CumSum(
            x, np.array(axis), reverse=self.random.randrange(2), exclusive=self.random.randrange(2)
        )
        return self.note(self.g.Tanh(self.g.Mul(y, 0.1)), self.shapes[x])

    def step_square(self, x, _):
        shapes, rank = self.shapes[x], self.shapes[x].shape[1]
        if rank < 2:
            return None
        y = self.g.MatMul(x, self.g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2]))
        return self.resized(self.g.Tanh(self.g.Mul(y, 0.1)), x, rank - 1, lambda _: shapes[:, -2])


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS]
)
def test_chain_matches_reference(gpu, seed):
    g = Chain(seed).g
    all_feeds = [g.feeds(**sizes) for sizes in SIZES]
    shapes = {"x": tuple(feeds["x"].shape for feeds in all_feeds)}
    engine = tensorkiln.build(g.bytes(), device=gpu, search="heuristic", shapes=shapes)
    for feeds in all_feeds:
        assert_close(engine.run(feeds), reference(g, feeds))
