"""Three sessions of ONNX Runtime on three CUDA streams, side by side: python onnxruntime_streams.py MODEL.

The model has one input and one output, of float32. PyTorch supplies the streams and the GPU tensors.
"""

import sys
import time

import numpy as np
import onnxruntime
import tensorkiln.onnxruntime
import torch

ROUNDS = 100


class Lane:
    """A stream, a session that runs on it, and the session's tensors."""

    def __init__(self, model: str) -> None:
        self.stream = torch.cuda.Stream()
        self.session = tensorkiln.onnxruntime.session(
            model, trt_fp16_enable=True, cudnn_conv_algo_search="HEURISTIC", user_compute_stream=self.stream
        )
        (source,), (result,) = self.session.get_inputs(), self.session.get_outputs()
        image = torch.rand([size if isinstance(size, int) else 1 for size in source.shape])
        self.expected = torch.from_numpy(self.session.run(None, {source.name: image.numpy()})[0])
        self.x, self.y = image.cuda(), torch.zeros_like(self.expected, device="cuda")
        self.binding = self.session.io_binding()
        self.binding.bind_input(source.name, "cuda", 0, np.float32, self.x.shape, self.x.data_ptr())
        self.binding.bind_output(result.name, "cuda", 0, np.float32, self.y.shape, self.y.data_ptr())


def main(model: str) -> None:
    lanes = [Lane(model) for _ in range(3)]
    without_waiting = onnxruntime.RunOptions()
    without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for count in (1, 3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(ROUNDS):
            for lane in lanes[:count]:
                lane.session.run_with_iobinding(lane.binding, without_waiting)
        queued = time.perf_counter()
        torch.cuda.synchronize()
        each = 1e6 / (ROUNDS * count)
        print(
            f"{count} of 3 streams: {(queued - start) * each:.0f} us to queue an inference, "
            f"{(time.perf_counter() - start) * each:.0f} us to finish one"
        )
    for lane in lanes:
        torch.testing.assert_close(lane.y.cpu(), lane.expected)


if __name__ == "__main__":
    main(sys.argv[1])
