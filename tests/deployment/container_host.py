"""A machine for containers, in network and mount namespaces of its own, with images made from this
one's files. It pulls nothing, and leaves nothing in the real /run or in Podman's store."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from namespaces import Namespace

TOOLS = ["sh", "cat", "chmod", "cp", "df", "ln", "mkdir", "mv", "readlink", "uname", "ldconfig"]
PROGRAMS = ["examples/saxpy", "tests/cases", "tests/chain"]
RIGHT = "1048576 of 1048576 results are right"  # from saxpy
IMAGE = "localhost/plain"

# These work in a container or a VM too, where overlayfs, systemd and high limits may be missing.
ENGINE = ["--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"]
ULIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
CRAMPED = ["--shm-size=1m", "--ulimit=memlock=65536:65536", *ULIMITS]


def output_of(result):
    assert result.returncode == 0, f"{result.args}\n{result.stdout}{result.stderr}"
    return result.stdout


def copy_libraries_of(program, root):
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    for library in re.findall(r"\s(/\S+) \(", listing):
        if "libcuda.so" not in library:
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])


class Host:
    def __init__(self, build, cleanup):
        if os.geteuid() or not shutil.which("podman") or not shutil.which("runc"):
            pytest.skip("this needs root, podman and runc")
        if build.sanitizers:
            pytest.skip("the images lack the sanitizers' libraries")
        self.build = build
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="culvert-")))
        self.folder.chmod(0o755)
        self.namespace = Namespace("unshare", "--net", "--mount")
        cleanup.callback(self.namespace.close)
        home = f"HOME={self.folder}", f"XDG_CONFIG_HOME={self.folder}/config"
        self.inside = [*self.namespace.inside, "--mount", "env", *home]
        self.namespace.ip("link set lo up")
        output_of(self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"))
        store = [f"--root={self.folder}/store", "--runroot=/run/store", "--tmpdir=/run/libpod"]
        self.engine = ["podman", *ENGINE, "--runtime=runc", *store]
        cleanup.callback(self.podman, "rm", "--all", "--force", "--time=0")

        self.prefix = self.folder / 'an "odd" é😀 prefix'
        for component in "client", "server":
            options = "--prefix", self.prefix, "--component", component, "--strip"
            output_of(build.run("cmake", "--install", build.root, *options))
        self.archive = self._make_root()
        output_of(self.podman("import", self.archive, IMAGE))

    def _make_root(self):
        root = self.folder / "root"
        for folder in "usr/bin", "etc/ld.so.conf.d", "tmp":
            (root / folder).mkdir(parents=True)
        (root / "bin").symlink_to("usr/bin")
        (root / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
        tools = [shutil.which(tool, path=f"{os.defpath}:/sbin") for tool in TOOLS]
        if os.path.exists("/sbin/ldconfig.real"):  # Ubuntu's ldconfig is a script that runs it
            (root / "sbin").symlink_to("usr/bin")
            tools.append("/sbin/ldconfig.real")
        for program in tools + [self.build.root / program for program in PROGRAMS]:
            shutil.copy(program, root / "usr/bin")
            copy_libraries_of(program, root)
        # Unlike a release, an ordinary build needs the machine's OpenSSL and the like.
        for program in self.build.culvert, *self.build.worker.parent.iterdir():
            copy_libraries_of(program, root)
        output_of(self.build.run("/sbin/ldconfig", "-r", root))
        return shutil.make_archive(root, "tar", root)

    def run(self, *command):
        return self.build.run(*self.inside, *command)

    def podman(self, *words):
        return self.run(*self.engine, *words)

    def start(self, *words, engine=None):
        """Starts a container that has no privileges and little room."""
        bare = "--cap-drop=all", "--security-opt=no-new-privileges", "--pull=never", "--rm"
        return self.build.start(
            *self.inside, *(engine or self.engine), "run", *bare, *CRAMPED, *words
        )


@pytest.fixture(scope="module")
def host(build):
    with contextlib.ExitStack() as cleanup:
        yield Host(build, cleanup)
