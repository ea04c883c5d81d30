"""The recipes of docs/containers.md, in Podman's containers, on the simulator."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from container_host import ENGINE, IMAGE, RIGHT, host, output_of  # noqa: F401
from harness import Server, finish, wait_until

# ruff: noqa: F811 (the fixture is imported)

GPU = "--network=none", "--device=culvert.dev/gpu=all"
NAMESPACES = [f"/proc/self/ns/{kind}" for kind in ("ipc", "mnt", "net", "pid", "uts")]
NOBODY = 65534


def generate(host, *options):
    spec = "--output=/run/cdi/culvert.json"
    output_of(host.run(host.prefix / "bin/culvert", "cdi", "generate", spec, *options))


@pytest.fixture
def folder(host):
    path = Path(tempfile.mkdtemp(dir=host.folder))
    path.chmod(0o755)
    return path


@pytest.fixture
def server(host, folder):
    server = Server(host.build, folder)
    generate(host, "--server", server.address, "--nvidia-smi", shutil.which("uname"))
    yield server
    server.stop()


def run(host, *words, engine=None):
    return output_of(finish(host.start(*words, engine=engine)))


def test_a_cramped_container_of_its_own_gets_the_gpu(host, server):
    script = f"""
        readlink {" ".join(NAMESPACES)}
        echo memlock $(ulimit -l) shm $(df --output=size /dev/shm)
        saxpy
        cases two_gibibytes_can_be_pinned
        cases shared_events_order_two_processes"""
    lines = run(host, *GPU, IMAGE, "sh", "-ec", script).splitlines()
    outside = output_of(host.run("readlink", *NAMESPACES)).split() + [*map(os.readlink, NAMESPACES)]
    assert not set(lines[: len(NAMESPACES)]) & set(outside)
    assert "memlock 64 shm 1K-blocks 1024" in lines
    assert lines[-1].endswith(RIGHT)


def test_the_container_has_what_frameworks_look_for(host, server):
    script = """
        test -c /dev/nvidiactl
        cat /dev/nvidiactl && exit 1
        nvidia-smi
        cat /proc/self/maps
        ldconfig -p
        ldconfig
        ldconfig -p"""
    output = run(host, *GPU, IMAGE, "sh", "-ec", script)
    assert output.startswith("Linux\n")
    assert " /opt/culvert/lib/culvert/libcupti.so.13\n" in output
    for name in "libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1":
        assert output.count(f"\t{name} (libc6,x86-64) => /opt/culvert/lib/culvert/{name}\n") == 2


def test_a_container_and_its_running_program_outlast_the_server(host, server, folder):
    container = host.start("-i", *GPU, IMAGE, "sh", "-ec", "chain 8; saxpy")
    assert container.stdout.readline() == "started\n"
    server.process.kill()
    server.process.wait()
    successor = Server(host.build, folder)
    try:
        assert RIGHT in output_of(finish(container))
    finally:
        successor.stop()


def test_a_container_outlasts_the_socket_itself(host, server, folder):
    script = "saxpy; read line; saxpy || echo no server; read line; saxpy"
    container = host.start("-i", *GPU, IMAGE, "sh", "-ec", script)
    assert RIGHT in "".join(container.stdout.readline() for _ in range(3))
    server.stop()
    assert not server.socket.exists()
    print(file=container.stdin, flush=True)
    assert container.stdout.readline() == "no server\n"
    successor = Server(host.build, folder)
    try:
        print(file=container.stdin, flush=True)
        assert RIGHT in output_of(finish(container))
    finally:
        successor.stop()


def test_another_user_needs_the_sockets_group(host, server):
    user = "--user=1234", "--read-only"
    assert "Permission denied" in finish(host.start(*GPU, *user, IMAGE, "saxpy")).stderr
    os.chown(server.socket, -1, 4321)
    server.socket.chmod(0o660)
    assert RIGHT in run(host, *GPU, *user, "--group-add=4321", IMAGE, "saxpy")


def test_a_user_namespace(host, server):
    server.socket.chmod(0o666)
    maps = "--uidmap=0:100000:65536", "--gidmap=0:100000:65536"
    assert RIGHT in run(host, *GPU, *maps, "--read-only", IMAGE, "saxpy")


def test_rootless_podman(host, server):
    home = host.folder / "nobody"
    home.mkdir()
    for path in home, server.socket:
        os.chown(path, NOBODY, NOBODY)
    engine = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env", "-i"]
    engine += [f"PATH={os.defpath}", f"HOME={home}", f"XDG_RUNTIME_DIR={home}"]
    engine += ["podman", *ENGINE, "--runtime=runc"]
    output_of(host.run(*engine, "import", host.archive, IMAGE))
    assert RIGHT in run(host, *GPU, IMAGE, "saxpy", engine=engine)


def test_an_image_with_its_own_driver_and_search_path(host, server, folder):
    (folder / "Containerfile").write_text(
        f"FROM {IMAGE}\n"
        "COPY libcuda.so.1 /usr/local/cuda/compat/\n"
        "COPY libcuda.so.1 /own/\n"
        "ENV LD_LIBRARY_PATH=/own\n"
    )
    (folder / "libcuda.so.1").write_text("no library")
    output_of(host.podman("build", "--network=none", "--tag=localhost/own", folder))
    script = "echo $LD_LIBRARY_PATH; saxpy; LD_LIBRARY_PATH=/usr/local/cuda/compat saxpy"
    output = run(host, *GPU, "localhost/own", "sh", "-ec", script)
    assert output.startswith("/own\n") and output.count(RIGHT) == 2


def test_a_tenants_device_has_its_quota(host, folder):
    sockets = {name: folder / name / "socket" for name in ("alice", "bob")}
    config = folder / "tenants.ini"
    config.write_text(
        f"[tenant alice]\nsocket = {sockets['alice']}\nmemory = 2GiB\n"
        f"[tenant bob]\nsocket = {sockets['bob']}\nmemory = 5GiB\n"
    )
    for socket in sockets.values():
        socket.parent.mkdir()
    listens = [f"--listen=unix:{socket}" for socket in sockets.values()]
    server = Server(host.build, folder, f"--config={config}", *listens)
    try:
        wait_until(sockets["bob"].exists, "the server listens for tenants")
        generate(host, "--config", config)
        for name, size in ("alice", 2), ("bob", 5):
            device = f"--device=culvert.dev/gpu={name}"
            assert f", {size} GiB" in run(host, "--network=none", device, IMAGE, "saxpy")
    finally:
        server.stop()


def with_bind_mounts(host, server):
    mounts = f"-v={host.prefix}:/opt/culvert:ro", f"-v={server.socket.parent}:/run/culvert:ro"
    launcher = "/opt/culvert/bin/culvert", "run", "--server", "unix:/run/culvert/socket", "--"
    return "--network=none", *mounts, IMAGE, *launcher


def test_bind_mounts_alone(host, server):
    assert RIGHT in run(host, *with_bind_mounts(host, server), "saxpy")


def test_gvisor(host, server):
    if not shutil.which("runsc"):
        pytest.skip("this needs gVisor's runsc")
    flags = "host-uds=open", "ignore-cgroups", "network=none"
    engine = [*host.engine, "--runtime=runsc", *(f"--runtime-flag={flag}" for flag in flags)]
    script = "uname -r; saxpy"
    output = run(host, *with_bind_mounts(host, server), "sh", "-ec", script, engine=engine)
    assert RIGHT in output and os.uname().release not in output


def test_a_containers_root_cannot_see_or_kill_anothers_client(host, server):
    def clients(output):
        return [line.split()[0] for line in output.splitlines()[1:]]

    culvert, place = host.prefix / "bin/culvert", f"--server={server.address}"
    mounts = (
        f"--volume={host.prefix}:{host.prefix}:ro",
        f"--volume={server.socket.parent}:{server.socket.parent}",
    )
    hold = "cases", "hold_memory_in_a_blocked_call"
    other = host.start(*GPU, IMAGE, *hold)
    wait_until(
        lambda: clients(output_of(host.build.run(host.build.culvert, "ps", place))),
        "the other has a client",
    )
    (worker,) = clients(output_of(host.build.run(host.build.culvert, "ps", place)))
    assert clients(run(host, *GPU, *mounts, IMAGE, culvert, "ps", place)) == []
    result = finish(host.start(*GPU, *mounts, IMAGE, culvert, "kill", place, worker))
    assert result.returncode == 1 and "no client has the ID" in result.stderr
    output_of(host.build.run(host.build.culvert, "kill", place, worker))
    assert finish(other).stdout == "holding\n"
