"""A terse builder of ONNX graphs with seeded weights.

g = Graph()
x = g.input("x", ["batch", 8, 6, 6])
g.output(g.Relu(g.conv(x, 8, 16, 3, pads=[1] * 4)), "y")
feeds = g.feeds(batch=3)
assert_close(tensorkiln.build(g.bytes(), examples=feeds).run(feeds), reference(g, feeds))
"""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper


def random_array(rng, shape, dtype=np.float32):
    """Standard normal floats, integers from 0 to 9, or fair booleans."""
    kind = np.dtype(dtype).kind
    if kind in "iub":
        return np.asarray(rng.integers(0, 2 if kind == "b" else 10, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


class Graph:
    """Tensors are their names. A capitalised method is an operator: g.Add(x, 1.0), g.Split(x, outputs=2).

    An operand may be a name, None (left out), an array, or plain numbers (float32 or int64).
    """

    def __init__(self, opset=17, seed=0):
        self.rng = np.random.default_rng(seed)
        self.opsets = {"": opset}
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], {}, []

    def input(self, name, shape, dtype=np.float32):
        """A dimension is a number, or a name that leaves it open."""
        self.inputs[name] = (list(shape), np.dtype(dtype))
        return name

    def constant(self, values, dtype=None):
        array = np.asarray(values, dtype)
        if array.dtype == np.float64 and dtype is None and not isinstance(values, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, scale=1.0, mean=0.0, dtype=np.float32):
        return self.constant(self.rng.standard_normal(shape) * scale + mean, dtype)

    def node(self, op, *operands, outputs=1, name=None, domain="", **attributes):
        """`outputs` is a count or a list of names. One output comes back as a name, several as a list."""
        name = name or f"{op}{len(self.nodes)}"
        if isinstance(outputs, int):
            outputs = [f"{name.lower()}_{i}" for i in range(outputs)]
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain or None, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **options: self.node(op, *operands, **options)

    def conv(self, x, channels, filters, kernel, bias=True, group=1, **attributes):
        """`kernel` is a side or a list of sizes. The weights keep the input's magnitude."""
        shape = [channels // group, *([kernel] * 2 if isinstance(kernel, int) else kernel)]
        operands = [self.weight(filters, *shape, scale=math.prod(shape) ** -0.5)]
        operands += [self.weight(filters, scale=0.1)] if bias else []
        return self.Conv(x, *operands, group=group, **attributes)

    def batch_norm(self, x, channels):
        scale, variance = (self.constant(self.rng.uniform(0.5, 1.5, channels), np.float32) for _ in range(2))
        shift, mean = (self.weight(channels, scale=0.1) for _ in range(2))
        return self.BatchNormalization(x, scale, shift, mean, variance)

    def linear(self, x, features, outputs):
        weights = self.weight(outputs, features, scale=features**-0.5)
        return self.Gemm(x, weights, self.weight(outputs, scale=0.1), transB=1)

    def output(self, tensor, name=None):
        """Exposes a node's result, under a new name if one is given, and returns its name."""
        for node in self.nodes if name else []:
            for names in (node.input, node.output):
                names[:] = [name if each == tensor else each for each in names]
        self.outputs.append(name or tensor)
        return self.outputs[-1]

    def feeds(self, seed=1, **sizes):
        """Random inputs by name; `sizes` closes the open dimensions."""
        rng = np.random.default_rng(seed)
        return {
            name: random_array(rng, [sizes[d] if isinstance(d, str) else d for d in shape], dtype)
            for name, (shape, dtype) in self.inputs.items()
        }

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        model = onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10)
        )
        del model.graph.value_info[:]
        return model

    def bytes(self):
        return self.model().SerializeToString()

    def save(self, path):
        onnx.save(self.model(), path)
        return path
