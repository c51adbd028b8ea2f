"""Pictures and references that the image tests share."""

import io

import numpy as np
from PIL import Image, ImageOps

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def photo(width, height, seed=0, channels=3):
    """Smooth colour under fine noise, with both ends of the range."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (4, 5, channels), np.uint8)
    planes = [Image.fromarray(coarse[..., c]).resize((width, height), Image.BICUBIC) for c in range(channels)]
    pixels = np.clip(np.stack(planes, -1) + rng.normal(0, 25, (height, width, channels)), 0, 255)
    return pixels.astype(np.uint8).squeeze(-1) if channels == 1 else pixels.astype(np.uint8)


def encoded(pixels, kind="JPEG", orientation=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    image.save(file, kind, **options)
    return file.getvalue()


def upright(source):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(source) if isinstance(source, bytes) else source))


def torchvision_crop(image, side, resized):
    """Resize(resized), then CenterCrop(side), as torchvision does them on Pillow's images."""
    width, height = (int(resized * size / min(image.size)) for size in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    image = image.convert("RGB").resize((width, height), Image.BILINEAR)
    return np.asarray(image)[top : top + side, left : left + side]


def normalised(pixels):
    return ((pixels / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)


def softmax(scores):
    exponentials = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def assert_levels(actual, expected, levels=1, name=""):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    assert np.abs(actual - expected).max() <= levels, name
