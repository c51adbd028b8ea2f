"""What a call costs on a GPU, from C, Python and ONNX Runtime, and whether threads agree.

python -m bench.calls MODEL

The model has one input, with an open batch size. PyTorch supplies the GPU tensors.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import tensorkiln.onnxruntime
import torch
from tensorkiln._library import encode, library

BATCHES = (1, 32)


def microseconds(action: Callable[[], object]) -> float:
    """The median time for which the host is held, starting from an idle GPU."""
    times = []
    for _ in range(100):
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def time_provider(session: Any, feeds: dict[str, Any], on_gpu: dict[str, Any]) -> dict[str, float]:
    binding, without_waiting = session.io_binding(), onnxruntime.RunOptions()
    without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for name, tensor in on_gpu.items():
        bind = binding.bind_input if name in feeds else binding.bind_output
        bind(name, "cuda", 0, tensor.cpu().numpy().dtype, tensor.shape, tensor.data_ptr())
    return {
        "provider, GPU tensors": microseconds(partial(session.run_with_iobinding, binding, without_waiting)),
        "provider, host": microseconds(partial(session.run, None, feeds)),
    }


def report_calls(engine: tensorkiln.Engine, session: Any, feeds: dict[str, Any]) -> None:
    kiln, context = library(), engine.context()
    on_host = feeds | engine.run(feeds)
    on_gpu = {name: torch.from_numpy(array).cuda() for name, array in on_host.items()}
    gpu_feeds = {name: on_gpu[name] for name in feeds}
    times = {"inference": 1e3 * context.time(feeds)}
    for name, tensor in on_gpu.items():
        context.bind(name, tensor)
    times["C enqueue"] = microseconds(partial(kiln.kiln_context_enqueue, context._pointer, None))
    times["Python enqueue"] = microseconds(context.enqueue)
    times["Python run, GPU tensors"] = microseconds(partial(engine.run, gpu_feeds))
    for name, array in on_host.items():
        kiln.kiln_context_bind(context._pointer, encode(name), array.ctypes.data, array.nbytes)
    times["C run, host"] = microseconds(partial(kiln.kiln_context_run, context._pointer))
    times["Python run, host"] = microseconds(partial(engine.run, feeds))
    times |= time_provider(session, feeds, on_gpu)
    print(", ".join(f"{name} {value:.0f} us" for name, value in times.items()))


def count_differences(engine: tensorkiln.Engine, cases: list[dict[str, Any]], runs: int) -> int:
    expected = [engine.run(feeds) for feeds in cases]

    def work(thread: int) -> int:
        context, wrong = engine.context(), 0
        for turn in range(thread, thread + runs // 8):
            results, wanted = context.run(cases[turn % len(cases)]), expected[turn % len(cases)]
            wrong += any(results[name].tobytes() != wanted[name].tobytes() for name in wanted)
        return wrong

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(work, range(8)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=8000, help="inferences over eight threads")
    arguments = parser.parse_args()
    engine = tensorkiln.build(arguments.model, device="cuda", precision="fp16", search="heuristic")
    (info,) = engine.inputs.values()
    profiles: dict[str, Any] = {
        f"trt_profile_{end}_shapes": f"{info.name}:{'x'.join(map(str, getattr(info, end)))}"
        for end in ("min", "opt", "max")
    }
    session = tensorkiln.onnxruntime.session(
        arguments.model, trt_fp16_enable=True, cudnn_conv_algo_search="HEURISTIC", **profiles
    )

    def feeds(batch: int) -> dict[str, Any]:
        return {info.name: np.random.default_rng(batch).random((batch, *info.opt[1:])).astype(info.dtype)}

    for batch in BATCHES:
        print(f"batch {batch}: ", end="")
        report_calls(engine, session, feeds(batch))
    wrong = count_differences(engine, [feeds(batch) for batch in (1, 2, 3, 5, 9)], arguments.runs)
    print(f"{wrong} of {arguments.runs} inferences on eight threads differ")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
