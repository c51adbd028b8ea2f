"""Times maps, reductions, transposes and concatenations on large tensors, against the card's bandwidth."""

import argparse
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from .command import BenchError, kiln, kiln_json, print_table

# Inputs, the output y, and the nodes, in ONNX's text form. T is the element type.
CASES = {
    "add": ("T[67108864] a, T[67108864] b", "T[67108864]", "y = Add(a, b)"),
    "bias, SiLU": (
        "T[256,4096,7,7] a, T[4096,1,1] b",
        "T[256,4096,7,7]",
        "c = Add(a, b) s = Sigmoid(c) y = Mul(c, s)",
    ),
    "odd size": ("T[8191,8191] a", "T[8191,8191]", "y = Relu(a)"),
    "transpose": ("T[8192,8192] a", "T[8192,8192]", "y = Transpose(a)"),
    "odd transpose": ("T[8191,8191] a", "T[8191,8191]", "y = Transpose(a)"),
    "planes to pixels": ("T[64,256,56,56] a", "T[64,56,56,256]", "y = Transpose<perm=[0,2,3,1]>(a)"),
    "RGB to planes": ("T[64,512,512,3] a", "T[64,3,512,512]", "y = Transpose<perm=[0,3,1,2]>(a)"),
    "concat": ("T[262144,96] a, T[262144,160] b", "T[262144,256]", "y = Concat<axis=1>(a, b)"),
    "row means": ("T[65536,1024] a", "T[65536,1]", "y = ReduceMean<axes=[1]>(a)"),
    "column means": ("T[65536,1024] a", "T[1,1024]", "y = ReduceMean<axes=[0]>(a)"),
    "maximum of all": ("T[67108864] a", "T[1]", "y = ReduceMax(a)"),
    "softmax": ("T[65536,1024] a", "T[65536,1024]", "y = Softmax(a)"),
    "odd softmax": ("T[300000,197] a", "T[300000,197]", "y = Softmax(a)"),
    "layer norm": ("T[65536,768] a, T[768] b, T[768] c", "T[65536,768]", "y = LayerNormalization(a, b, c)"),
}
ELEMENT_BYTES = {"float": 4, "float16": 2}


def write_case(name: str, element: str, folder: Path) -> tuple[Path, int]:
    """The model's file, and the bytes of its inputs and output."""
    inputs, output, nodes = CASES[name]
    ports = f"({inputs}) => ({output} y)".replace("T[", f"{element}[")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> case {ports} {{ {nodes} }}')
    path = folder / f"{list(CASES).index(name)}_{element}.onnx"
    onnx.save(model, path)
    shapes = [port.type.tensor_type.shape.dim for port in [*model.graph.input, *model.graph.output]]
    return path, sum(math.prod(d.dim_value for d in shape) for shape in shapes) * ELEMENT_BYTES[element]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.bandwidth", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {'; '.join(CASES)}")
    parser.add_argument("--peak", type=float, default=3000, help="GB/s that the card sustains (an H100's)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    rows = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(8) as pool:
        cases = {
            name: [write_case(name, element, Path(folder)) for element in ELEMENT_BYTES]
            for name in arguments.cases or CASES
        }
        paths = [path for files in cases.values() for path, _ in files]
        list(pool.map(lambda path: kiln("verify", path, "--device=cuda", "--search=heuristic"), paths))
        for name, files in cases.items():
            rates = [
                size / kiln_json("bench", path, "--device=cuda")["median_ms"] / 1e6 for path, size in files
            ]
            rows.append([name, *(f"{rate:.0f} ({rate / arguments.peak:.0%})" for rate in rates)])
    print_table(["Case", *(f"{element}, GB/s" for element in ELEMENT_BYTES)], rows)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
