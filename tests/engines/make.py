"""How the engine files here were made. They stand for users' saved engines, so they are never made again.

    PYTHONPATH=tests python tests/engines/make.py FOLDER_OF_NVRTC_12

Beside each is a .npz of its inputs and of ONNX Runtime's outputs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from support import BUILD, Graph, reference

HERE = Path(__file__).resolve().parent
BATCHES = ["--min-shapes=x:3x8x6x6", "--max-shapes=x:4x8x6x6"]


def convolutions():
    g = Graph()
    x = g.Relu(g.conv(g.input("x", ["batch", 8, 6, 6]), 8, 16, 3, pads=[1] * 4))
    g.output(g.conv(x, 16, 8, 1), "y")
    return g


def body(operator, inputs, *operands):
    """One node, whose result is the last output; a loop's body passes its condition on before that."""
    nodes = [helper.make_node(operator, operands, [operator])]
    outputs = [helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)]
    if inputs:
        nodes.append(helper.make_node("Identity", ["going"], ["again"]))
        outputs.insert(0, helper.make_tensor_value_info("again", TensorProto.BOOL, []))
    return helper.make_graph(
        nodes, operator, [helper.make_tensor_value_info(*each) for each in inputs], outputs
    )


def control():
    """A branch, a loop, and sizes that come from data."""
    g = Graph()
    x = g.input("x", [4])
    total = g.Squeeze(g.MatMul(g.Abs(x), np.ones((4, 1), np.float32)))
    x = g.If(g.Greater(total, 1.0), then_branch=body("Neg", [], x), else_branch=body("Exp", [], x))
    state = [("trip", TensorProto.INT64, []), ("going", TensorProto.BOOL, []), ("v", TensorProto.FLOAT, [4])]
    g.output(
        g.Loop(g.Cast(total, to=TensorProto.INT64), np.array(True), x, body=body("Sin", state, "v")), "y"
    )
    steps = g.Range(0.0, total, 0.5)
    g.output(g.ReduceSum(g.Softmax(g.Mul(g.Unsqueeze(steps, [0]), g.Unsqueeze(steps, [1])))), "z")
    return g


def products():
    """With no kernel of ours, its plan runs as it is on the stand-in for cuBLASLt."""
    g = Graph()
    x = g.Relu(g.linear(g.input("x", ["batch", 16]), 16, 32))
    g.output(g.Add(g.linear(x, 32, 16), "x"), "y")
    return g


def sequences():
    """Its kernels read their sizes from the board."""
    g = Graph()
    x = g.MatMul(g.input("x", ["batch", "tokens", 8]), g.weight(8, 8))
    g.output(g.Softmax(x, axis=2), "y")
    return g


def make(name, g, libraries, *flags):
    feeds = g.feeds(batch=3, tokens=11)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libnvrtc.so.13").write_text("the loader gives up at a file that is no library")
        model = g.save(Path(folder, "model.onnx"))
        Path(folder, "samples/x").mkdir(parents=True)
        np.save(Path(folder, "samples/x/0.npy"), feeds["x"])
        command = [BUILD / "kiln", "build", model, "-o", HERE / f"{name}.engine", "--no-cache", *flags]
        subprocess.run(command, cwd=folder, env={"LD_LIBRARY_PATH": f"{libraries}:{folder}"}, check=True)
    np.savez(HERE / f"{name}.npz", **feeds, **reference(g, feeds))


if __name__ == "__main__":
    nvrtc_12, stand_ins = sys.argv[1], f"{BUILD}/emulator:{BUILD}/emulator/libraries"
    make("cpu", convolutions(), "", "--device=cpu", *BATCHES)
    make("calibrated", convolutions(), "", "--device=cpu", "--precision=int8", "--samples=samples", *BATCHES)
    make("control", control(), nvrtc_12, "--target=compute_80", "--portable")
    flags = ["--precision=fp16", "--tactic-filter=wgmma*", "--pin=Conv0=fp16"]
    make("hopper", convolutions(), nvrtc_12, "--target=sm_90", "--portable", *flags, *BATCHES)
    flags = ["--tactic-sources=cublas", "--search=heuristic", "--max-shapes=x:4x16", "--min-shapes=x:1x16"]
    make("library", products(), stand_ins, "--target=compute_75", *flags)
    flags = ["--portable", "--min-shapes=x:3x11x8", "--max-shapes=x:4x16x8"]
    make("posted", sequences(), nvrtc_12, "--target=compute_80", *flags)
