"""Tests on a local Ray of two workers. test_integration_ray.py runs them, in a network namespace."""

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
from support import ROOT, assert_close, reference
from tensorkiln.ray import Predictor
from test_integration_ray import layer

LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="module")
def ray():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_integration_ray.py instead"
    # Ray's sockets lie in its folder, and so need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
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
        import ray  # it reads the settings as it is imported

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
