"""A model with weights, data to run it on, and the check of its results."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from .command import Arrays, BenchError

DISTINCT_ROWS = 3
SAMPLE_ROWS = 8

# The largest error that passes, as a share of the largest difference between two rows' right results.
ERROR_LIMITS = {"fp32": 0.002, "tf32": 0.05, "fp16": 0.05, "bf16": 0.4, "int8": 0.5, "fp8": 0.5}
CALIBRATED = ("int8", "fp8")
# How far rounding inputs and weights to FP16 may move the reference, and how many rows are tried for that.
STEADY, MOST_REDRAWS = ERROR_LIMITS["fp16"] / 4, 200


def with_weights(path: Path, folder: Path) -> Path:
    """A weightless graph notes "normal MEAN DEVIATION" on each tensor that it leaves out. This draws them."""
    model = onnx.load(path, load_external_data=False)
    empty = [tensor for tensor in model.graph.initializer if tensor.doc_string.startswith("normal ")]
    if not empty:
        return path
    rng = np.random.default_rng(0)
    for tensor in empty:
        mean, deviation = (float(word) for word in tensor.doc_string.split()[1:])
        values = mean + deviation * rng.standard_normal(list(tensor.dims), np.float32)
        if values.ndim == 4 and values[0].size > 25:
            # A filter that does not sum to zero adds a constant to every row, which would hide errors.
            values -= values.mean((1, 2, 3), keepdims=True)
        tensor.raw_data = values.tobytes()
        tensor.ClearField("doc_string")
    onnx.save(model, folder / path.name)
    return folder / path.name


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits.astype(np.float64).ravel() - logits.max())
    return np.asarray(powers / powers.sum())


def reference_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def random_row(
    graph: onnx.GraphProto, value: onnx.ValueInfoProto, sizes: Mapping[str, int], seed: int
) -> np.ndarray:
    dims = value.type.tensor_type.shape.dim
    unknown = [dim.dim_param or "?" for dim in dims[1:] if not dim.dim_value and dim.dim_param not in sizes]
    if unknown:
        raise BenchError(f"the input '{value.name}' has an open dimension: add --size {unknown[0]}=N")
    shape = [dim.dim_value or (sizes[dim.dim_param] if axis else 1) for axis, dim in enumerate(dims)]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    rng = np.random.default_rng([seed, *value.name.encode()])
    if dtype.kind == "f":
        # Pooling averages plain noise away, so each row's channels get a gain and an offset of their own.
        channels = [size if axis == 1 else 1 for axis, size in enumerate(shape)]
        noise = rng.standard_normal(shape) * rng.uniform(0.5, 1.5, channels) + rng.uniform(-1, 1, channels)
        return np.asarray(noise, dtype)
    if "mask" in value.name:
        return np.ones(shape, dtype)
    tables = {
        node.input[0] for node in graph.node if node.op_type == "Gather" and node.input[1] == value.name
    }
    limit = min(
        (t.dims[0] for t in graph.initializer if t.name in tables), default=256 if dtype == np.uint8 else 2
    )
    return np.asarray(rng.integers(0, limit, shape), dtype)


def row_order(batch: int) -> list[int]:
    """Which distinct row stands at each place. It has no period, so that a shifted row shows."""
    return [*range(DISTINCT_ROWS), *np.random.default_rng(0).integers(0, DISTINCT_ROWS, batch)][:batch]


def rounded(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float16).astype(x.dtype) if x.dtype.kind == "f" else x


def with_rounded_weights(path: Path) -> bytes:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(rounded(onnx.numpy_helper.to_array(tensor)), tensor.name)
        )
    return bytes(model.SerializeToString())


def spread_of(right: list[np.ndarray]) -> float:
    """The largest difference between two rows' right results, which is what errors are measured by."""
    return float(np.abs(right[0] - right[1]).max(initial=0) or np.abs(right[0]).max(initial=1e-30))


