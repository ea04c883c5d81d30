"""Copies of random bytes, which no link can compress. It needs only libcuda.so.1.

An argument gives their size in MiB (default: 256).
"""

import ctypes
import itertools
import os
import statistics
import sys
import time

REPETITIONS = 5
SIZE = (int(sys.argv[1]) if sys.argv[1:] else 256) << 20

driver = ctypes.CDLL("libcuda.so.1")
byte_count = ctypes.c_size_t(SIZE)
# Each copy is shifted by one more byte, so that no side can have any of its pages already.
noise = os.urandom(SIZE + 2 * (1 + REPETITIONS))
shifts = itertools.count()


def call(name: str, *arguments: object) -> None:
    if status := driver[name](*arguments):
        sys.exit(f"{name} gave error {status}")


def seconds_for_copy(name: str, target: object, source: object) -> float:
    began = time.perf_counter()
    call(name, target, source, byte_count)
    call("cuCtxSynchronize")
    return time.perf_counter() - began


def measure(kind: str, host: ctypes.c_void_p, device: ctypes.c_uint64) -> None:
    seconds: dict[str, list[float]] = {"to_device": [], "from_device": []}
    for _ in range(1 + REPETITIONS):
        content = noise[(shift := next(shifts)) : shift + SIZE]
        ctypes.memmove(host, content, SIZE)
        seconds["to_device"].append(seconds_for_copy("cuMemcpyHtoD_v2", device, host))
        ctypes.memset(host, 0, SIZE)
        seconds["from_device"].append(seconds_for_copy("cuMemcpyDtoH_v2", host, device))
        if ctypes.string_at(host, SIZE) != content:
            sys.exit(f"the bytes that came back to {kind} memory are not those that were sent")
    for direction, (_warm_up, *samples) in seconds.items():
        print(f"metric {kind}_{direction} {SIZE / statistics.median(samples) / 1e9:.4g} GB/s")


def main() -> None:
    context, pinned, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(device), byte_count)
    call("cuMemAllocHost_v2", ctypes.byref(pinned), byte_count)
    measure("pinned", pinned, device)
    pageable = ctypes.create_string_buffer(SIZE)
    measure("pageable", ctypes.cast(pageable, ctypes.c_void_p), device)


if __name__ == "__main__":
    main()
