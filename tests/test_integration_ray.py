"""The predictor, alone and on a local Ray of two workers."""

import json
import os
import signal
import socket
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorkiln
from support import ROOT, Graph, assert_close, reference
from tensorkiln.ray import Predictor

LOOPBACK = "127.0.0.1"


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


@pytest.fixture
def ray(monkeypatch):
    # Ray's sockets lie in its folder, and so need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks the clouds' metadata services where it is, even with usage
        # reporting off.
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray to the loopback address
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT)]),
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        ray = pytest.importorskip("ray", reason="`make test-all` installs Ray")
        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _node_ip_address=LOOPBACK,
            _temp_dir=folder,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


@pytest.mark.slow
def test_a_killed_worker_loses_and_repeats_no_row(ray, tmp_path):
    class Doomed(Predictor):
        def __call__(self, batch):
            result = super().__call__(batch) | {"worker": np.full(len(batch["id"]), os.getpid())}
            if 250 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    g = layer()
    x = g.feeds(batch=800)["x"]
    rows = (
        ray.data.from_items([{"id": i, "x": row} for i, row in enumerate(x)], override_num_blocks=8)
        .map_batches(
            Doomed,
            fn_constructor_args=[tensorkiln.build(g.bytes(), device="cpu")],
            batch_size=40,
            compute=ray.data.ActorPoolStrategy(size=2),
        )
        .take_all()
    )
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(800))
    assert rows[250]["worker"] != int((tmp_path / "killed").read_text())
    assert_close(np.stack([row["y"] for row in rows]), reference(g, {"x": x})["y"])


@pytest.mark.slow
def test_the_serve_example_batches_requests(ray, tmp_path):
    from ray import serve

    from examples.ray_serve import application

    g = layer()
    g.output(g.Expand(g.Size("x"), g.Shape("x")), "elements")  # shows how many rows ran together
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": LOOPBACK, "port": port})
    serve.run(application({"model": str(g.save(tmp_path / "model.onnx")), "gpus": "0", "replicas": "2"}))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(row):
        try:
            with direct.open(f"http://{LOOPBACK}:{port}", json.dumps({"x": row}).encode(), 60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code

    feeds = g.feeds(batch=96)
    try:
        with ThreadPoolExecutor(32) as pool:
            refused, *replies = pool.map(post, [[1.0], *feeds["x"].tolist()])
    finally:
        serve.shutdown()
    assert refused == 400
    assert_close(np.float32([reply["y"] for reply in replies]), reference(g, feeds)["y"])
    assert max(reply["elements"][0] for reply in replies) > 4