def unsteadiness(results: list[list[np.ndarray]], moved: list[list[np.ndarray]]) -> np.ndarray:
    """How far each row's outputs have moved from its right results, in the measure of ERROR_LIMITS."""
    worst = np.zeros(len(results))
    for index in range(len(results[0])):
        right = [result[index].astype(np.float32) for result in results]
        for place, (expected, result) in enumerate(zip(right, moved, strict=True)):
            if result[index].shape == expected.shape:
                error = np.abs(result[index] - expected).max(initial=0) / spread_of(right)
                worst[place] = max(worst[place], error)
    return worst


def redraw_chaotic_rows(
    model: Path, session: onnxruntime.InferenceSession, rows: list[Arrays], draw: Callable[[int], Arrays]
) -> list[list[np.ndarray]]:
    """A deep network with drawn weights is chaotic on some rows, which defeats a check. Returns results."""
    probe = reference_session(with_rounded_weights(model))

    def probed(row: Arrays) -> list[np.ndarray]:
        return list(probe.run(None, {name: rounded(x) for name, x in row.items()}))

    results, moved = [session.run(None, row) for row in rows], [probed(row) for row in rows]
    for redraws in range(MOST_REDRAWS):
        errors = unsteadiness(results, moved)
        if errors.max() <= STEADY:
            if redraws:
                print(f"{model.name}: {redraws} rows were too chaotic for a check", file=sys.stderr)
            return results
        place = int(errors.argmax())
        rows[place] = draw(DISTINCT_ROWS + SAMPLE_ROWS + redraws)
        results[place], moved[place] = session.run(None, rows[place]), probed(rows[place])
    raise BenchError(f"{model.name} is too chaotic for a check, with its weights drawn")


@dataclass
class Workload:
    model: Path
    rows: list[Arrays]
    results: list[list[np.ndarray]]  # ONNX Runtime's outputs for each row
    batched: set[str]  # the inputs with an open leading dimension
    samples: list[Arrays]  # other rows, to calibrate on

    @classmethod
    def prepare(cls, path: Path, folder: Path, sizes: Mapping[str, int]) -> "Workload":
        graph = onnx.load(path, load_external_data=False).graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]

        def draw(seed: int) -> Arrays:
            return {value.name: random_row(graph, value, sizes, seed) for value in inputs}

        rows = [draw(seed) for seed in range(DISTINCT_ROWS)]
        model = with_weights(path, folder)
        session = reference_session(model)
        if model != path and any(x.dtype in (np.float32, np.float64) for x in rows[0].values()):
            results = redraw_chaotic_rows(model, session, rows, draw)
        else:
            results = [session.run(None, row) for row in rows]
        batched = {v.name for v in inputs for dim in v.type.tensor_type.shape.dim[:1] if not dim.dim_value}
        return cls(model, rows, results, batched, [draw(DISTINCT_ROWS + k) for k in range(SAMPLE_ROWS)])

    def write_samples(self, folder: Path) -> Path:
        for index, sample in enumerate(self.samples):
            for name, array in sample.items():
                (folder / name).mkdir(parents=True, exist_ok=True)
                np.save(folder / name / f"{index}.npy", array)
        return folder

    def feeds(self, batch: int) -> Arrays:
        if batch > 1 and not self.batched:
            raise BenchError(f"{self.model.name} has no open leading dimension, so its batch is 1")
        return {
            name: np.concatenate([self.rows[i][name] for i in row_order(batch)])
            if name in self.batched
            else x
            for name, x in self.rows[0].items()
        }

    def check(self, outputs: list[np.ndarray], batch: int, precision: str) -> float:
        """Compares row by row. Returns the largest error, in the measure of ERROR_LIMITS."""
        worst = 0.0
        for index, output in enumerate(outputs):
            right = [result[index].astype(np.float32) for result in self.results]
            spread = spread_of(right)
            rows = np.array_split(output, batch) if batch > 1 else [output]
            for place, (row, which) in enumerate(zip(rows, row_order(batch), strict=True)):
                if row.shape != right[which].shape:
                    raise BenchError(f"output {index} has the wrong shape, {output.shape}")
                error = float(np.abs(row - right[which]).max(initial=0)) / spread
                if not error <= ERROR_LIMITS[precision]:
                    raise BenchError(
                        f"output {index}, row {place} is off by {error:.3g} of the difference between rows"
                    )
                worst = max(worst, error)
        return worst
