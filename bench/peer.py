"""Turns an ONNX model into a list of steps that a peer framework can run at its best.

A peer gets fixed shapes, its input in the precision under test and channels-last, and no attention mask.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from .command import Arrays, BenchError

PEERS = ("cudnn", "compile", "max-autotune", "xla")


@dataclass
class Step:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass
class Program:
    steps: list[Step]
    weights: Arrays
    numbers: dict[str, Any]  # shapes, axes and scalars, as Python values
    outputs: list[str]

    def run(self, operators: Mapping[str, Callable[..., Any]], tensors: Mapping[str, Any]) -> list[Any]:
        values = {"": None, **self.numbers, **tensors}
        for step in self.steps:
            result = operators[step.op](*[values[name] for name in step.inputs], **step.attributes)
            values.update(zip(step.outputs, result if len(step.outputs) > 1 else [result], strict=True))
        return [values[name] for name in self.outputs]

    def require(self, operators: Mapping[str, Callable[..., Any]]) -> None:
        missing = {step.op for step in self.steps} - set(operators)
        if missing:
            raise BenchError(f"this peer's table lacks {', '.join(sorted(missing))}")


def fold_shapes(path: Path, feeds: Arrays) -> onnx.GraphProto:
    """With the input shapes fixed, ONNX Runtime's basic level folds all shape arithmetic and batch norms."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in model.graph.input:
        if value.name in feeds:
            for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True):
                dim.dim_value = size
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        options.log_severity_level = 3
        options.add_session_config_entry("session.disable_prepacking", "1")
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath).graph


def load_program(path: Path, feeds: Arrays) -> Program:
    graph = fold_shapes(path, feeds)
    outputs = [value.name for value in graph.output]
    needed, steps = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            inputs = node.input[:3] if node.op_type == "Attention" else node.input[:]
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            steps.append(Step(node.op_type, inputs, node.output[:], attributes))
            needed.update(inputs)
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name in needed}
    numbers = {name: x.tolist() for name, x in constants.items() if x.dtype.kind != "f" or x.ndim == 0}
    weights = {name: x for name, x in constants.items() if name not in numbers}
    return Program(steps[::-1], weights, numbers, outputs)


def take_slice(
    x: Any, starts: list[int], ends: list[int], axes: list[int], steps: list[int] | None = None
) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes):
        index[axis] = slice(starts[i], min(ends[i], x.shape[axis]), steps[i] if steps else 1)
    return x[tuple(index)]


# What both frameworks spell alike.
COMMON_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda x, y: x + y,
    "Mul": lambda x, y: x * y,
    "MatMul": lambda x, y: x @ y,
    "Slice": take_slice,
    "Flatten": lambda x, **_: x.reshape(x.shape[0], -1),
    "Reshape": lambda x, shape, **_: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "ReduceMean": lambda x, axes, keepdims=1, **_: x.mean(tuple(axes), keepdims=bool(keepdims)),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
}


def time_peer(
    peer: str, model: Path, feeds: Arrays, precision: str, device: str
) -> tuple[float, list[np.ndarray]]:
    """Milliseconds for one run, and its outputs. Each framework is imported only by those who ask for it."""
    program = load_program(model, feeds)
    if peer == "xla":
        from . import xla_peer

        return xla_peer.measure(program, feeds, precision, device)
    from . import torch_peer

    return torch_peer.measure(program, feeds, precision, device, peer)
