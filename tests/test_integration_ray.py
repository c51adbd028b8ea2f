"""The predictor, alone and on a local Ray of two workers."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import tensorkiln
from support import ROOT, Graph, assert_close, reference
from tensorkiln.ray import Predictor


def layer(rows="batch"):
    g = Graph()
    g.output(g.Tanh(g.linear(g.input("x", [rows, 4]), 4, 3)), "y")
    return g


@pytest.mark.parametrize("rows", [0, 1, 3, 7])
def test_batches_are_split_and_padded_to_fit(rows):
    predictor = Predictor(layer(3).bytes(), device="cpu", columns={"x": "features"})
    x = layer().feeds(batch=rows)["x"]
    result = predictor({"id": np.arange(rows), "features": x.astype(np.float64)})
    assert_close(result, {"id": np.arange(rows)} | reference(layer(), {"x": x}))


def test_every_form_of_model(tmp_path):
    g = layer()
    engine, feeds = tensorkiln.build(g.bytes(), device="cpu"), g.feeds(batch=70)
    engine.save(tmp_path / "engine")
    for model in (engine, engine.to_bytes(), tmp_path / "engine", g.save(tmp_path / "model")):
        assert_close(Predictor(model, device="cpu", keep=["x"])(feeds), feeds | reference(g, feeds))
    with pytest.raises(tensorkiln.KilnError, match="built already, so precision"):
        Predictor(engine, precision="fp16")


def test_batches_that_do_not_fit_are_errors():
    g = Graph()
    g.output(g.Transpose(g.input("x", ["batch", 2], np.uint8)), "y")
    predictor, x = Predictor(g.bytes(), device="cpu"), np.ones((3, 2), np.int64)
    for batch, message in [
        ({"z": x}, "lacks the columns"),
        ({"x": x, "y": x}, "would replace"),
        ({"x": 300 * x}, "uint8 cannot hold"),
        ({"x": x}, "not one row for each of 3"),
    ]:
        with pytest.raises(tensorkiln.KilnError, match=message):
            predictor(batch)


@pytest.mark.slow
def test_on_a_local_ray():
    """Serve's replicas listen on every interface, whatever the settings, so Ray gets loopback alone."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed: `make test-all` does that")
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trial = subprocess.run([*isolated, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made here: {trial.stderr.strip()}")
    tests = [sys.executable, "-m", "pytest", "tests/ray_cluster.py"]
    subprocess.run([*isolated, *tests], cwd=ROOT, timeout=600, check=True)
