"""TensorKiln: an ONNX model in, a tuned engine out.

engine = tensorkiln.build("resnet50.onnx", precision="fp16")
outputs = engine.run({"input": batch})
"""

from . import image
from ._builder import build
from ._context import Context
from ._dlpack import DeviceArray
from ._engine import Engine, gpu_count, load
from ._handle import TensorInfo
from ._library import KilnError, Status

__version__ = "0.1.0"
__all__ = [
    "Context",
    "DeviceArray",
    "Engine",
    "KilnError",
    "Status",
    "TensorInfo",
    "build",
    "gpu_count",
    "image",
    "load",
]
