"""The Debian packages, the wheel, a git URL and a release, each used outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT
from installations import (
    BUILD_PATIENCE,
    DEMO_PASSED,
    SYSROOT,
    assert_builds_mem_example,
    assert_needs_only_old_glibc,
    assert_runs_demo,
    assert_shadows_no_driver,
    attempt,
    files_in,
    make,
    output_of,
    program,
)


@pytest.fixture(scope="module")
def debs(build, tmp_path_factory):
    program("dpkg")
    folder = tmp_path_factory.mktemp("debs")
    make("deb", f"BUILD={build.root}", f"DIST={folder}")
    return folder


@pytest.fixture(scope="module")
def release(build, tmp_path_factory):
    program("micromamba")
    folder = tmp_path_factory.mktemp("release")
    make("release", f"BUILD={build.root}", f"DIST={folder}")
    return folder


@pytest.fixture(params=["debs", "release"])
def packages(request, build):
    program("dpkg")
    found = sorted(request.getfixturevalue(request.param).glob("*.deb"))
    names = [package.name.split("_")[0] for package in found]
    assert names == ["culvert-client", "culvert-server", "libculvert-mem-dev", "libculvert-mem"]
    return found


@pytest.fixture
def environment(tmp_path):
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv"


def pip_install(environment, *words, cwd="/"):
    return attempt(environment / "bin/pip", "install", *words, cwd=cwd, timeout=BUILD_PATIENCE)


def assert_pip_installs(build, environment, *words, cwd="/"):
    result = pip_install(environment, *words, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_runs_demo(build, environment)
    assert_shadows_no_driver(environment)

    # Triton links in this way. The result must name the driver, not the wheel's forwarder.
    source, linked = environment / "init.c", environment / "init"
    source.write_text("int cuInit(unsigned);\nint main(void) { return cuInit(0); }\n")
    through = [environment / "bin/culvert", "run", "--sim", "--"]
    output_of(*through, "cc", source, "-o", linked, f"-L{environment}/lib/culvert", "-lcuda")
    assert "[libcuda.so.1]" in output_of("readelf", "--dynamic", linked)
    output_of(*through, linked)

    output_of(environment / "bin/pip", "uninstall", "--yes", "culvert")
    assert not [name for name in files_in(environment) if "culvert" in name]


def test_the_debs_run_the_demo_and_shadow_no_driver(build, packages, tmp_path):
    for package in packages[:2]:
        output_of("dpkg-deb", "--extract", package, tmp_path)
        assert not re.search("shlibs|triggers", output_of("dpkg-deb", "--info", package))
    assert_runs_demo(build, tmp_path / "usr")
    assert_shadows_no_driver(tmp_path)


def test_the_example_of_libculvert_mem_builds_from_the_debs(build, packages, tmp_path):
    for package in packages:
        output_of("dpkg-deb", "--extract", package, tmp_path)
    assert_builds_mem_example(build, tmp_path / "usr")


def test_the_client_deb_needs_only_libc_and_openssl(packages):
    depends = output_of("dpkg-deb", "--field", packages[0], "Depends")
    assert {"libc6"} <= set(re.findall(r"lib[a-z]+\d", depends)) <= {"libc6", "libssl3"}
    assert not re.search("server|systemd", depends)


def test_lintian_accepts_the_debs(packages):
    output_of(program("lintian"), "--fail-on=error,warning", *packages, timeout=BUILD_PATIENCE)


def test_pip_installs_the_checkout_with_its_own_headers(build, environment, tmp_path):
    folder = tmp_path / "build"
    assert_pip_installs(build, environment, ".", f"--config-settings=build-dir={folder}", cwd=ROOT)
    cache = (folder / "CMakeCache.txt").read_text()
    assert re.search("^CUDA_INCLUDE_DIR:.*site-packages/nvidia", cache, re.MULTILINE)


def test_pip_installs_a_git_url(build, environment):
    assert_pip_installs(build, environment, f"git+file://{ROOT}")


def test_pip_names_the_missing_system_packages(environment):
    hidden = "--config-settings=cmake.define.CMAKE_IGNORE_PATH=/usr/include"
    result = pip_install(environment, ROOT, hidden)
    assert result.returncode != 0
    assert "apt-get install libssl-dev liblz4-dev libseccomp-dev libevent-dev" in result.stderr


def test_pip_installs_the_released_wheel(build, environment, release):
    (wheel,) = release.glob("*manylinux_2_28_x86_64.whl")
    assert_pip_installs(build, environment, "--no-index", wheel)


@pytest.fixture
def unpacked(release, tmp_path):
    (tarball,) = release.glob("*.tar.gz")
    prefix = tmp_path / "opt"
    prefix.mkdir()
    output_of("tar", "--extract", "--strip-components=1", "--file", tarball, "-C", prefix)
    return prefix


def test_the_example_of_libculvert_mem_builds_from_the_tarball(build, unpacked):
    assert_builds_mem_example(build, unpacked)


def test_all_of_a_release_keeps_to_glibc_2_28(unpacked):
    bundled = {path.name.split(".so")[0] for path in unpacked.glob("lib/culvert-bundled/*")}
    files = [unpacked / name for name in files_in(unpacked)]
    binaries = [file for file in files if file.read_bytes().startswith(b"\x7fELF")]
    assert unpacked / "libexec/culvert/culvert-gateway" in binaries
    for file in binaries:
        goes_alone = file.parent == unpacked / "lib/culvert"
        assert_needs_only_old_glibc(file, set() if goes_alone else bundled | {"libcuda"})


def test_a_releases_cdi_device_has_what_its_gateway_needs(unpacked, short_path):
    generate = unpacked / "bin/culvert", "cdi", "generate", "--server", f"unix:{short_path}/gpu"
    assert '"containerPath": "/opt/culvert/lib/culvert-bundled"' in output_of(*generate)


def test_a_release_loads_no_openssl_module_from_where_it_was_built(unpacked):
    gateway = (unpacked / "libexec/culvert/culvert-gateway").read_bytes()
    folders = set(re.findall(rb"\0(/[ -~]*)/lib/ossl-modules", gateway))
    assert folders == {b"/usr/lib/culvert-bundled"}


def test_a_release_reads_avas_config(unpacked):
    config = unpacked / "guest.conf"
    config.write_text("channel = ;\n")
    result = attempt(unpacked / "bin/culvert", "run", "--config", config, "--", "true")
    assert "syntax error" in result.stderr


def build_old_demo(build, output):
    sources = ROOT / "examples/saxpy.cu"
    without_cxx_runtime = "-Xcompiler=-fno-exceptions,-fno-threadsafe-statics"
    output_of(build.cached("NVCC"), "-c", without_cxx_runtime, sources, "-o", f"{output}.o")
    (runtime, *_) = Path(build.cached("NVCC")).resolve().parents[1].glob("lib*/libcudart_static.a")
    old = [f"--sysroot={SYSROOT}", f"-B{SYSROOT}/usr/lib64"]
    output_of("gcc", *old, f"{output}.o", runtime, "-lpthread", "-ldl", "-lrt", "-o", output)


OLD_SYSTEM = """
ip link set lo up
mount --rbind /proc proc; mount --rbind /dev dev
inside="chroot . /opt/bin/culvert"
$inside run --sim -- /saxpy
$inside token --state /state create alice >token
mkfifo said
$inside serve --sim --state /state --listen tls://127.0.0.1:7117 >said &
read -r _ <said
$inside run --server tls://127.0.0.1:7117 --token-file /token -- /saxpy
"""


def test_a_release_runs_in_a_root_with_only_glibc_2_28(build, unpacked):
    """Locally, and over TLS to confined workers. The namespace's end stops the server."""
    root = unpacked.parent
    root.chmod(0o755)
    shutil.copytree(SYSROOT / "lib64", root / "lib64", symlinks=True)
    for name in "proc", "dev", "tmp":
        (root / name).mkdir()
    build_old_demo(build, root / "saxpy")
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--net", "--pid", "--kill-child", "--mount-proc"]
    if (refusal := attempt(*unshare, "true")).returncode:
        pytest.skip(f"cannot make namespaces: {refusal.stderr}")
    settings = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    said = output_of(*unshare, "sh", "-ec", OLD_SYSTEM, cwd=root, env=settings)
    assert said.count("library: /opt/lib/culvert/libcuda.so.1") == said.count(DEMO_PASSED) == 2


