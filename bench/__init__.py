"""Benchmarks, run from the repository's root: see docs/benchmarks.md."""

import sys
from pathlib import Path

# They measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
