"""The systemd unit: as systemd-analyze judges it, and from its package in a virtual machine."""

import os
import re
import shutil
from pathlib import Path

import pytest
from access import CUDA_CLIENT
from harness import ROOT
from installations import BUILD_PATIENCE, attempt, make, output_of, program

UNIT = ROOT / "packaging/systemd/culvert.service"
SYSTEM = "systemd-sysv,udev,kmod,procps,libssl3,python3,linux-image-cloud-amd64"

TRIAL_UNIT = """
[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
ExecStart=python3 /trial/service_in_vm.py
StandardOutput=tty
"""


def test_systemd_accepts_the_unit(build, tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("ExecStart=culvert", f"ExecStart={build.culvert}"))
    result = attempt(program("systemd-analyze"), "verify", "--man=no", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_unit_is_hardened():
    output_of(program("systemd-analyze"), "security", "--offline=yes", "--threshold=40", UNIT)


def system_calls_in(names):
    for name in names:
        if name.startswith("@"):
            listing = output_of(program("systemd-analyze"), "syscall-filter", name)
            yield from system_calls_in(re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE))
        else:
            yield name


def test_the_unit_allows_each_call_that_a_worker_may_make():
    rules = (ROOT / "src/sandbox/system_calls.c").read_text()
    allowed = re.search("^SystemCallFilter=(.*)", UNIT.read_text(), re.MULTILINE)[1].split()
    wanted = set(re.findall(r"CALL\((\w+)\)", rules))
    assert "ioctl" in wanted and wanted - set(system_calls_in(allowed)) == set()


@pytest.fixture
def debian(build):
    """A system of this machine's release, which stays in the build folder."""
    if os.geteuid():
        pytest.skip("debootstrap needs root")
    root = build.root / "deployment/debian"
    if not root.exists():
        release = output_of("sh", "-c", ". /etc/os-release; echo $ID $VERSION_CODENAME").split()
        if release[0] != "debian":
            pytest.skip("the packages are tried on the Debian that built them")
        unfinished = root.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        options = ["--variant=minbase", f"--include={SYSTEM}", release[1], unfinished]
        output_of("unshare", "--mount", program("debootstrap"), *options, timeout=BUILD_PATIENCE)
        unfinished.rename(root)
    return root


def test_the_packaged_service_keeps_its_clients(build, request, tmp_path):
    qemu = program("qemu-system-x86_64")
    root = request.getfixturevalue("debian")
    trial, disk = root / "trial", tmp_path / "disk"
    shutil.rmtree(trial, ignore_errors=True)
    make("deb", f"BUILD={build.root}", f"DIST={trial}")
    shutil.copy(build.root / "examples/saxpy", trial)
    shutil.copy(Path(__file__).with_name("service_in_vm.py"), trial)
    (trial / "client.py").write_text(CUDA_CLIENT)
    (root / "etc/systemd/system/trial.service").write_text(TRIAL_UNIT)
    output_of(program("mke2fs"), "-q", "-t", "ext4", "-d", root, disk, "2G", timeout=BUILD_PATIENCE)
    said = output_of(
        *(qemu, "-accel", "tcg", "-cpu", "max", "-m", "2G", "-nographic", "-no-reboot"),
        *("-nic", "none", "-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
        *("-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.unit=trial.service"),
        timeout=BUILD_PATIENCE,
    )
    disk.unlink()
    print(said)
    assert "\nPASSED\n" in said
