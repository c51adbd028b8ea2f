"""The reference that results are held to, and the comparison."""

import numpy as np
import onnx
import onnxruntime

from .graph import Graph


def reference(model, feeds):
    """Outputs by name from ONNX Runtime, for a Graph, ModelProto, bytes or path."""
    if isinstance(model, Graph):
        model = model.model()
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    # Its optimiser gets some fusions wrong.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model if isinstance(model, bytes) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_close(actual, expected, tolerance=2e-4, name="result"):
    """Arrays, or dicts of them, have equal names, types and shapes; floats agree within `tolerance` of the
    largest expected magnitude, and all else exactly. NaN and infinity pass only where they are expected."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"outputs {list(actual)}, expected {list(expected)}"
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, key)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, expected {expected.dtype}"
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, expected {expected.shape}"
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    assert not (expected.size and np.isnan(expected).all()), f"{name}: the reference is all NaN"
    largest = np.abs(expected[finite]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, err_msg=name)
