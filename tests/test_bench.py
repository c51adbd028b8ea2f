"""The benchmark's check must catch what it is there for, and its table must come out."""

import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, Graph, reference, small_resnet

from bench import chart
from bench.command import BenchError
from bench.workload import Workload


@pytest.fixture
def model(tmp_path):
    return small_resnet(size=16, blocks=(1,)).save(tmp_path / "small.onnx")


def test_the_check_sees_shifted_repeated_and_broken_rows(model, tmp_path):
    workload = Workload.prepare(model, tmp_path, {})
    right = reference(model, workload.feeds(12))["output"]
    assert workload.check([right], 12, "fp32") < 1e-4
    broken = right.copy()
    broken[-1, -1] = np.nan
    for wrong in (np.roll(right, 3, 0), right[[0] * 12], broken, right[:-1]):
        with pytest.raises(BenchError):
            workload.check([wrong], 12, "fp16")


def test_the_table_has_a_row_for_each_case_and_a_failure_fails(model):
    command = [
        sys.executable,
        "-m",
        "bench.table",
        f"{model}:1,5:fp32",
        "absent:1",
        "--device=cpu",
        "--duration=0",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    assert [row[:3] for row in rows] == [
        ["small.onnx", "1", "FP32"],
        ["small.onnx", "5", "FP32"],
        ["absent", "1", "FP16"],
    ]
    assert float(rows[1][3]) > 0 and rows[2][3] == "failed" and result.returncode == 1


def prepare_with_gain(g, folder, gain):
    next(t for t in g.initializers if len(t.dims) == 3).doc_string = f"normal {gain} 0"
    (folder / "filled").mkdir(exist_ok=True)
    return Workload.prepare(g.save(folder / "waves.onnx"), folder / "filled", {})


def prepare_waves(folder, gain):
    """Rounding the gain to FP16 shifts the waves, but only where the input passes a half."""
    g = Graph()
    x = g.input("x", [1, 1, 4])
    g.output(g.Add(x, g.Sin(g.Mul(g.Floor(g.Relu(g.Add(x, x))), g.weight(1, 1, 4)))))
    return prepare_with_gain(g, folder, gain)


def test_only_rows_that_rounded_weights_upset_are_drawn_again(tmp_path, capsys):
    assert max(row["x"].max() for row in prepare_waves(tmp_path, 1.0).rows) > 0.5
    assert "chaotic" not in capsys.readouterr().err
    workload = prepare_waves(tmp_path, 2049.0)
    assert "rows were too chaotic" in capsys.readouterr().err
    assert max(row["x"].max() for row in workload.rows) < 0.5
    assert workload.check([workload.rows[0]["x"]], 1, "fp32") == 0


def test_a_network_that_is_chaotic_on_every_row_is_refused(tmp_path):
    g = Graph()
    g.output(g.Sin(g.Mul(g.input("x", [1, 4, 8]), g.weight(1, 4, 8))))
    with pytest.raises(BenchError, match="too chaotic"):
        prepare_with_gain(g, tmp_path, 2049.0)


def test_the_readmes_chart_shows_the_published_figures():
    assert chart.CHART.read_text() == chart.chart(), "draw it again: python -m bench.chart"
