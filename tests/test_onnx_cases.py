"""ONNX's own test cases: each one is right, or is refused with a message that names the cause."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorkiln
from onnx import numpy_helper

DATA = Path(onnx.__file__).parent / "backend/test/data"
CASES = Path(os.environ.get("KILN_ONNX_CASES", DATA / "node"))
NAMES = sorted(folder.name.removeprefix("test_") for folder in CASES.iterdir())
# Each line is a case, and the word that its refusal must hold.
REFUSED = dict(line.split() for line in Path(__file__).with_name("onnx_refused.txt").read_text().splitlines())

# The emulator is slow. These reach every primitive.
SAMPLE = {
    "add_bcast", "argmax_keepdims_random", "averagepool_2d_ceil", "concat_2d_axis_1", "constant_pad",
    "conv_with_strides_padding", "cumsum_2d_axis_1", "gemm_all_attributes", "if", "loop11",
    "nonmaxsuppression_two_classes", "scatternd_add", "softmax_axis_1", "top_k",
}  # fmt: skip


def read_tensors(folder, kind):
    files = sorted(folder.glob(f"{kind}_*.pb"), key=lambda file: int(re.findall(r"\d+", file.name)[0]))
    return [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def check_case(folder, device, absolute=1e-7):
    model = onnx.load(folder / "model.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [port.name for port in model.graph.input if port.name not in weights]
    for data in sorted(folder.glob("test_data_set_*")):
        feeds = dict(zip(names, read_tensors(data, "input"), strict=True))
        engine = tensorkiln.build(
            folder / "model.onnx", device=device, examples=feeds, search="heuristic", no_cache=True
        )
        results = engine.run(feeds)
        for port, expected in zip(model.graph.output, read_tensors(data, "output"), strict=True):
            actual = results[port.name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), port.name
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(actual, expected, port.name)
            else:
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(actual, expected, 1e-3, absolute, err_msg=port.name)


def pytest_generate_tests(metafunc):
    if "node_case" in metafunc.fixturenames:
        accepted = [name for name in NAMES if name not in REFUSED]
        on_gpu = accepted if metafunc.config.getoption("--real-gpu") else sorted(SAMPLE)
        cases = [pytest.param(name, "cpu") for name in accepted]
        cases += [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in on_gpu]
        metafunc.parametrize(("node_case", "where"), cases)


def test_node_case(node_case, where):
    check_case(CASES / f"test_{node_case}", where, 1e-3 if node_case.startswith(("dft", "stft")) else 1e-7)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_refused_by_name(name):
    with pytest.raises(tensorkiln.KilnError) as refusal:
        tensorkiln.build(CASES / f"test_{name}" / "model.onnx", device="cpu", no_cache=True)
    if "--const" in str(refusal.value):  # the cause shows once that input is frozen
        with pytest.raises(tensorkiln.KilnError) as refusal:
            check_case(CASES / f"test_{name}", "cpu")
    assert REFUSED[name] in str(refusal.value).partition("model.onnx")[2]


@pytest.mark.parametrize("folder", sorted(CASES.parent.glob("pytorch-*/*")), ids=lambda folder: folder.name)
def test_opset_6_export(folder):
    check_case(folder, "cpu")


def test_cases_from_other_engines_faults(shared, device):
    for folder in sorted((shared / "data/cases").iterdir()):
        check_case(folder, device, 1e-5)
