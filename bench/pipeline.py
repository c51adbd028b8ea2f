"""The time from a decoded photo in host memory to its best classes there: ours, and PyTorch's."""

import ctypes
import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from tensorkiln._image_library import Class, Image, ImageTensor, Ranking, image_library

from .command import Arrays

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, RESIZED, CLASSES, TOP = 224, 256, 1000, 3
KILN_RGB = KILN_FLOAT32 = 1

Classify = Callable[[], list[int]]


def our_classifier(engine_path: Path, pixels: np.ndarray, device: str) -> Classify:
    """Through the C API, one call for each stage. What it creates lasts as long as the process."""
    library = image_library()

    def call(function: str, *arguments: Any) -> None:
        getattr(library, f"kiln_{function}")(*arguments)

    def create(function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        call(function, *arguments, byref(handle))
        return handle

    engine = create("engine_load", bytes(engine_path), device.encode())
    context, imager = create("context_create", engine), create("imager_create", device.encode())
    call("context_set_shape", context, b"input", 4, (c_int64 * 4)(1, 3, SIDE, SIDE))
    classes = (Class * TOP)()
    sizes = {b"input": 3 * SIDE * SIDE * 4, b"output": CLASSES * 4, b"classes": ctypes.sizeof(classes)}
    memory = {name: create("device_alloc", engine, c_size_t(size)) for name, size in sizes.items()}
    for name in (b"input", b"output"):
        call("context_bind", context, name, memory[name], c_size_t(sizes[name]))
    image = Image(data=pixels.ctypes.data, width=pixels.shape[1], height=pixels.shape[0], format=KILN_RGB)
    tensor = ImageTensor(memory[b"input"], KILN_FLOAT32, 1, 3, SIDE, SIDE)
    recipe, ranking = library.kiln_preprocessing_defaults(), Ranking(top=TOP)

    def classify() -> list[int]:
        call("preprocess", imager, byref(image), byref(recipe), byref(tensor), None, None)
        call("context_enqueue", context, None)
        call(
            "top_classes",
            imager,
            memory[b"output"],
            KILN_FLOAT32,
            1,
            CLASSES,
            byref(ranking),
            memory[b"classes"],
            None,
        )
        call("device_copy", engine, classes, memory[b"classes"], c_size_t(sizes[b"classes"]))
        return [each.index for each in classes]

    return classify


def torch_resnet(weights: Arrays, device: str) -> Any:
    """torchvision's ResNet-50 in FP16."""
    import torch
    import torchvision

    torch.set_grad_enabled(False)
    with torch.device("meta"):
        network = torchvision.models.resnet50()
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, assign=True)
    return network.eval().to(device, torch.float16, memory_format=torch.channels_last)


def torch_classifiers(weights: Arrays, pixels: np.ndarray, device: str) -> dict[str, Classify]:
    """Both preprocess on the device."""
    import torch
    from torchvision.transforms import functional

    from .torch_peer import capture

    torch.backends.cudnn.benchmark = True
    network = torch_resnet(weights, device)
    host = torch.tensor(pixels) if device == "cpu" else torch.tensor(pixels).pin_memory()
    photo = host.to(device)
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) * 255 for values in (MEAN, STD))

    def on_device() -> Any:
        x = functional.center_crop(functional.resize(photo.permute(2, 0, 1).float(), [RESIZED]), [SIDE])
        x = ((x - mean) / std)[None].to(torch.float16, memory_format=torch.channels_last)
        return network(x)[0].float().softmax(0).topk(TOP).indices

    def eager() -> list[int]:
        photo.copy_(host, non_blocking=True)
        return list(on_device().tolist())

    if device == "cpu":
        return {"PyTorch": eager}
    replay, classes = capture(on_device)

    def graphed() -> list[int]:
        photo.copy_(host, non_blocking=True)
        replay()
        return list(classes.tolist())

    return {"PyTorch": eager, "PyTorch, as one CUDA graph": graphed}


def median_milliseconds(classify: Classify, seconds: float = 0.4) -> float:
    """The first half of the calls warm up."""
    classify()
    times: list[float] = []
    while sum(times) < seconds or len(times) < 4:
        start = time.perf_counter()
        classify()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[len(times) // 2 :])
