"""The image pipelines from Python."""

import numpy as np
import pytest
import tensorkiln
from PIL import Image
from support import Graph, assert_close
from tensorkiln import KilnError
from tensorkiln.image import Classifier, Preprocessor, Upscaler, load_image

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def colours(device):
    """Class c scores the mean of channel c."""
    g = Graph()
    g.output(g.Flatten(g.GlobalAveragePool(g.input("x", ["batch", 3, 8, 8]))), "y")
    recipe = "preprocessing: preset=unit fit=stretch"
    return tensorkiln.build(g.bytes(), device=device, search="heuristic", metadata=recipe)


def test_preprocessing_follows_the_engine_then_the_caller(colours):
    planes = PIXELS.transpose(2, 0, 1)[None].astype(np.float32) / 255
    assert_close(np.asarray(Preprocessor(colours)([PIXELS])), planes)
    batch = Preprocessor(colours, "bgr=1")([PIXELS])
    assert_close(np.asarray(colours.run({"x": batch})["y"]), planes[:, ::-1].mean((2, 3)))


def test_files_and_bytes_are_classified_in_order(colours, tmp_path):
    (tmp_path / "labels").write_text("red\ngreen\nblue\n")
    for colour in ("blue", "red"):
        Image.new("RGB", (20, 12), colour).save(tmp_path / f"{colour}.png")
    classify = Classifier(colours, labels=tmp_path / "labels", top=2, softmax="on")
    files = [tmp_path / "blue.png", b"no image", (tmp_path / "red.png").read_bytes()]
    blue, error, red = classify(files, strict=False)
    assert (blue[0].label, red[0].index, len(red)) == ("blue", 0, 2)
    assert blue[0].confidence == pytest.approx(np.e / (np.e + 2), 1e-4)
    assert isinstance(error, KilnError)
    with pytest.raises(KilnError, match=r"\(bytes\)"):
        classify(files)


def test_arrays_and_files_are_upscaled(device, tmp_path):
    g = Graph()
    g.output(g.Resize(g.input("x", [1, 3, 8, 8]), None, [1.0, 1.0, 2.0, 2.0]), "y")
    upscale = Upscaler(tensorkiln.build(g.bytes(), device=device, search="heuristic"), overlap=0)
    doubled = PIXELS.repeat(2, 0).repeat(2, 1)
    assert_close(upscale(PIXELS), doubled)
    Image.fromarray(PIXELS).save(tmp_path / "small.png")
    upscale.files([tmp_path / "small.png"], [tmp_path / "large.png"])
    assert_close(load_image(tmp_path / "large.png"), doubled)
