"""Times maps, reductions, transposes and concatenations on large tensors, against the card's bandwidth."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import tensorkiln

from .command import Arrays, BenchError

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
    "ragged column means": ("T[67108,1000] a", "T[1,1000]", "y = ReduceMean<axes=[0]>(a)"),
    "pixel means": ("T[64,12544,144] a", "T[64,1,144]", "y = ReduceMean<axes=[1]>(a)"),
    "unaligned column means": ("T[67041,1001] a", "T[1,1001]", "y = ReduceMean<axes=[0]>(a)"),
    "plane means": ("T[640,2048,7,7] a", "T[640,2048,1,1]", "y = GlobalAveragePool(a)"),
    "maximum of all": ("T[67108864] a", "T[1]", "y = ReduceMax(a)"),
    "softmax": ("T[65536,1024] a", "T[65536,1024]", "y = Softmax(a)"),
    "odd softmax": ("T[300000,197] a", "T[300000,197]", "y = Softmax(a)"),
    "short softmax": ("T[3000000,21] a", "T[3000000,21]", "y = Softmax(a)"),
    "long softmax": ("T[512,128256] a", "T[512,128256]", "y = Softmax(a)"),
    "channel softmax": ("T[2,150,512,512] a", "T[2,150,512,512]", "y = Softmax<axis=1>(a)"),
    "column softmax": ("T[65536,1024] a", "T[65536,1024]", "y = Softmax<axis=0>(a)"),
    "layer norm": ("T[65536,768] a, T[768] b, T[768] c", "T[65536,768]", "y = LayerNormalization(a, b, c)"),
    "instance norm": (
        "T[16,64,256,256] a, T[64] b, T[64] c",
        "T[16,64,256,256]",
        "y = InstanceNormalization(a, b, c)",
    ),
}
ELEMENTS = {"float": np.float32, "float16": np.float16}
NOISE = np.random.default_rng(0).standard_normal(100_003)
SAMPLE_STEP = 1009


def prepare(name: str, element: str) -> tuple[tensorkiln.Engine, Arrays, np.ndarray]:
    """The engine, its inputs, and a sample of what the CPU makes of them."""
    inputs, output, nodes = CASES[name]
    ports = f"({inputs}) => ({output} y)".replace("T[", f"{element}[")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> case {ports} {{ {nodes} }}')
    noise = NOISE.astype(ELEMENTS[element])
    feeds = {
        port.name: np.resize(noise, [d.dim_value for d in port.type.tensor_type.shape.dim])
        for port in model.graph.input
    }
    expected = tensorkiln.build(model.SerializeToString(), device="cpu").run(feeds)["y"]
    engine = tensorkiln.build(model.SerializeToString(), device="cuda", search="heuristic")
    return engine, feeds, expected.ravel()[::SAMPLE_STEP].astype(np.float32)


def bytes_per_second(name: str, engine: tensorkiln.Engine, feeds: Arrays, expected: np.ndarray) -> float:
    context = engine.context()
    result = context.run(feeds)["y"]
    if not np.abs(result.ravel()[::SAMPLE_STEP] - expected).max() <= 2e-3 * np.abs(expected).max():
        raise BenchError(f"{name} in {result.dtype} differs from the CPU's result")
    moved = result.nbytes + sum(array.nbytes for array in feeds.values())
    return float(moved / (1e-3 * context.time(feeds, 200)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.bandwidth", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {'; '.join(CASES)}")
    parser.add_argument("--peak", type=float, default=3000, help="GB/s that the card sustains (an H100's)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print("| Case | FP32, GB/s | FP16, GB/s |\n|---|---|---|")
    with ThreadPoolExecutor(4) as pool:  # all is built first, so that nothing disturbs a timing
        jobs = {
            name: [pool.submit(prepare, name, each) for each in ELEMENTS] for name in arguments.cases or CASES
        }
    for name in list(jobs):
        rates = [bytes_per_second(name, *job.result()) / 1e9 for job in jobs.pop(name)]
        print("|", name, *(f"| {rate:.0f} ({rate / arguments.peak:.0%})" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchError, tensorkiln.KilnError) as error:
        sys.exit(str(error))
