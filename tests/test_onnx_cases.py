"""ONNX's own test cases: each one is right, or is refused with a message that names the cause."""

import os
import re
import tempfile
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
ACCEPTED = [name for name in NAMES if name not in REFUSED]

# The emulator is slow. These reach every primitive.
SAMPLE = {
    "add_bcast", "argmax_keepdims_random", "averagepool_2d_ceil", "concat_2d_axis_1", "constant_pad",
    "conv_with_strides_padding", "cumsum_2d_axis_1", "gemm_all_attributes", "if", "loop11",
    "nonmaxsuppression_two_classes", "scatternd_add", "softmax_axis_1", "top_k",
}  # fmt: skip


# Each has its own way into or out of a file: scalars, empty tensors, frozen inputs, types that NumPy lacks.
COMMAND_SAMPLE = {
    "add_uint8", "and2d", "cast_BFLOAT16_to_FLOAT", "cast_FLOAT_to_BFLOAT16", "cast_FLOAT_to_FLOAT8E4M3FN",
    "cast_FLOAT8E5M2_to_FLOAT16", "constant", "nonzero_example", "range_float_type_positive_delta",
    "reduce_sum_empty_set", "reshape_allowzero_reordered", "size", "split_zero_size_splits_opset18", "top_k",
}  # fmt: skip


def tensor_files(folder, kind):
    return sorted(folder.glob(f"{kind}_*"), key=lambda file: int(re.findall(r"\d+", file.name)[0]))


def read_tensor(file):
    return np.load(file) if file.suffix == ".npy" else numpy_helper.to_array(onnx.load_tensor(file))


def in_process(device):
    def run(model, files):
        feeds = {name: read_tensor(file) for name, file in files.items()}
        engine = tensorkiln.build(model, device=device, examples=feeds, search="heuristic", no_cache=True)
        return engine.run(feeds).values()

    return run


def through_command(kiln, device, scratch):
    def run(model, files):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        inputs = [f"--input={name}={file}" for name, file in files.items()]
        kiln("run", model, *inputs, "--device", device, "--output-dir", folder)
        return map(read_tensor, tensor_files(folder, "output"))

    return run


def check_case(folder, run, absolute=1e-7):
    model = onnx.load(folder / "model.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [port.name for port in model.graph.input if port.name not in weights]
    for data in sorted(folder.glob("test_data_set_*")):
        results = run(folder / "model.onnx", dict(zip(names, tensor_files(data, "input"), strict=True)))
        for port, actual, file in zip(model.graph.output, results, tensor_files(data, "output"), strict=True):
            expected = read_tensor(file)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), port.name
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(actual, expected, port.name)
            else:
                wide = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(*wide, 1e-3, absolute, err_msg=port.name)


def check_node_case(name, run):
    check_case(CASES / f"test_{name}", run, 1e-3 if name.startswith(("dft", "stft")) else 1e-7)


def pytest_generate_tests(metafunc):
    if "node_case" in metafunc.fixturenames:
        on_gpu = ACCEPTED if metafunc.config.getoption("--real-gpu") else sorted(SAMPLE)
        cases = [pytest.param(name, "cpu") for name in ACCEPTED]
        cases += [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in on_gpu]
        metafunc.parametrize(("node_case", "where"), cases)


def test_node_case(node_case, where):
    check_node_case(node_case, in_process(where))


@pytest.mark.parametrize("name", sorted(COMMAND_SAMPLE))
def test_sample_through_the_command(name, kiln, tmp_path):
    check_node_case(name, through_command(kiln, "cpu", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_all_through_the_command(name, kiln, device, real_gpu, tmp_path):
    if device != "cpu" and not real_gpu and name not in SAMPLE:
        pytest.skip("the emulator runs a sample")
    check_node_case(name, through_command(kiln, device, tmp_path))


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_refused_by_name(name):
    with pytest.raises(tensorkiln.KilnError) as refusal:
        tensorkiln.build(CASES / f"test_{name}" / "model.onnx", device="cpu", no_cache=True)
    if "--const" in str(refusal.value):  # the cause shows once that input is frozen
        with pytest.raises(tensorkiln.KilnError) as refusal:
            check_node_case(name, in_process("cpu"))
    assert REFUSED[name] in str(refusal.value).partition("model.onnx")[2]


@pytest.mark.parametrize(
    "name", ["identity_sequence", "identity_opt", "sequence_insert_at_front", "equal_string"]
)
def test_command_names_the_kind_of_input_it_refuses(name, kiln, tmp_path):
    folder = CASES / f"test_{name}"
    given = (
        f"--input={onnx.load(folder / 'model.onnx').graph.input[0].name}={folder}/test_data_set_0/input_0.pb"
    )
    result = kiln("run", folder / "model.onnx", given, "--output-dir", tmp_path, status=1)
    assert REFUSED[name] in result.stderr.rpartition(folder.name)[2]


@pytest.mark.parametrize("folder", sorted(CASES.parent.glob("pytorch-*/*")), ids=lambda folder: folder.name)
def test_opset_6_export(folder):
    check_case(folder, in_process("cpu"))


def test_cases_from_other_engines_faults(shared, device):
    for folder in sorted((shared / "data/cases").iterdir()):
        check_case(folder, in_process(device), 1e-5)
