"""TensorKiln as an execution provider of ONNX Runtime 1.23 or later.

session = tensorkiln.onnxruntime.session("resnet50.onnx", trt_fp16_enable=True)
"""

import logging
import os
from typing import Any

import onnxruntime

from ._dlpack import stream_number
from ._library import KilnError, Status, library, native_folder

__all__ = ["PROVIDER", "devices", "session"]

PROVIDER = "TensorKilnExecutionProvider"


def _offered() -> dict[str, Any]:
    return {
        each.ep_metadata["device"]: each for each in onnxruntime.get_ep_devices() if each.ep_name == PROVIDER
    }


def devices() -> dict[str, Any]:
    """Registers the provider, once, and gives its `OrtEpDevice`s by name: "cuda:0" and so on, then "cpu"."""
    if not _offered():
        plugin = native_folder() / "libkiln_onnxruntime.so"
        if not plugin.is_file():
            raise KilnError(
                "TensorKiln was built without ONNX Runtime's headers; set ONNXRUNTIME_HOME and rebuild it",
                Status.UNSUPPORTED,
            )
        library()  # so that its logs reach `logging`
        onnxruntime.register_execution_provider_library(PROVIDER, str(plugin))
    return _offered()


def session(
    model: "str | os.PathLike[str] | bytes",
    sess_options: Any = None,
    *,
    device: str | None = None,
    **options: Any,
) -> Any:
    """An `InferenceSession` that runs on TensorKiln whatever that supports.

    `options` are those of the TensorRT and CUDA providers. `device` is by default the GPU that `device_id`
    names, else the first GPU, else the CPU. `sess_options` gains the provider, so it serves one session.
    """
    offered = devices()
    if device == "cuda" or (device is None and "device_id" in options):
        device = f"cuda:{options.pop('device_id', 0)}"
    if device is None and list(offered) == ["cpu"]:
        logging.getLogger("tensorkiln").warning("no NVIDIA GPU was found, so the CPU is used")
    device = device or next(iter(offered))
    if device not in offered:
        raise KilnError(f"there is no device {device!r}; use {', '.join(offered)}")
    sess_options = sess_options or onnxruntime.SessionOptions()
    # A stream of PyTorch or CuPy stands for its handle.
    if "user_compute_stream" in options and not isinstance(options["user_compute_stream"], str):
        options["user_compute_stream"] = stream_number(options["user_compute_stream"])
    sess_options.add_provider_for_devices(
        [offered[device]], {key: str(value) for key, value in options.items()}
    )
    # With its fallback, ONNX Runtime would answer a mistaken option by running everything on its CPU.
    return onnxruntime.InferenceSession(model, sess_options, enable_fallback=False)
