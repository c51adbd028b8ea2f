"""A predictor for Ray Data and Ray Serve. It needs nothing from Ray itself.

dataset.map_batches(Predictor, fn_constructor_args=["resnet50.engine"], num_gpus=1, batch_size=32)
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._builder import build
from ._engine import Engine, Source, as_bytes, load
from ._library import KilnError, library

__all__ = ["Predictor"]

_HEADER_BYTES = 64


def _is_engine(source: Source) -> bool:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            header = file.read(_HEADER_BYTES)
    else:
        header = as_bytes(source[:_HEADER_BYTES])
    return bool(library().kiln_is_engine(header, len(header)))


class Predictor:
    """One engine for a worker, on the GPU that Ray gave it. Calling it maps a batch of columns to another.

    `model` is an `Engine`, or the path or bytes of an engine file or of an ONNX model; the last is built with
    `options`. `columns` names the column of each input that has none of its own name. `keep` lists the
    columns to pass on beside the outputs; by default, all that are not inputs.
    """

    def __init__(
        self,
        model: Engine | Source,
        *,
        columns: Mapping[str, str] | None = None,
        keep: Sequence[str] | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, Engine) and not _is_engine(model):
            self.engine = build(model, device=device, **options)
        elif options:
            raise KilnError(f"the engine is built already, so {', '.join(options)} cannot apply")
        elif isinstance(model, Engine):
            self.engine = model if device is None else load(model.to_bytes(), device=device)
        else:
            self.engine = load(model, device=device)
        inputs, columns = self.engine.inputs, columns or {}
        if unknown := [name for name in columns if name not in inputs]:
            raise KilnError(f"the engine has no inputs named {unknown}; its inputs are {list(inputs)}")
        if not inputs or not all(info.max for info in inputs.values()):
            raise KilnError("a predictor needs inputs that all have a leading dimension of rows")
        self._columns = {name: columns.get(name, name) for name in inputs}
        self._keep = [keep] if isinstance(keep, str) else keep
        self._fewest = max(1, *(info.min[0] for info in inputs.values()))
        self._most = min(info.max[0] for info in inputs.values())
        if self._fewest > self._most:
            raise KilnError("the engine's inputs have no leading size in common")

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Any number of rows: they are split, or padded, to sizes that the engine takes."""
        kept = self._keep
        if kept is None:
            kept = [column for column in batch if column not in self._columns.values()]
        if missing := [column for column in (*self._columns.values(), *kept) if column not in batch]:
            raise KilnError(f"the batch lacks the columns {missing}; it has {list(batch)}")
        if clashing := [column for column in kept if column in self.engine.outputs]:
            raise KilnError(
                f"outputs would replace the columns {clashing}; rename them, or leave them out of `keep`"
            )
        feeds = {name: self._array(name, batch[column]) for name, column in self._columns.items()}
        rows, *others = {len(array) for array in feeds.values()}
        if others:
            raise KilnError("the input columns differ in length")
        parts = [
            self._run({name: array[start : start + self._most] for name, array in feeds.items()})
            for start in range(0, max(rows, 1), self._most)
        ]
        outputs = (
            parts[0] if len(parts) == 1 else {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}
        )
        return {column: batch[column] for column in kept} | outputs

    def _array(self, name: str, column: Any) -> NDArray[Any]:
        """Ray's numbers are 64-bit by default, and a column of lists or arrays may come as objects."""
        array, dtype = np.asarray(column), self.engine.inputs[name].dtype
        if array.dtype == object:
            array = np.stack(list(array))
        converted = array.astype(dtype, copy=False)
        if converted is not array and dtype.kind in "iub" and not np.array_equal(converted, array):
            raise KilnError(f'column "{self._columns[name]}" has values that {dtype} cannot hold')
        return converted

    def _run(self, feeds: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        rows = len(next(iter(feeds.values())))
        size = max(rows, self._fewest)
        if size > rows:
            feeds = {name: np.resize(array, (size, *array.shape[1:])) for name, array in feeds.items()}
        outputs = self.engine.run(feeds)
        for name, array in outputs.items():
            if array.shape[:1] != (size,):
                raise KilnError(
                    f'output "{name}" has the shape {array.shape}, not one row for each of {size}'
                )
        return {name: array[:rows] for name, array in outputs.items()}
