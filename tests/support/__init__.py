"""What tests are written with: a graph builder, small networks, the reference and the comparison."""

import os
from pathlib import Path

from .compare import assert_close, reference
from .graph import Graph, random_array
from .networks import small_resnet

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KILN_BUILD", ROOT / "build")).resolve()
SHARED = Path(os.environ.get("KILN_SHARED", ROOT.parent / "shared")).resolve()

__all__ = ["BUILD", "ROOT", "SHARED", "Graph", "assert_close", "random_array", "reference", "small_resnet"]
