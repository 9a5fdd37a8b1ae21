"""What is recorded of the GPU that times."""

import ctypes
import logging
from ctypes import byref, c_int, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from carver import _device, targets
from carver.errors import Unsupported

_ATTRIBUTES = {"clock_khz": 13, "l2_bytes": 38, "threads_per_sm": 39, "shared_bytes": 97}  # CUdevice_attribute
_MOST_PROCESSES = 256
_log = logging.getLogger("carver")


class _Process(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("memory", c_ulonglong), ("gpu_instance", c_uint), ("compute_instance", c_uint))


def describe(tuner: int | None) -> dict[str, Any]:
    """Describe GPU 0. `tuner` is the process that waits for this one, and so disturbs nothing."""
    device, version = _device.make("cuDeviceGet", 0, kind=c_int), _device.make("cuDriverGetVersion", kind=c_int).value
    _device.call("cuDeviceGetPCIBusId", bus := ctypes.create_string_buffer(32), len(bus), device)
    _device.call("cuDeviceGetUuid", uuid := ctypes.create_string_buffer(16), device)
    with _device.current(0):  # From here on this process is among the GPU's.
        release, processes = _from_nvml(bus)
    # In a container the numbers are the host's, so this process is left out by count and not by number.
    others = len([pid for pid in processes if pid != tuner]) - 1
    return _device.describe()._asdict() | {
        "id": uuid.raw.hex(),
        "driver": f"{release}{', ' * bool(release)}CUDA {version // 1000}.{version % 1000 // 10}",
        "other_processes": max(0, others),
    }


def row_of(card: dict[str, Any]) -> targets.Target:
    return targets._from_device(card["product"], card["arch"], card["sms"])


def require_fit(card: dict[str, Any], target: targets.Target) -> None:
    if card["arch"] not in (None, target.arch.removesuffix("a")):
        raise Unsupported(
            f"the target is {target.name} ({target.arch}) and the GPU that measures is a {card['product']} "
            f"({card['arch']}); give the target 'auto', or use another GPU"
        )


def warn_if_shared(card: dict[str, Any], known: int = 0) -> None:
    """`known` other processes have been warned of."""
    if (count := card["other_processes"]) > known:
        _log.warning("carver shares the %s with %d other processes, so times may be off", card["product"], count)


@cache
def sizes() -> dict[str, Any]:
    device = _device.make("cuDeviceGet", 0, kind=c_int)
    found = {key: _device.make("cuDeviceGetAttribute", x, device, kind=c_int).value for key, x in _ATTRIBUTES.items()}
    return {"clock_ghz": found.pop("clock_khz") / 1e6} | found


def _from_nvml(bus: Any) -> tuple[str, list[int]]:
    """Return the driver's release and the processes that compute on a GPU, as far as NVML tells."""
    if (nvml := _nvml()) is None:
        return "", []
    release, handle, count = ctypes.create_string_buffer(96), c_void_p(), c_uint(_MOST_PROCESSES)
    nvml.nvmlSystemGetDriverVersion(release, len(release))
    processes = (_Process * _MOST_PROCESSES)()
    failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, byref(handle))
    failed = failed or nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, byref(count), processes)
    return release.value.decode(), [] if failed else [process.pid for process in processes[: count.value]]


@cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library
