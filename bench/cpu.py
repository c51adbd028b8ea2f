"""Times the CPU device beside ONNX Runtime, with its optimiser on and as many threads, and prints the table.

    PYTHONPATH=python python -m bench.cpu MODEL.onnx ... [--inputs FILE] [--threads N]

The inputs file is JSON: {"model name": {"input name": ["float32", [1, 3, 224, 224]]}}. A model that it leaves
out runs with 1 for every open dimension.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from .command import Arrays
from .workload import reference_session, with_weights

ROUNDS = 7
SAMPLE_RATE = 16000

Inputs = dict[str, tuple[str, list[int]]]


def declared_inputs(model: Path) -> Inputs:
    graph = onnx.load(model, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type for value in graph.input if value.name not in constants}
    return {
        name: (
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name,
            [d.dim_value or 1 for d in kind.shape.dim],
        )
        for name, kind in types.items()
    }


def make_feeds(inputs: Inputs) -> Arrays:
    """Floats are uniform from 0 to 1. Integers are 1, but a lone one is taken for a sample rate."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(
            rng.random(shape) if "float" in dtype else np.full(shape, 1 if shape else SAMPLE_RATE), dtype
        )
        for name, (dtype, shape) in inputs.items()
    }


def peer_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def median_milliseconds(run: Callable[[], object], clock: Callable[[], float], seconds: float) -> float:
    """The first call is left out: it warms the caches, and waits for the other side's threads to sleep."""
    run()
    times: list[float] = []
    while sum(times) < seconds:
        start = clock()
        run()
        times.append(clock() - start)
    return 1e3 * statistics.median(times)


def compare(model: Path, feeds: Arrays, threads: int, seconds: float) -> tuple[float, float, float]:
    """Our time, the peer's, and our largest error as a share of the largest right magnitude, or of 1."""
    import tensorkiln  # late, since OpenMP reads its thread count when it is loaded

    context = tensorkiln.build(model, device="cpu", examples=feeds).context()
    peer = peer_session(model, threads)
    pairs = zip(context.run(feeds).values(), reference_session(model).run(None, feeds), strict=True)
    error = max(float(np.abs(got - right).max() / max(float(np.abs(right).max()), 1)) for got, right in pairs)
    clock = time.thread_time if threads == 1 else time.perf_counter
    sides = [lambda: context.run(feeds), lambda: peer.run(None, feeds)]
    rounds = [[median_milliseconds(run, clock, seconds / ROUNDS) for run in sides] for _ in range(ROUNDS)]
    ours, theirs = (min(times) for times in zip(*rounds, strict=True))
    return ours, theirs, error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--inputs", type=Path, help="types and shapes of the models' inputs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, for each model and side")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    listed = json.loads(arguments.inputs.read_text()) if arguments.inputs else {}

    print("| Model | TensorKiln, ms | ONNX Runtime, ms | Ratio | Error |\n|---|--:|--:|--:|--:|")
    ratios = []
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            feeds = make_feeds(listed.get(path.stem) or declared_inputs(path))
            ours, theirs, error = compare(
                with_weights(path, Path(folder)), feeds, arguments.threads, arguments.seconds
            )
        ratios.append(ours / theirs)
        print(f"| {path.stem} | {ours:.3f} | {theirs:.3f} | {ratios[-1]:.2f} | {error:.0e} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    main()
