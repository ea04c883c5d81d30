"""The client library's interface, against NVIDIA's headers and stub library."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from harness import ROOT

NEWEST = 13050
LEGACY, PER_THREAD = 1, 2
FOUND, NOT_FOUND, VERSION_NOT_SUFFICIENT = 0, 1, 2
FULL_STUB_SYMBOLS = 600  # some toolkits ship a stub with only a part of the driver's
# cudaEGL.h declares the first, and the stub of 13.0 has the second.
DECLARED_ELSEWHERE = {"cuEventCreateFromEGLSync", "cudbgMain"}

# Answers each [name, version, flags] with [result, status, the exports at the returned address].
ASK = """
import ctypes, json, sys
cuda = ctypes.CDLL("libcuda.so.1")
symbols, questions = json.load(open(sys.argv[1]))
exported = {}
for symbol in symbols:
    exported.setdefault(ctypes.cast(cuda[symbol], ctypes.c_void_p).value, []).append(symbol)
answers = []
for name, version, flags in questions:
    function, status = ctypes.c_void_p(1), ctypes.c_int(-1)
    result = cuda.cuGetProcAddress_v2(
        name.encode(), ctypes.byref(function), version, ctypes.c_uint64(flags), ctypes.byref(status)
    )
    answers.append([result, status.value, function.value and exported.get(function.value, [])])
json.dump(answers, sys.stdout)
"""


def output_of(*command, stdin=None):
    return subprocess.check_output([str(word) for word in command], text=True, input=stdin)


def exports_of(library):
    lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
    return {name for _, kind, name in map(str.split, lines) if kind != "A"}


@pytest.fixture(scope="module")
def library(build):
    return build.client_dir / "libcuda.so.1"


@pytest.fixture(scope="module")
def include(build):
    return Path(build.cached("CUDA_INCLUDE_DIR"))


@pytest.fixture(scope="module")
def ask(build, library, tmp_path_factory):
    def answers_to(questions):
        file = tmp_path_factory.mktemp("symbols") / "questions.json"
        file.write_text(json.dumps([sorted(exports_of(library)), questions]))
        settings = {"LD_LIBRARY_PATH": str(build.client_dir)} | build.preload()
        result = build.run(sys.executable, "-c", ASK, file, env=settings)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return answers_to


@pytest.fixture(scope="module")
def typedefs(include):
    """Each PFN_ typedef, as (its name, the call's name, its release, the flags that select it)."""
    pattern = r"\*\s*(PFN_(cu\w+?)_v(\d{4,5})(_ptsz|_ptds)?)\)"
    found = re.findall(pattern, (include / "cudaTypedefs.h").read_text())
    assert len(found) > 500
    return [(pfn, name, int(v), PER_THREAD if own else LEGACY) for pfn, name, v, own in found]


def test_the_exports_are_those_of_the_stub_and_the_header(library, include):
    places = [ROOT / ".deps/stub/targets/x86_64-linux/lib", *include.parent.glob("lib*")]
    stubs = [exports_of(stub) for place in places for stub in place.glob("stubs/libcuda.so")]
    stubs = [{name for name in stub if name.startswith("cu")} for stub in stubs]
    if all(len(stub) < FULL_STUB_SYMBOLS for stub in stubs):
        pytest.skip("there is no full stub library: see docs/development.md")
    header = output_of("cc", "-E", "-D__CUDA_API_VERSION_INTERNAL", include / "cuda.h")
    declared = set(re.findall(r"CUresult\s+(cu[A-Z]\w+)\s*\(", header))
    assert exports_of(library) == max(stubs, key=len) | declared | DECLARED_ELSEWHERE


def test_only_driver_symbols_are_exported(library):
    assert [name for name in exports_of(library) if not re.match(r"cu(dbg)?[A-Z]", name)] == []


def test_the_client_needs_only_the_c_library(build, library):
    dynamic = output_of("readelf", "--dynamic", library)
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", dynamic))
    sanitizers = {"libasan", "libubsan"} if build.sanitizers else set()
    assert needed - sanitizers <= {"libc", "libdl", "libpthread", "ld-linux-x86-64"}
    assert re.search(r"\(SONAME\).*\[libcuda\.so\.1\]", dynamic)


def test_each_typedef_finds_an_export_of_its_own_type(build, include, typedefs, ask):
    """The compiler compares the types, so this does not rest on how the generator pairs them."""
    answers = ask([[name, release, flags] for _, name, release, flags in typedefs])
    program = "#define __CUDA_API_VERSION_INTERNAL\n#include <cudaTypedefs.h>\n"
    declared = set(
        re.findall(r"\bcu[A-Z]\w+", output_of("cc", "-E", f"-I{include}", "-", stdin=program))
    )
    for (pfn, name, _, flags), (result, status, symbols) in zip(typedefs, answers, strict=True):
        assert (result, status) == (0, FOUND), pfn
        (symbol,) = symbols
        suffix = "_pt(sz|ds)" if flags == PER_THREAD else ""
        assert re.fullmatch(rf"{name}(_v\d)?{suffix}", symbol), pfn
        # cuda.h declares some calls under only one of their two names.
        twin = re.sub("_pt(sz|ds)$", "", symbol)
        known = next(n for n in (symbol, twin, f"{twin}_ptsz", f"{twin}_ptds") if n in declared)
        program += f"{pfn} as_{pfn} = {known};\n"
    output_of("cc", "-fsyntax-only", "-Werror", f"-I{include}", "-xc", "-", stdin=program)


def test_each_release_gets_the_newest_version_that_it_has(typedefs, ask):
    releases = defaultdict(set)
    for _, name, release, flags in typedefs:
        releases[name, flags].add(release)
    chains = [(name, flags, sorted(each)) for (name, flags), each in releases.items()]
    questions = [
        (name, version, flags)
        for name, flags, each in chains
        for version in [NEWEST, *each, *(release - 10 for release in each)]
    ]
    answer = dict(zip(questions, ask(questions), strict=True))
    for name, flags, each in chains:
        symbols = [answer[name, release, flags][2][0] for release in each]
        numbers = [int((re.findall(r"_v(\d)", symbol) or [1])[0]) for symbol in symbols]
        assert numbers == sorted(set(numbers)), symbols
        just_before_the_next = [release - 10 for release in each[1:]] + [NEWEST]
        assert [answer[name, v, flags][2][0] for v in just_before_the_next] == symbols
        if flags == LEGACY:
            assert answer[name, each[0] - 10, flags] == [0, VERSION_NOT_SUFFICIENT, None]


def test_lookups_that_find_nothing_or_the_plain_call(ask):
    absent = [[name, NEWEST, LEGACY] for name in ("cuAbsent", "cuMemAlloc_v2", "")]
    assert ask(absent) == [[0, NOT_FOUND, None]] * len(absent)
    assert ask([["cuInit", NEWEST, PER_THREAD]]) == [[0, FOUND, ["cuInit"]]]
    assert ask([["cuInit", 99000, LEGACY]])[0][0] == 1
