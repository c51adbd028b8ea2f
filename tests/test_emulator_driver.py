"""The stand-in driver is as strict as a real one, or stricter, and does what tests ask of it."""

import ctypes
import re
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy as np
import pytest
from emulator.harness import KERNELS, Card, CudaError, compile_kernel, controls
from support import ROOT

pytest_plugins = ["emulator.fixtures"]
pytestmark = pytest.mark.provokes_faults

OUT_OF_MEMORY = 2


def test_each_instruction_has_a_host_version():
    for header in (KERNELS / "ptx").glob("*.cuh"):
        host = (ROOT / "tests/emulator/device/ptx" / header.name).read_text()
        for name in re.findall(r"\bFN [^(]*?(\w+)\(", header.read_text()):
            assert re.search(rf"\bFN [^(]*\b{name}\(", host), f"{header.name}: {name} is not emulated"


def test_compiling_is_repeatable_and_reports_errors(emulated_card, monkeypatch, tmp_path):
    source = '#include "base.cuh"\nstruct Params { int *x; };\nKERNEL(32, 1) { *p.x = 1; }'
    cubins = set()
    for folder in ("first", "second"):
        monkeypatch.setenv("KILN_EMULATOR_CACHE", str(tmp_path / folder))
        cubins.add(compile_kernel(source)[0])
    assert len(cubins) == 1
    with pytest.raises(CudaError, match=r"generated.cu:3:.*no member named"):
        compile_kernel(source.replace("p.x", "p.y"))


@pytest.mark.parametrize(
    ("shape", "shared_bytes", "message"),
    [
        ((2, 1, 1, 64, 1, 1), 0, "bounded to 32 threads"),
        ((2, 65536, 1, 32, 1, 1), 0, "beyond the card's limits"),
        ((0, 1, 1, 32, 1, 1), 0, "beyond the card's limits"),
        ((3, 1, 1, 32, 1, 1), 0, "clusters of 2"),
        ((2, 1, 1, 32, 1, 1), 65537, "may have 65536"),
    ],
)
def test_launches_beyond_the_limits_are_refused(emulated_card, shape, shared_bytes, message):
    kernel = emulated_card.bind(emulated_card.kernel("", cluster=2))
    kernel.shape, kernel.shared_bytes = shape, shared_bytes
    with pytest.raises(CudaError, match=message):
        emulated_card.launch(kernel)


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": (60, 8), "box": (8, 8), "padding": 1},
        {"sizes": (64, 0), "box": (8, 8)},
        {"sizes": (64, 8), "box": (4, 8)},
        {"sizes": (64, 8), "box": (8, 257)},
        {"sizes": (64, 8), "box": (256, 256), "steps": (1, 9)},
        {"sizes": (64, 8), "box": (64, 8), "swizzle": 64},
        {"sizes": (256, 256, 2), "box": (256, 256, 2)},
        {"sizes": (8, 4, 4, 1), "box": (8, 1025), "corners": ((0, 0), (0, 0))},
        {"sizes": (8, 4, 4, 1), "box": (8, 8), "corners": ((-129, 0), (0, 0))},
        {"sizes": (8, 4, 4, 1), "box": (8, 8), "corners": ((0, 0), (0, -4))},
    ],
    ids=lambda options: re.sub(r"[^-\w]+", "_", str(options)).strip("_"),
)
def test_tensor_maps_that_the_driver_refuses(card, options):
    with pytest.raises(CudaError, match="cuTensorMapEncode"):
        card.tensor_map(card.allocate(1 << 18), **options)


def test_copies_stay_inside_allocations(emulated_card):
    with pytest.raises(CudaError, match="out of bounds"):
        emulated_card.download(emulated_card.allocate(100), 101, np.uint8)


def test_streams_are_ordered_only_by_events(emulated_card):
    card = emulated_card
    other, memory = card.new_stream(), card.upload(np.zeros(4, np.uint8))
    event = card.create(card.cuEventCreate, card.cuEventDestroy_v2, 0)
    card.cuMemsetD8Async(memory, 5, c_size_t(4), other)
    card.cuEventRecord(event, other)
    assert card.download(memory, 1, np.uint8) == 0
    card.cuStreamWaitEvent(card.stream, event, 0)
    assert card.download(memory, 1, np.uint8) == 5


def test_independent_nodes_run_in_either_order(emulated_card):
    card, nodes = emulated_card, [c_void_p(), c_void_p()]
    memory, graph = card.allocate(1), card.create(card.cuGraphCreate, card.cuGraphDestroy, 0)
    for value, node in enumerate(nodes):
        kernel = card.bind(card.kernel(f"*p.out = {value};"), None, memory)
        card.cuGraphAddKernelNode_v2(byref(node), graph, None, c_size_t(0), byref(kernel))

    def last_writers():
        executable = card.create(
            card.cuGraphInstantiateWithFlags, card.cuGraphExecDestroy, graph, c_size_t(0)
        )
        for _ in range(40):
            card.cuGraphLaunch(executable, card.stream)
            yield card.download(memory, 1, np.uint8).item()

    assert set(last_writers()) == {0, 1}
    card.cuGraphAddDependencies_v2(graph, byref(nodes[1]), byref(nodes[0]), None, c_size_t(1))
    assert set(last_writers()) == {0}


def test_times_repeat_and_grow_with_work(emulated_card):
    card, memory = emulated_card, emulated_card.allocate(4096)
    start, end = (card.create(card.cuEventCreate, card.cuEventDestroy_v2, 0) for _ in range(2))

    def time(count):
        card.cuEventRecord(start, card.stream)
        card.launch(
            card.bind(card.kernel(f"for (int i = t; i < {count}; i += 32) p.out[i] = 0;"), None, memory)
        )
        card.cuEventRecord(end, card.stream)
        card.cuEventSynchronize(end)
        milliseconds = c_float()
        card.cuEventElapsedTime(byref(milliseconds), start, end)
        return milliseconds.value

    assert 0 < time(64) == time(64) < time(4096)


def test_a_chosen_call_fails_once(emulated_card):
    calls, handles = controls().emulator_calls(b"cuMemAlloc"), controls().emulator_live_handles()
    controls().emulator_fail(b"cuMemAlloc", 2, OUT_OF_MEMORY)
    emulated_card.allocate(1)
    with pytest.raises(CudaError, match="out of memory"):
        emulated_card.allocate(1)
    emulated_card.allocate(1)
    assert controls().emulator_calls(b"cuMemAlloc") == calls + 3
    assert controls().emulator_live_handles() == handles + 2


def test_devices_do_not_share_what_they_hold(emulated_card, monkeypatch):
    first = emulated_card
    with pytest.raises(CudaError, match="invalid device"):
        Card(1)
    monkeypatch.setenv("KILN_EMULATOR_DEVICES", "2")
    memory, kernel = first.allocate(1), first.bind(first.kernel(""))
    with Card(1) as second:
        with pytest.raises(CudaError, match="of device 0 is used on device 1"):
            second.launch(kernel)
        with pytest.raises(CudaError, match="runs on device 1 with memory of device 0"):
            second.launch(second.bind(second.kernel(""), memory))


def test_another_card_refuses_hopper_code(emulated_card, monkeypatch):
    monkeypatch.setenv("KILN_EMULATOR_SM", "89")
    name = ctypes.create_string_buffer(64)
    emulated_card.cuDeviceGetName(name, len(name), 0)
    assert name.value == b"Emulated sm_89"
    with pytest.raises(CudaError, match="no kernel image"):
        emulated_card.kernel("")