def test_mandoc_accepts_the_man_page(build):
    output_of(program("mandoc"), "-Tlint", "-Wwarning", build.root / "share/man/man1/culvert.1")


def complete_in_fish(share, line):
    script = "source $argv[1]; complete --do-complete $argv[2]"
    source = share / "fish/vendor_completions.d/culvert.fish"
    return output_of(program("fish"), "--no-config", "-c", script, source, line)


# zsh completes only at a terminal. Tab extends the line, and Ctrl-B prints it.
ZSH_AT_A_TERMINAL = r"""
zmodload zsh/zpty
zpty shell zsh -f
zpty -w shell "fpath=($1 \$fpath); autoload compinit; compinit -uD; bindkey -e"
zpty -w shell 'show() { print -r "<""<$BUFFER>"">" }; zle -N show; bindkey ^B show; print REA""DY'
zpty -r shell said '*READY*'
zpty -wn shell "$2"$'\t\C-b'
zpty -r shell said '*<<*>>*'
print -r -- "${${said##*<<}%%>>*}"
"""


def complete_in_zsh(share, line):
    functions = share / "zsh/site-functions"
    return output_of(program("zsh"), "-fc", ZSH_AT_A_TERMINAL, "zsh", functions, line)


@pytest.mark.parametrize("complete", [complete_in_fish, complete_in_zsh])
@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("culvert doc", "doctor"),
        ("culvert token rev", "revoke"),
        ("culvert serve --sim --wa", "--warm"),
        ("culvert serve --config /proc/cpui", "/proc/cpuinfo"),
        ("culvert token --state /pro", "/proc"),
        ("culvert run --sim -- sha512s", "sha512sum"),
    ],
)
def test_shells_complete(build, complete, line, word):
    assert word in complete(build.root / "share", line)
