"""Checks that every way of installing culvert must pass."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT

SYSROOT = ROOT / ".deps/release/libraries/x86_64-conda-linux-gnu/sysroot"
GLIBC_LIBRARIES = {"libc", "libdl", "libm", "libpthread", "librt", "ld-linux-x86-64"}
DEMO_PASSED = "1048576 of 1048576 results are right"
MEM_EXAMPLE_OUTPUT = """\
send 5 bytes of host memory
send 1048576 bytes of device memory
  the card registers 1048576 bytes
send 200 bytes of device memory
free the buffer
  the card deregisters 1048576 bytes
"""
BUILD_PATIENCE = 30 * PATIENCE


def attempt(*command, env=None, cwd="/", timeout=PATIENCE):
    """Runs a command outside the checkout, without the developer's settings."""
    ours = ("CULVERT_", "CUDA_", "LD_", "MAKE", "DESTDIR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return subprocess.run(
        [str(word) for word in command],
        env={**kept, "XDG_CONFIG_HOME": "/dev/null", **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="backslashreplace",
        timeout=timeout,
    )


def output_of(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*words):
    return output_of("make", *words, cwd=ROOT, timeout=BUILD_PATIENCE)


def program(name):
    """The path of a program that the test is skipped without."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or pytest.skip(f"{name} is not installed")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def assert_runs_demo(build, prefix):
    said = output_of(prefix / "bin/culvert", "run", "--sim", "--", build.root / "examples/saxpy")
    assert f"library: {prefix}/lib/culvert/libcuda.so.1\n" in said
    assert DEMO_PASSED in said


def assert_builds_mem_example(build, prefix):
    """From the installed files alone, but for NVIDIA's headers."""
    source, example = prefix / "share/doc/libculvert-mem-dev/examples/mem.c", prefix / "mem"
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = output_of("pkg-config", "--cflags", "--libs", "culvert-mem", env=paths)
    driver = [f"-I{build.cached('CUDA_INCLUDE_DIR')}", f"-L{prefix}/lib/culvert", "-lcuda"]
    output_of("cc", source, "-o", example, *shlex.split(flags), *driver, cwd="/")
    said = output_of(prefix / "bin/culvert", "run", "--sim", "--", example, cwd="/", env=paths)
    assert said == MEM_EXAMPLE_OUTPUT


def assert_shadows_no_driver(root):
    """`root` holds only culvert. ldconfig lists what the loader would find with Debian's paths."""
    assert not [name for name in files_in(root) if "ld.so" in name or name.startswith("etc/")]
    assert list(root.rglob("libcuda.so.1"))
    folders = [
        f"{prefix}/{folder}"
        for prefix in ("", "/usr", "/usr/local")
        for folder in ("lib", "lib64", "lib/x86_64-linux-gnu")
    ]
    scan = [program("ldconfig"), "-vnX"]
    assert "libcuda.so.1" in output_of(*scan, *root.rglob("lib/culvert"))
    found = output_of(*scan, *(f"{root}{folder}" for folder in folders))
    assert not re.search("libcuda|libnvidia", found)


def assert_needs_only_old_glibc(file: Path, besides=frozenset()):
    listing = output_of("readelf", "--dynamic", "--version-info", file)
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", listing))
    assert needed <= GLIBC_LIBRARIES | besides, file
    versions = set(re.findall(r"Name: GLIBC_(\S+)", listing))
    assert max(tuple(map(int, version.split("."))) for version in versions) <= (2, 28), file
