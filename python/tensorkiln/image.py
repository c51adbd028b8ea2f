"""Images: decoding, preprocessing, and the pipelines behind `kiln classify` and `kiln upscale`.

`preprocessing` is the command's flags as text, such as "preset=unit fit=letterbox". It applies over the
recipe stored in the engine.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_char_p, c_void_p
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _image_library as c
from ._arrays import choose, dense, listed, to_dims, type_number
from ._dlpack import LEGACY_STREAM, Block, DeviceArray
from ._engine import Engine, Source, as_bytes
from ._handle import destroy_with
from ._image_library import image_library
from ._interrupt import run_interruptibly
from ._library import KilnError, Status, decode, encode

__all__ = ["Classifier", "Prediction", "Preprocessor", "Upscaler", "load_image"]

_FORMATS = {1: 0, 3: 1, 4: 3}  # by channels: gray, RGB, RGBA


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str | None
    confidence: float


def _file(source: Source) -> c.ImageFile:
    if isinstance(source, str | os.PathLike):
        return c.ImageFile(encode(source))
    data = as_bytes(source)
    return c.ImageFile(b"(bytes)", data, len(data))


def _files(sources: Iterable[Source]) -> tuple[Any, int]:
    if isinstance(sources, str | bytes | os.PathLike):
        raise TypeError("files are given as a list")
    return listed(c.ImageFile, [_file(source) for source in sources])


def _image(pixels: NDArray[Any]) -> c.Image:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels not in _FORMATS or pixels.dtype not in (np.uint8, np.float32):
        raise KilnError(f"an image is uint8 or float32, H x W x 1, 3 or 4; not {pixels.dtype} {pixels.shape}")
    height, width = pixels.shape[:2]
    return c.Image(pixels.ctypes.data, 0, width, height, _FORMATS[channels], pixels.dtype == np.float32)


def _recipe(preprocessing: str) -> bytes:
    return encode(f"preprocessing: {preprocessing}")


def load_image(source: Source) -> NDArray[np.uint8]:
    """A JPEG or PNG file, or its bytes, as upright H x W x 1, 3 or 4 pixels."""
    image = c.Image()
    image_library().kiln_image_load(byref(_file(source)), byref(image))
    try:
        channels = next(count for count, number in _FORMATS.items() if number == image.format)
        pitch = image.pitch or image.width * channels
        memory = (ctypes.c_uint8 * (pitch * image.height)).from_address(image.data)
        shape = (image.height, image.width, channels)
        return np.ndarray(shape, np.uint8, memory, strides=(pitch, channels, 1)).copy()
    finally:
        image_library().kiln_free(image.data)


class Preprocessor:
    """Resizes and normalises images on an engine's device, into a batch for its first input."""

    def __init__(self, engine: Engine, preprocessing: str = "") -> None:
        kiln = image_library()
        self._engine, self._pointer, self._lock = engine._handle, c_void_p(), threading.Lock()
        self._recipe = kiln.kiln_preprocessing_defaults()
        for text in (encode(engine.metadata), _recipe(preprocessing)):
            kiln.kiln_preprocessing_parse(text, byref(self._recipe))
        kiln.kiln_imager_create(encode(engine.device), byref(self._pointer))
        destroy_with(self, kiln.kiln_imager_destroy, self._pointer)

    def __call__(self, images: Iterable[Any]) -> NDArray[Any] | DeviceArray:
        """From RGB, RGBA or gray host arrays of any sizes. On a GPU the batch stays there."""
        kiln, arrays, tensor = image_library(), [dense(image) for image in images], c.ImageTensor()
        info = next(iter(self._engine.inputs.values()))
        dims = to_dims(info.name, (len(arrays), *info.opt[1:]))
        kiln.kiln_image_tensor_describe(
            type_number(info.name, info.dtype), len(info.opt), dims, byref(tensor)
        )
        rows = 1 if tensor.channels_last else 2
        for axis, side in ((rows, "height"), (rows + 1, "width")):
            if info.min[axis] < info.max[axis] and getattr(self._recipe, side):
                dims[axis] = getattr(self._recipe, side)
                setattr(tensor, side, dims[axis])
        host = np.empty(dims[:4], info.dtype)
        block = None if self._engine.ordinal is None else Block(self._engine, host.nbytes, LEGACY_STREAM)
        tensor.data = block.address if block else host.ctypes.data
        frames, _ = listed(c.Image, [_image(array) for array in arrays])
        with self._lock:
            kiln.kiln_preprocess(self._pointer, frames, byref(self._recipe), byref(tensor), None, None)
        return DeviceArray(block, host.dtype, host.shape, LEGACY_STREAM) if block else host


