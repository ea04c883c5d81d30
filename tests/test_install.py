"""`make install`, the man page and completions, and the client libraries on glibc 2.28."""

import os
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT
from installations import (
    SYSROOT,
    assert_builds_mem_example,
    assert_needs_only_old_glibc,
    assert_runs_demo,
    assert_shadows_no_driver,
    attempt,
    files_in,
    output_of,
    program,
)

from gen import manual, usage

ALL = "client", "server", "mem"


@pytest.fixture(autouse=True)
def plain_build_only(build):
    if build.sanitizers:
        pytest.skip("only the plain build is installed")


def install(build, root, *components, prefix="/usr", action="install"):
    script = ROOT / "packaging/install"
    output_of(script, action, build.root, prefix, *components, env={"DESTDIR": str(root)})
    return Path(f"{root}{prefix}")


def test_an_installation_can_be_moved(build, tmp_path):
    prefix = install(build, tmp_path, *ALL).rename(tmp_path / "some where")
    assert_runs_demo(build, prefix)
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--variable=prefix", "culvert-mem", env=search)
    assert Path(flags.strip().replace("\\ ", " ")).resolve() == prefix
    assert_builds_mem_example(build, prefix)


@pytest.mark.parametrize("prefix", ["/usr", "/usr/local", "/"])
def test_installing_shadows_no_driver(build, tmp_path, prefix):
    install(build, tmp_path, *ALL, prefix=prefix)
    assert_shadows_no_driver(tmp_path)


def test_the_client_alone_uses_a_server_and_names_what_it_lacks(build, server, tmp_path):
    prefix = install(build, tmp_path, "client")
    assert not [name for name in files_in(prefix) if re.search("worker|-sim|systemd", name)]
    culvert = prefix / "bin/culvert"
    output_of(culvert, "run", "--server", server.address, "--", build.root / "examples/saxpy")
    for driver in ["--sim"], ["--driver", build.sim_dir / "libcuda.so.1"]:
        refusal = attempt(culvert, "serve", *driver, "--listen", f"{server.address}2")
        assert refusal.returncode == 1
        assert "culvert-server" in refusal.stderr


def test_uninstalling_leaves_what_is_not_ours(build, tmp_path):
    client = files_in(install(build, tmp_path, "client"))
    prefix = install(build, tmp_path, "server", "mem")
    (prefix / "lib/culvert/notes").touch()
    install(build, tmp_path, "server,mem", action="uninstall")
    assert files_in(prefix) == client | {"lib/culvert/notes"}
    install(build, tmp_path, *ALL, action="uninstall")
    assert files_in(prefix) == {"lib/culvert/notes"}
    assert not (prefix / "share/doc/culvert").exists()


def test_an_unknown_component_installs_nothing(build, tmp_path):
    result = attempt(ROOT / "packaging/install", "install", build.root, tmp_path, "client", "srv")
    assert result.returncode == 2
    assert "'srv'; choose among client, server and mem" in result.stderr
    assert not files_in(tmp_path)


def test_the_man_page_has_all_that_the_help_mentions(build):
    page = (build.root / "share/man/man1/culvert.1").read_text().replace("\\-", "-")
    items = set(re.findall(r"^\.TP\n\\fB\\&(.+?)\\fR", page, re.MULTILINE))
    overview = output_of(build.culvert, "--help")
    mentioned = set(re.findall(r"(?<=\[)--[a-z-]+|CULVERT_\w+(?==)", overview))
    assert {"--listen", "CULVERT_SERVER"} <= mentioned <= items


def test_the_man_page_prints_help_as_it_stands():
    assert manual.roff(".so a\\b `-x`") == r"\&.so a\eb \fB\-x\fR"


def test_help_in_an_unknown_form_stops_the_build():
    with pytest.raises(ValueError, match="-x"):
        usage.parse_command("a", "Usage: culvert a\n\nDoes a.\n\nOptions:\n  -x  short\n")


def completions_in_bash(share, line):
    script = """source "$1"; shift; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        compopt() { echo "$2"; }; _culvert; echo "${COMPREPLY[@]}" """
    source = share / "bash-completion/completions/culvert"
    return output_of("bash", "-c", script, "bash", source, *line.split(" ")).split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("culvert doc", ["doctor"]),
        ("culvert token rev", ["revoke"]),
        ("culvert serve --wa", ["--warm"]),
        ("culvert serve --warm ", []),
        ("culvert serve --config ", ["default"]),
        ("culvert serve --state = ", ["dirnames"]),
        ("culvert run --sim -- mapfil", ["mapfile"]),
        ("culvert run -- ls --si", ["default"]),
    ],
)
def test_bash_completes(build, line, expected):
    assert completions_in_bash(build.root / "share", line) == expected


# A wheel has these in place of links.
@pytest.mark.parametrize(
    ("name", "start", "count"),
    [
        ("libcuda.so", "cuInit", "cuDeviceGetCount"),
        ("libnvidia-ml.so", "nvmlInit_v2", "nvmlDeviceGetCount_v2"),
    ],
)
def test_a_forwarder_shares_the_state_of_its_library(build, server, tmp_path, name, start, count):
    library = tmp_path / f"{name}.1"
    library.symlink_to(build.client_dir / library.name)
    (tmp_path / name).write_bytes((build.root / "packaging" / name).read_bytes())
    script = f"""from ctypes import *
forwarder, library, count = CDLL("{tmp_path / name}"), CDLL("{library}"), c_int()
print(library.{count}(byref(count)) != 0, forwarder.{start}(0))
print(library.{count}(byref(count)), count.value)"""
    assert server.run(sys.executable, "-c", script).stdout == "True 0\n0 1\n"


@pytest.mark.parametrize(
    "name", ["libcuda.so.1", "libnvidia-ml.so.1", "libculvert-devnode.so", "libcupti.so.13"]
)
def test_a_release_library_loads_on_glibc_2_28(build, name):
    if not SYSROOT.exists():
        program("micromamba")
    library = Path(f"{build.root}-release/lib/culvert/{name}")
    assert library.exists(), "`make test` or `make release` builds it"
    assert_needs_only_old_glibc(library)
    # As `ldd -r` does, this binds every symbol.
    binding = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    loader = [SYSROOT / "lib64/ld-2.28.so", "--inhibit-cache", "--library-path", SYSROOT / "lib64"]
    result = attempt(*loader, library, env=binding)
    assert (result.returncode, result.stderr) == (0, "")
    found = re.findall(r"=> (\S+)", result.stdout)
    assert found and os.path.commonpath([SYSROOT, *found]) == str(SYSROOT)
