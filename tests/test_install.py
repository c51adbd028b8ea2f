"""`cmake --install`, as programs outside the checkout use it."""

import os
import re
import subprocess

import pytest
from support import BUILD, ROOT, Graph

PROJECT = """cmake_minimum_required(VERSION 3.22)
project(User C CXX)
find_package(TensorKiln 0.1 REQUIRED)
add_executable(with_shared main.c)
target_link_libraries(with_shared TensorKiln::kiln)
add_executable(with_static main.c)
target_link_libraries(with_static TensorKiln::kiln_static)
add_executable(from_cpp main.cpp)
target_link_libraries(from_cpp TensorKiln::kiln)
"""


def run(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if str(ROOT) not in (BUILD / "cmake_install.cmake").read_text():
        pytest.skip("this build was made elsewhere")
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


def test_only_kiln_symbols_are_exported(prefix):
    for name, table in (("libkiln.so", "--dynamic"), ("libkiln.a", "--extern-only")):
        listing = run("nm", table, "--defined-only", next(prefix.rglob(name)))
        symbols = re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)
        assert "kiln_build" in symbols
        assert [symbol for symbol in symbols if not symbol.startswith("kiln_")] == []


def test_the_installed_command_finds_its_library(prefix):
    assert "build" in run(prefix / "bin" / "kiln", "--help")


@pytest.mark.slow
def test_the_manuals_program_builds_every_way(prefix, tmp_path):
    manual = (ROOT / "docs" / "c-api.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "main.cpp").write_text(
        "#include <kiln_image.h>\nint main() { return kiln_type_size(KILN_INT8) - 1; }"
    )
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    libraries = next(prefix.rglob("libkiln.so")).parent
    env = os.environ | {
        "PKG_CONFIG_PATH": str(libraries / "pkgconfig"),
        "LD_LIBRARY_PATH": str(libraries),
        "CUDA_VISIBLE_DEVICES": "",
    }
    flags = run("pkg-config", "--cflags", "--libs", "tensorkiln", env=env).split()
    run("cc", "main.c", *flags, "-o", "with_pkg_config", cwd=tmp_path)

    g = Graph()
    means = g.Flatten(g.GlobalAveragePool(g.input("input", ["batch", 3, 224, 224])))
    g.output(g.Add(g.MatMul(means, g.weight(3, 1000)), 1.5), "output")
    model = g.save(tmp_path / "model.onnx")
    for program in ("with_shared", "with_static", "with_pkg_config"):
        assert run(tmp_path / program, model, env=env) == "1.5\n"
    run(tmp_path / "from_cpp")
