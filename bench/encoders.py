"""Checks and prints the figures of transformer encoders in FP16: speed, open shapes and accuracy.

Engines are built side by side, and then measured one at a time. The status is 1 if a limit is missed.
"""

import argparse
import ctypes
import importlib
import mmap
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorkiln
from onnx import TensorProto, helper

from . import encoder_samples
from .command import Arrays, BenchError, Verdicts, kiln, kiln_seconds, print_table, shapes_flag
from .workload import Workload, reference_session

SPELLINGS = ("dynamo", "opset17", "opset23")
# For a network and batch: the best peer's milliseconds on an H100, and how many times faster to be.
PEERS = {
    ("bert", 1): (0.5, 1.9),
    ("bert", 32): (2.58, 1.6),
    ("vit", 1): (0.529, 1.6),
    ("vit", 32): (3.18, 1.4),
}
ATTENTION_SHAPES = [
    (32, 12, 128, 64),
    (32, 12, 197, 64),
    (8, 12, 512, 64),
    (8, 6, 1500, 64),
    (2, 16, 4096, 64),
    (2, 16, 4096, 128),
]
SMALLEST, USUAL, LARGEST = (1, 8), (8, 128), (64, 512)
FIXED_SHAPES = [SMALLEST, (1, 128), (5, 65), (48, 20), (9, 300), (32, 128), LARGEST]
MOST_SPREAD, MOST_OPEN_COST, MOST_CHANGE_MICROSECONDS, LEAST_COSINE = 0.05, 0.15, 150, 0.999
ROUND_MILLISECONDS, CHECKED_SHAPES = 15, 12


