"""Builds the stand-in CUDA driver, and reaches its counters and faults."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

OUT_OF_MEMORY, DEVICE_UNAVAILABLE, ILLEGAL_ADDRESS, LAUNCH_FAILED = 2, 46, 700, 719


def build(folder):
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    source = Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", Path(folder) / "libcuda.so.1"], check=True)


class Driver:
    """Its attributes are the `standin_` variables of libcuda.c."""

    def __init__(self):
        self.__dict__["library"] = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name):
        return ctypes.c_size_t.in_dll(self.library, f"standin_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_size_t.in_dll(self.library, f"standin_{name}").value = value

    def fail(self, call, result, *, after=0):
        self.library.standin_fail(call.encode(), after, result)

    def is_pinned(self, tensor):
        return self.library.standin_is_pinned(
            ctypes.c_uint64(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        )
