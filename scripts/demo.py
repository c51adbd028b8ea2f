"""Fills a folder with what the demo needs: ResNet-50 as an ONNX model, its labels and a photo."""

import json
import sys
from importlib.resources import files
from pathlib import Path

import onnx
import safetensors.numpy
from huggingface_hub import hf_hub_download

from .resnet50 import resnet50


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors.numpy.load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    onnx.save(resnet50(weights), folder / "resnet50.onnx")

    # timm's repository names no classes; this one has ImageNet's, each with its synonyms.
    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    labels = [names[str(index)].split(",")[0] for index in range(len(names))]
    (folder / "labels.txt").write_text("\n".join(labels) + "\n")

    # By Rachel Michetti, CC0.
    (folder / "coffee.png").write_bytes((files("skimage") / "data" / "coffee.png").read_bytes())


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
