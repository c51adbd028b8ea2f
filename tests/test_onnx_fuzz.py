"""The importer under libFuzzer, ASan and UBSan. KILN_FUZZ_SECONDS sets how long it runs."""

import os
import shutil
import subprocess

import pytest
import test_onnx_control as control
import test_onnx_operators as operators
from support import BUILD, ROOT
from test_onnx_cases import CASES, NAMES

FLAGS = "-O1 -g -w -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"


def write_seeds(folder):
    for name in NAMES:
        if "expanded" not in name:
            shutil.copy(CASES / f"test_{name}" / "model.onnx", folder / name)
    for index, text in enumerate(control.MODELS.values()):
        (folder / f"control{index}").write_bytes(control.model(text))
    for index, name in enumerate(operators.CASES):
        g = operators.graph_of(name)
        shape, dtype = g.inputs["x"]
        g.input("x", [shape[0], *(operators.SIZES[0].get(size, size) for size in shape[1:])], dtype)
        (folder / f"operator{index}").write_bytes(g.bytes())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="libFuzzer needs clang")
def test_importer_survives_fuzzing(tmp_path):
    folder = BUILD / "fuzz"
    settings = ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_C_FLAGS={FLAGS}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-GNinja", *settings], check=True)
    # The tools that the build runs leave their memory to the system.
    tools = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run(["cmake", "--build", folder, "-j2", "--target", "fuzz_onnx"], env=tools, check=True)
    write_seeds(tmp_path)
    limits = [f"-max_total_time={os.environ.get('KILN_FUZZ_SECONDS', '30')}", "-timeout=10", "-max_len=4096"]
    run = subprocess.run(
        [folder / "tests/fuzz/fuzz_onnx", *limits, tmp_path], cwd=folder, capture_output=True, check=False
    )
    assert run.returncode == 0, run.stderr[-6000:].decode(errors="replace")