def milliseconds(engines: Iterable[tensorkiln.Engine], feeds: Arrays) -> list[float]:
    """Medians of five rounds. The engines take turns, since clocks drift."""
    contexts = [engine.context() for engine in engines]
    repeats = max(2, round(ROUND_MILLISECONDS / contexts[0].time(feeds, 3)))
    rounds = [[context.time(feeds, repeats) for context in contexts] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def least_cosine(result: np.ndarray, right: np.ndarray) -> float:
    """Over the rows of the last axis."""
    a, b = (np.asarray(x, np.float64).reshape(-1, right.shape[-1]) for x in (result, right))
    return float(np.min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def tokens(shape: tuple[int, int]) -> Arrays:
    ids = np.random.default_rng(0).integers(0, 1000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def range_flags(*feeds: Arrays) -> list[str]:
    return [
        shapes_flag(x).replace("--", f"--{end}-", 1)
        for end, x in zip(("min", "opt", "max"), feeds, strict=True)
    ]


class Report(Verdicts):
    """A section has a method that starts its builds, and one that measures them."""

    def __init__(self, options: argparse.Namespace, folder: Path, pool: ThreadPoolExecutor) -> None:
        super().__init__()
        self.options, self.folder, self.pool = options, folder, pool
        self.builds: dict[str, Future[float]] = {}
        self.workloads: dict[str, Future[Workload]] = {}

    def workload(self, name: str) -> "Future[Workload]":
        if name not in self.workloads:
            path = self.options.graphs / f"{name}.onnx"
            self.workloads[name] = self.pool.submit(Workload.prepare, path, self.folder, {"tokens": 128})
        return self.workloads[name]

    def build(self, name: str, model: Path, *flags: str) -> float:
        common = ["--precision=fp16", f"--search={self.options.search}"]
        return kiln_seconds("build", model, "-o", self.folder / name, "--device=cuda", *common, *flags)

    def start(self, name: str, graph: str, *flags: str, batch: int = 0, after: str = "") -> None:
        """Random weights need no accuracy guard. A build `after` its like finds its kernels cached."""
        workload, earlier = self.workload(graph), self.builds.get(after)

        def work() -> float:
            ready = workload.result()
            if earlier:
                earlier.result()
            return self.build(
                name, ready.model, "--no-guard", *flags, *([shapes_flag(ready.feeds(batch))] if batch else [])
            )

        if name not in self.builds:
            self.builds[name] = self.pool.submit(work)

    def engine(self, name: str) -> tensorkiln.Engine:
        self.builds[name].result()
        return tensorkiln.load(self.folder / name)

    def start_speed(self) -> None:
        for spelling in SPELLINGS:
            for net, batch in PEERS:
                self.start(
                    f"{net}.{spelling}.{batch}",
                    f"{net}.{spelling}",
                    batch=batch,
                    after=f"{net}.dynamo.{batch}",
                )

    def speed(self) -> None:
        for (net, batch), (peer, wanted) in PEERS.items():
            engines = [self.engine(f"{net}.{spelling}.{batch}") for spelling in SPELLINGS]
            for spelling, engine in zip(SPELLINGS, engines, strict=True):
                workload = self.workload(f"{net}.{spelling}").result()
                workload.check(list(engine.run(workload.feeds(batch)).values()), batch, "fp16")
            times = milliseconds(engines, workload.feeds(batch))
            self.verdict(
                peer / times[0] >= wanted,
                f"{net} at batch {batch} takes {times[0]:.4f} ms; "
                f"the best peer's {peer} is {peer / times[0]:.2f} times that (at least {wanted})",
            )
            spread = max(times) / min(times) - 1
            self.verdict(
                spread <= MOST_SPREAD,
                f"its spellings take {', '.join(f'{t:.4f}' for t in times)} ms, {spread:.1%} apart",
            )

    def start_attention(self) -> None:
        for shape in ATTENTION_SHAPES:
            q, k, v, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name in "qkvy")
            graph = helper.make_graph([helper.make_node("Attention", list("qkv"), ["y"])], "", [q, k, v], [y])
            model = self.folder / f"{shape}.onnx"
            onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), model)
            self.builds[str(shape)] = self.pool.submit(self.build, str(shape), model, "--no-guard")
        importlib.import_module(".torch_peer", __package__)  # slow, so beside the builds

    def attention(self) -> None:
        peer: Any = importlib.import_module(".torch_peer", __package__)
        for shape in ATTENTION_SHAPES:
            engine, tensors = self.engine(str(shape)), peer.random_halves("qkv", shape)
            right, calls = peer.attention_calls(*tensors.values())
            cosine = least_cosine(engine.run(tensors)["y"][-1].cpu().numpy(), right[-1].cpu().numpy())
            context = engine.context()
            runs = {"ours": partial(context.time, tensors, 2 * peer.CALLS_IN_A_GRAPH)} | calls
            rounds = [{name: run() for name, run in runs.items()} for _ in range(5)]
            times = {name: 1e3 * statistics.median(each[name] for each in rounds) for name in runs}
            ours, scratch = times.pop("ours"), engine.describe()["scratch_bytes"]
            best = min(times, key=times.__getitem__)
            self.verdict(
                ours <= times[best] and cosine >= LEAST_COSINE and scratch == 0,
                f"{shape} takes {ours:.1f} us and {scratch} bytes of scratch memory; "
                f"PyTorch's best, {best}, takes {times[best]:.1f} us; cosine {cosine:.5f}",
            )

    def start_changes(self) -> None:
        self.start("open", "bert.dynamo", *range_flags(*map(tokens, (SMALLEST, USUAL, LARGEST))))

    def start_ranges(self) -> None:
        self.start_changes()
        for shape in FIXED_SHAPES:
            self.start(
                f"bert{shape}",
                "bert.dynamo",
                shapes_flag(tokens(shape)),
                after=f"bert.dynamo.{shape[0]}" if shape[1] == 128 else "",
            )

    def ranges(self) -> None:
        whole = self.engine("open")
        rows: list[tuple[tuple[int, int], float, float, float]] = []
        for shape in FIXED_SHAPES:
            engines, feeds = [whole, self.engine(f"bert{shape}")], tokens(shape)
            cosine = least_cosine(*(engine.run(feeds)["output"][-1] for engine in engines))
            ours, fixed = milliseconds(engines, feeds)
            rows.append((shape, ours, fixed, cosine))
        print_table(
            ["Batch and length", "One engine, ms", "An engine for this shape, ms", "Difference"],
            [(shape, f"{a:.4f}", f"{b:.4f}", f"{a / b - 1:+.1%}") for shape, a, b, _ in rows],
        )
        worst, cosine = max(row[1] / row[2] - 1 for row in rows), min(row[3] for row in rows)
        self.verdict(
            worst <= MOST_OPEN_COST and cosine >= LEAST_COSINE,
            f"one engine is at most {worst:.1%} slower; cosine {cosine:.5f}; "
            f"built in {self.builds['open'].result():.0f} s beside the others",
        )

    def changes(self) -> None:
        """Batch and length are drawn evenly on a logarithmic scale. Each request finds the GPU idle."""
        engine, count = self.engine("open"), self.options.requests
        context, feeds = engine.context(), tokens(LARGEST)
        context.time(feeds, 1)  # which leaves the largest tensors bound
        ends = np.log(SMALLEST), np.log(np.add(LARGEST, 1))
        shapes = (
            np.exp(np.random.default_rng(0).uniform(*ends, (count, 2)))
            .astype(int)
            .clip(SMALLEST, LARGEST)
            .tolist()
        )
        times, memory = np.full(count, np.nan), []  # written now, or its pages would count as growth
        fifths = [max(count * k // 5, 1) for k in range(1, 6)]
        forgo_huge_pages()
        for index, shape in enumerate(shapes):
            if index + 1 in fifths:
                memory.append(memory_in_use())
            start = time.perf_counter()
            for name in feeds:
                context.set_shape(name, shape)
            context.enqueue()
            times[index] = 1e6 * (time.perf_counter() - start)
            context.synchronize()
        median, tail = np.percentile(times, [50, 99])
        self.verdict(
            tail < MOST_CHANGE_MICROSECONDS,
            f"setting a shape and launching, from Python, takes {median:.0f} us of host time, "
            f"and {tail:.0f} us at the 99th percentile",
        )
        host, heap, device = np.subtract(memory[-1], memory[0])
        steps = np.diff([resident for resident, _, _ in memory]).tolist()
        self.verdict(
            max(host, heap) < 1 << 20 and device <= 0,
            f"over the last four fifths of {count} requests, "
            f"resident memory grew by {steps} bytes, the heap by {heap} and the GPU's memory by {device}",
        )
        cases = [tokens(shape) for shape in shapes[:CHECKED_SHAPES]]
        same = sum(np.array_equal(context.run(x)["output"], engine.context().run(x)["output"]) for x in cases)
        self.verdict(same == len(cases), f"{same} of {len(cases)} further shapes give a fresh context's bits")

    def start_real(self) -> None:
        self.samples = encoder_samples.prepare(self.options.models, self.folder)
        for model, batches in self.samples.items():
            flags = range_flags(*encoder_samples.extremes(batches))
            self.builds[model.stem] = self.pool.submit(self.build, model.stem, model, *flags)

    def real(self) -> None:
        for model, batches in self.samples.items():
            engine, session = self.engine(model.stem), reference_session(model)
            cosine = min(
                least_cosine(next(iter(engine.run(feeds).values())), session.run(None, feeds)[0])
                for feeds in batches
            )
            self.verdict(
                cosine >= LEAST_COSINE, f"the least cosine of any row of {model.stem} is {cosine:.6f}"
            )
        for case in self.options.cases:
            self.verdict(
                True, f"{case.name}: {kiln('verify', case, '--precision=fp16').stdout.splitlines()[-1]}"
            )


def forgo_huge_pages() -> None:
    """Linux fills out NumPy's arrays to huge pages in the background, which would pass for growth."""
    pr_set_thp_disable = 41
    if ctypes.CDLL(None).prctl(pr_set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise BenchError("huge pages cannot be turned off")


def heap_bytes() -> int:
    """What malloc has handed out. A leak shows here even while it fills pages that are resident already."""
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

    class Totals(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_size_t) for name in names.split())

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Totals
    totals = mallinfo2()
    return int(totals.uordblks + totals.hblkhd)


def memory_in_use() -> tuple[int, int, int]:
    """This process' resident and allocated bytes on the host, and those in use on the whole GPU."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    if driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise BenchError("the driver does not say how much memory is free")
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resident, heap_bytes(), total.value - free.value


SECTIONS = ("speed", "ranges", "changes", "real", "attention")


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.encoders", description=__doc__)
    parser.add_argument(
        "--graphs", type=Path, default=Path(), help="holds {bert,vit}.{dynamo,opset17,opset23}.onnx"
    )
    parser.add_argument(
        "--models", type=Path, default=Path(), help="holds real weights: see docs/benchmarks.md"
    )
    parser.add_argument("--cases", type=Path, nargs="+", default=[], help="ONNX test cases to verify in FP16")
    parser.add_argument("--only", nargs="+", default=SECTIONS, choices=SECTIONS, help="run these sections")
    parser.add_argument("--requests", type=int, default=10000)
    parser.add_argument("--search", choices=("heuristic", "timed", "exhaustive"), default="timed")
    options = parser.parse_args()
    sections, start = [name for name in SECTIONS if name in options.only], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(64) as pool:
            report = Report(options, Path(folder), pool)
            for name in sections:
                getattr(report, f"start_{name}")()
        print(f"(building took {time.perf_counter() - start:.1f} s)", file=sys.stderr, flush=True)
        for name in sections:
            report.section(name, getattr(report, name))
    return int(report.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
