"""kiln_image.h in ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p

from ._library import Status, declare, library


class Image(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("pitch", c_size_t),
        ("width", c_int),
        ("height", c_int),
        ("format", c_int),
        ("is_float", c_bool),
        ("on_device", c_bool),
        ("chroma", c_void_p),
    )


class ImageFile(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_char_p), ("bytes", c_size_t))


class Preprocessing(ctypes.Structure):
    _fields_ = (
        ("scale", c_float),
        ("mean", c_float * 3),
        ("std", c_float * 3),
        ("bgr", c_bool),
        ("width", c_int),
        ("height", c_int),
        ("fit", c_int),
        ("filter", c_int),
        ("crop_fraction", c_float),
        ("pad_value", c_float),
    )


class ImageTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int),
        ("count", c_int),
        ("channels", c_int),
        ("height", c_int),
        ("width", c_int),
        ("channels_last", c_bool),
    )


class Class(ctypes.Structure):
    _fields_ = (("index", c_int), ("confidence", c_float))


class ImageResult(ctypes.Structure):
    _fields_ = (
        ("index", c_size_t),
        ("status", c_int),
        ("error", c_char_p),
        ("classes", POINTER(Class)),
        ("class_count", c_int),
    )


class Ranking(ctypes.Structure):
    _fields_ = (("top", c_int), ("threshold", c_float), ("softmax", c_int))


class ClassifierOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("preprocessing", c_char_p),
        ("ranking", Ranking),
        ("decoder", c_int),
        ("threads", c_int),
    )


class UpscalerOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("preprocessing", c_char_p),
        ("tile", c_int),
        ("overlap", c_int),
        ("quality", c_int),
        ("threads", c_int),
    )


ResultCallback = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(ImageResult))
_P = c_void_p


@functools.cache
def image_library() -> ctypes.CDLL:
    return declare(
        library(),
        {
            "image_load": (Status, _P, _P),
            "preprocessing_defaults": (Preprocessing,),
            "preprocessing_parse": (Status, c_char_p, _P),
            "image_tensor_describe": (Status, c_int, c_int, _P, _P),
            "imager_create": (Status, c_char_p, _P),
            "imager_destroy": (None, _P),
            "preprocess": (Status, _P, _P, _P, _P, _P, _P),
            "labels_load": (Status, c_char_p, c_int, _P),
            "classifier_defaults": (ClassifierOptions,),
            "classifier_create": (Status, _P, c_int, _P, _P),
            "classifier_destroy": (None, _P),
            "classifier_class_count": (c_int, _P),
            "classify": (Status, _P, _P, c_size_t, ResultCallback, _P, _P),
            "upscaler_defaults": (UpscalerOptions,),
            "upscaler_create": (Status, _P, c_int, _P, _P),
            "upscaler_destroy": (None, _P),
            "upscaler_scale": (c_int, _P),
            "upscale_files": (Status, _P, _P, _P, c_size_t, ResultCallback, _P, _P),
            "upscale_images": (Status, _P, _P, _P, c_size_t, _P),
        },
    )
