"""Real exports against ONNX Runtime. Open dimensions run at three sizes from one engine."""

import json
import runpy

import numpy as np
import pytest
import tensorkiln
from PIL import Image, ImageDraw
from support import assert_close, reference

# The smallest, optimum and largest shapes of the models that leave some open.
OPEN_MODELS = {
    "animejanai_compact_x2_fp16": [(1, 3, 8, 9), (1, 3, 17, 24), (1, 3, 32, 40)],
    "espcn_x3": [(1, 1, 224, 224), (2, 1, 224, 224), (3, 1, 224, 224)],
    "ppocr_v2_rec_crnn": [(1, 3, 32, 37), (2, 3, 32, 100), (3, 3, 32, 160)],
    "ppocr_v3_det": [(1, 3, 64, 96), (1, 3, 224, 320), (2, 3, 256, 320)],
    "yunet_n_dynamic": [(1, 3, 160, 192), (2, 3, 256, 320), (3, 3, 288, 320)],
}
FIXED_MODELS = ["deeplabv3_nhwc", "mnist_cntk", "ultraface_rfb320", "vittrack", "yolox_nano"]
IMAGE_SIDES = {
    "convnext_tiny": 224,
    "cspdarknet53": 640,
    "efficientnet_b0": 224,
    "resnet50": 224,
    "unet": 512,
    "vit": 224,
}
GRAPHS = [f"{name}.{form}" for name in [*IMAGE_SIDES, "bert", "sr"] for form in ("opset17", "dynamo")]


@pytest.fixture
def where(device, real_gpu):
    if device != "cpu" and not real_gpu:
        pytest.skip("too large for the emulator: pass --real-gpu")
    return device


def build_for(model, runs, device):
    """`runs` are the feeds at the smallest, optimum and largest shapes, or one set."""
    shapes = {name: tuple(feeds[name].shape for feeds in (runs * 3)[:3]) for name in runs[0]}
    return tensorkiln.build(model, device=device, shapes=shapes, search="heuristic", no_cache=True)


def check(model, runs, device, tolerance=2e-4):
    engine = build_for(model, runs, device)
    for feeds in runs:
        assert_close(engine.run(feeds), reference(model, feeds), tolerance)


def pixels(shared, model, shape, dtype):
    """Detectors answer noise with zeros, so they get what they look for: a page of text, or a person."""
    if model == "ppocr_v3_det":
        picture = Image.new("RGB", (shape[3], shape[2]), "white")
        ImageDraw.Draw(picture).text((4, 16), "Kiln fires 42", "black", font_size=shape[3] // 8)
        values = np.asarray(picture) / 127.5 - 1
    elif model in ("yolox_nano", "yunet_n_dynamic"):
        values = np.asarray(Image.open(shared / "data/imagenet/457.jpg").convert("RGB").resize(shape[:1:-1]))
    else:
        return np.random.default_rng(0).random(shape).astype(dtype)
    return np.stack([np.roll(values.transpose(2, 0, 1), 5 * i, 2) for i in range(shape[0])]).astype(dtype)


@pytest.mark.parametrize("name", [*OPEN_MODELS, *FIXED_MODELS])
def test_trained_model(name, shared, where):
    inputs = json.loads((shared / "data/models/inputs.json").read_text())[name]
    runs = [
        {key: pixels(shared, name, size or shape, dtype) for key, (dtype, shape) in inputs.items()}
        for size in OPEN_MODELS.get(name, [None])
    ]
    check(shared / f"data/models/{name}.onnx", runs, where, 4e-3 if name.endswith("fp16") else 2e-4)


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_voice_detector_with_branches_on_data_and_shapes(rate, samples, shared, where):
    rng = np.random.default_rng(0)
    runs = [
        {
            "input": rng.standard_normal((batch, samples), np.float32) / 4,
            "state": rng.standard_normal((2, batch, 128), np.float32) / 4,
            "sr": np.array(rate),
        }
        for batch in (1, 2, 5)
    ]
    check(shared / "data/models/silero_vad.onnx", runs, where)


def test_quantised_model_agrees_in_direction(shared, where):
    model = shared / "data/models/mobilenetv2_qdq.onnx"
    engine = tensorkiln.build(model, device=where, search="heuristic", no_cache=True)
    cosines = []
    for photo in sorted((shared / "data/imagenet").glob("*.jpg"))[::125]:
        rgb = (np.asarray(Image.open(photo).convert("RGB")) / 255 - [0.485, 0.456, 0.406]) / [
            0.229,
            0.224,
            0.225,
        ]
        feeds = {"input": rgb.transpose(2, 0, 1)[None].astype(np.float32)}
        (ours,), (theirs,) = engine.run(feeds).values(), reference(model, feeds).values()
        cosines.append(np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs))
    assert np.mean(cosines) >= 0.975


def graph_feeds(network, batch):
    rng = np.random.default_rng(batch)
    if network == "bert":
        tokens = 11 * batch
        mask = np.arange(tokens) < tokens - 3 * np.arange(batch)[:, None]
        return {"input_ids": rng.integers(0, 30000, mask.shape), "attention_mask": mask.astype(np.int64)}
    side = IMAGE_SIDES.get(network)
    return {"input": rng.standard_normal((batch, 3, side or 9 * batch, side or 14 * batch), np.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GRAPHS, "bert.opset23", "vit.opset23"])
def test_exported_graph(name, shared, where):
    model = runpy.run_path(shared / "graphs/fill.py")["fill"](
        shared / f"graphs/{name}.onnx"
    ).SerializeToString()
    check(model, [graph_feeds(name.partition(".")[0], batch) for batch in (1, 2, 3)], where)