class _Pipeline:
    def __init__(self, engines: Engine | Sequence[Engine], options: Any, create: Any, destroy: Any) -> None:
        handles = [engine._handle for engine in ([engines] if isinstance(engines, Engine) else engines)]
        self._pointer, self._lock = c_void_p(), threading.Lock()
        create(
            *listed(c_void_p, [handle.pointer for handle in handles]), byref(options), byref(self._pointer)
        )
        destroy_with(self, destroy, self._pointer, handles)

    def _run(
        self, function: Any, arguments: Sequence[Any], read: Callable[[Any], Any], strict: bool
    ) -> list[Any]:
        results = []

        def report(pointer: Any) -> None:
            result = pointer.contents
            error = KilnError(decode(result.error), Status(result.status)) if result.status else None
            if error and strict:
                raise error
            results.append(error or read(result))

        def work(callback: Callable[..., bool]) -> None:
            with self._lock:
                function(self._pointer, *arguments, c.ResultCallback(callback), None, None)

        run_interruptibly(work, report)
        return results


class Classifier(_Pipeline):
    """Classifies files with one engine, or one of the same model for each GPU. `labels` names a file."""

    def __init__(
        self,
        engines: Engine | Sequence[Engine],
        *,
        labels: "str | os.PathLike[str] | None" = None,
        preprocessing: str = "",
        top: int | None = None,
        threshold: float | None = None,
        softmax: Literal["auto", "on", "off"] = "auto",
        decoder: Literal["auto", "cpu", "hardware", "hybrid"] = "auto",
        threads: int = 0,
    ) -> None:
        kiln = image_library()
        options = kiln.kiln_classifier_defaults()
        options.preprocessing, options.threads = _recipe(preprocessing), threads
        options.decoder = choose("decoder", decoder, ("auto", "cpu", "hardware", "hybrid"))
        options.ranking.softmax = choose("softmax", softmax, ("auto", "on", "off"))
        if top is not None:
            options.ranking.top, options.ranking.threshold = top, float("-inf")
        if threshold is not None:
            options.ranking.threshold = threshold
        super().__init__(engines, options, kiln.kiln_classifier_create, kiln.kiln_classifier_destroy)
        count = kiln.kiln_classifier_class_count(self._pointer)
        self._labels: list[str | None] = [None] * count
        if labels is not None:
            names = ctypes.POINTER(c_char_p)()
            kiln.kiln_labels_load(encode(labels), count, byref(names))
            self._labels = [decode(name) for name in names[:count]]
            kiln.kiln_free(names)

    def __call__(self, files: Iterable[Source], *, strict: bool = True) -> list[list[Prediction] | KilnError]:
        """Each path's or bytes' classes, best first. Unless `strict`, a bad file's error takes its place."""

        def read(result: Any) -> list[Prediction]:
            found = result.classes[: result.class_count]
            return [Prediction(each.index, self._labels[each.index], each.confidence) for each in found]

        return self._run(image_library().kiln_classify, _files(files), read, strict)


class Upscaler(_Pipeline):
    """Runs an image-to-image model on pictures of any size, in tiles."""

    def __init__(
        self,
        engines: Engine | Sequence[Engine],
        *,
        preprocessing: str = "",
        tile: int = 0,
        overlap: int = -1,
        quality: int | None = None,
        threads: int = 0,
    ) -> None:
        kiln = image_library()
        options = kiln.kiln_upscaler_defaults()
        options.preprocessing, options.threads = _recipe(preprocessing), threads
        options.tile, options.overlap = tile, overlap
        if quality is not None:
            options.quality = quality
        super().__init__(engines, options, kiln.kiln_upscaler_create, kiln.kiln_upscaler_destroy)
        self.scale: int = kiln.kiln_upscaler_scale(self._pointer)

    def __call__(self, pixels: Any) -> NDArray[Any]:
        """A host image, `scale` times as large."""
        frame = dense(pixels)
        source = _image(frame)
        result = np.empty(
            (source.height * self.scale, source.width * self.scale, *frame.shape[2:]), frame.dtype
        )
        with self._lock:
            image_library().kiln_upscale_images(self._pointer, byref(source), byref(_image(result)), 1, None)
        return result

    def files(
        self, files: Iterable[Source], outputs: Iterable["str | os.PathLike[str]"], *, strict: bool = True
    ) -> list[KilnError | None]:
        """Writes each result to its output, as JPEG or PNG by the name. See Classifier for `strict`."""
        sources, count = _files(files)
        paths, path_count = listed(c_char_p, [encode(path) for path in outputs])
        if path_count != count:
            raise KilnError(f"there are {count} files but {path_count} outputs")
        return self._run(image_library().kiln_upscale_files, (sources, paths, count), lambda _: None, strict)
