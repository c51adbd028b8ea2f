"""Version 1 of the engine format is frozen: the files in engines/ must load and run in every release."""

import ctypes
import logging
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorkiln
from support import assert_close

pytest_plugins = ["emulator.fixtures"]

ENGINES = Path(__file__).parent / "engines"


def check(engine, name, tolerance=2e-4):
    arrays = np.load(ENGINES / f"{name}.npz")
    outputs = engine.run({key: arrays[key] for key in engine.inputs})
    assert_close(outputs, {key: arrays[key] for key in arrays if key not in engine.inputs}, tolerance)


def kinds(steps):
    return {step["kind"] for step in steps}.union(
        *(kinds(b) for step in steps for b in step.get("bodies", []))
    )


def test_a_cpu_engine():
    check(tensorkiln.load(ENGINES / "cpu.engine"), "cpu")


def test_a_calibrated_engine():
    engine = tensorkiln.load(ENGINES / "calibrated.engine")
    assert engine.describe()["precision"] == "int8"
    check(engine, "calibrated", 3e-2)


def test_a_plan_of_library_calls(gpu, libraries):
    engine = tensorkiln.load(ENGINES / "library.engine")
    assert not engine.describe()["portable"]
    check(engine, "library")


@pytest.mark.parametrize(
    ("name", "target", "steps"),
    [
        ("control", "compute_80", {"launch", "if", "loop", "read_size"}),
        ("hopper", "sm_90", {"launch"}),
        ("posted", "compute_80", {"launch"}),
    ],
)
def test_plans_of_real_kernels(gpu, real_gpu, monkeypatch, caplog, name, target, steps):
    """A card that they suit runs them as they are. The emulator cannot, and builds from the model in them."""
    description = tensorkiln.load(ENGINES / f"{name}.engine", device="none").describe()
    assert description["target"] == target
    assert kinds(description["buckets"][0]["steps"]) >= steps
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("KILN_EMULATOR_SM", "75")
    engine = tensorkiln.load(ENGINES / f"{name}.engine")
    if not real_gpu or "H100" in engine.device_name:
        assert ("made again" in caplog.text) != real_gpu
    check(engine, name, 4e-3)


# ---- Room to grow, by the words of docs/engine-format.md ----


class Hash(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 2),)


def xxh3(data):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    return bytes(function(data, ctypes.c_size_t(len(data))))


def rewritten(data, added=(), tail=b""):
    """With more sections, each a tag, a flag and bytes, and with `tail` after the content of the others."""
    entries = [struct.unpack_from("<4sIQQ", data, 40 + 24 * i) for i in range(data[12])]
    sections = [(tag, flag, data[at : at + size] + tail) for tag, flag, at, size in entries] + list(added)
    start = 40 + 24 * len(sections)
    table = content = b""
    for tag, flag, section in sections:
        content += bytes(-(start + len(content)) % 64)
        table += struct.pack("<4sIQQ", tag, flag, start + len(content), len(section))
        content += section
    head = data[:12] + struct.pack("<IQ", len(sections), start + len(content))
    return head + xxh3(xxh3(bytes(16) + xxh3(head)) + xxh3(table + content)) + table + content


def test_what_a_later_release_adds_is_passed_over():
    data = rewritten((ENGINES / "cpu.engine").read_bytes(), [(b"NEXT", 0, b"news")], tail=b"\xff\x01")
    check(tensorkiln.load(data), "cpu")


def test_an_essential_addition_is_refused():
    data = rewritten((ENGINES / "cpu.engine").read_bytes(), [(b"NEXT", 1, b"news")])
    with pytest.raises(tensorkiln.KilnError, match="needs a later release"):
        tensorkiln.load(data)
