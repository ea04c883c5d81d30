"""What one tenant can take of the server's machine, and what that leaves for another."""

import pytest
from access import new_token
from harness import await_log, wait_until
from tenants import OK, OUT_OF_MEMORY, Client

MIB = 1 << 20
both_ways = pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])


def assert_bystander_works(tenants):
    bystander = tenants.client("bob")
    assert [bystander.started, *map(bystander, ["allocate 8", "pin 8", "round_trip 8"])] == [OK] * 4
    assert bystander.complaints() == []


@both_ways
@pytest.mark.parametrize("order", ["pin 64", "register 64", "manage 64", "graph_copy 64"])
def test_every_kind_of_host_memory_counts_as_pinned(start_tenants, is_remote, order):
    tenants = start_tenants("pinned = 32m")
    client = tenants.client("alice", is_remote)
    assert (client(order), client("pin 16")) == (OUT_OF_MEMORY, OK)
    assert 16 * MIB <= tenants.row("alice")["pinned"] < 20 * MIB
    (line,) = client.complaints()
    assert "tenant alice has a pinned memory quota of 32 MiB" in line


@both_ways
def test_modules_count_until_they_end(start_tenants, is_remote):
    tenants = start_tenants("pinned = 8m")
    client = tenants.client("alice", is_remote)
    assert (client("load_modules 20"), client("reset"), client("load_modules 5")) == ("7", OK, "5")
    assert "raise `pinned`" in client.complaints()[0]


@both_ways
def test_the_drivers_own_memory_is_refused_at_the_limit(build, start_tenants, is_remote):
    if build.sanitizers:
        pytest.skip("the sanitizer's own memory would count")
    tenants = start_tenants("host_memory = 128m")
    client = tenants.client("alice", is_remote)
    assert (client("pin 80"), client("events"), client("pin 8")) == (OK, *[OUT_OF_MEMORY] * 2)
    row = tenants.row("alice")
    assert row["host_memory_limit"] == 128 * MIB <= row["host_memory"] < 144 * MIB
    assert "raise `host_memory`" in tenants.client("alice").complaints()[0]
    assert_bystander_works(tenants)
    assert "has a host memory quota of 128 MiB" in client.complaints()[0]


def test_memory_that_no_account_shows_ends_its_client(build, start_tenants):
    if build.sanitizers:
        pytest.skip("the sanitizer's own memory would count")
    tenants = start_tenants("host_memory = 64m")
    client = tenants.client("alice")
    assert client("allocate 128") == OK
    client("round_trip 128")  # the simulator's GPU memory is the worker's
    await_log(tenants.server, "of the server's memory, and `host_memory` allows 64 MiB")
    assert_bystander_works(tenants)


@both_ways
def test_threads_are_refused_at_the_limit_and_come_back(start_tenants, is_remote):
    tenants = start_tenants("threads = 64")
    greedy = tenants.client("alice", is_remote)
    assert 16 < int(greedy("threads 200")) < 64
    assert 56 <= tenants.row("alice")["threads"] <= 72 and greedy("allocate 1") == OK
    assert "raise `threads`" in tenants.client("alice").complaints()[0]
    assert_bystander_works(tenants)
    assert "raise `threads`" in greedy.complaints()[0]
    wait_until(lambda: tenants.row("alice")["threads"] == 0, "its threads have ended")
    assert tenants.client("alice")("threads 20") == "20"


@pytest.fixture
def capped(build, short_path):
    """A prefix under which /proc says that the machine has 1 GiB and 400 process ids."""
    if build.sanitizers or build.run("unshare", "-m", "true").returncode:
        pytest.skip("needs a mount namespace, and a build whose own memory is small")
    (short_path / "pid_max").write_text("400\n")
    script = f"""mount --bind {short_path}/pid_max /proc/sys/kernel/pid_max
        mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
        echo 1073741824 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes
        exec {build.culvert} "$@"
    """
    starter = short_path / "start"
    starter.write_text(f"#!/usr/bin/env -S unshare --mount sh -e\n{script}")
    starter.chmod(0o755)
    real, build.culvert = build.culvert, starter
    yield
    build.culvert = real


def test_with_no_config_a_tenant_cannot_take_the_machine(build, capped, start_server, short_path):
    tokens = {name: new_token(build, short_path, name) for name in ("greedy", "bystander")}
    server = start_server("--state", short_path, "--listen=tls://127.0.0.1:0", "--cache=4m")
    address = await_log(server, r"listening on (tls\S+)")[1]
    greedy, bystander = (
        Client(server, CULVERT_SERVER=address, CULVERT_TOKEN=token) for token in tokens.values()
    )
    assert 75 < int(greedy("threads 1000")) <= 100
    assert greedy("load_modules 20") == "20"
    assert [greedy("pin 256") for _ in range(3)] == [OK, OK, OUT_OF_MEMORY]
    assert int(greedy("load_modules 300")) < 256
    assert sum(file.stat().st_size for file in short_path.glob("cache/greedy/*")) <= 4 * MIB
    late = Client(server, CULVERT_SERVER=address, CULVERT_TOKEN=tokens["bystander"])
    for client in bystander, late:
        assert [*map(client, ["allocate 8", "pin 8", "round_trip 8", "threads 8"])] == [
            OK,
            OK,
            OK,
            "8",
        ]
    said = " ".join(greedy.complaints())
    assert "raise `threads`" in said and "host memory quota of 768 MiB" in said


def test_a_cache_keeps_to_its_tenants_limit_and_is_shown(start_tenants):
    tenants = start_tenants("cache = 8m")
    assert tenants.client("alice", True)("load_modules 30") == "30"
    size = sum(file.stat().st_size for file in tenants.state.glob("cache/alice/*"))
    row = tenants.row("alice")
    assert 6 * MIB <= size <= row["module_cache"] <= row["cache_limit"] == 8 * MIB


def test_a_full_disk_gives_up_its_caches_for_a_token(build, short_path):
    script = f"""mount -t tmpfs -o size=64k none {short_path}; cd {short_path}
        token="{build.culvert} token --state ."; $token create alice >/dev/null
        mkdir -p compiled/alice; cat /dev/zero >compiled/alice/large || $token revoke alice"""
    if build.run("unshare", "-rm", "true").returncode:
        pytest.skip("this user cannot make a mount namespace")
    result = build.run("unshare", "-rm", "sh", "-ec", script)
    assert "is revoked" in result.stdout and "the disk is full" in result.stderr


def test_each_tenant_gets_a_cgroup_with_its_limits(build, start_tenants, short_path):
    """Plain files stand in for the kernel's."""
    group = short_path / "cgroup"
    (group / "tenant-alice").mkdir(parents=True)
    names = "memory.max", "pids.max", "cgroup.procs"
    for path in group / "cgroup.subtree_control", *(group / "tenant-alice" / n for n in names):
        path.touch()
    client = start_tenants("host_memory = 8g\nthreads = 800", "--cgroup", group).client("alice")
    written = [int((group / "tenant-alice" / name).read_text()) for name in names]
    assert written == [9 << 30, 900, client.worker]
    result = build.run(
        build.culvert, "serve", "--sim", f"--listen=unix:{short_path}/s", "--cgroup", short_path
    )
    assert result.returncode == 1 and "cannot use the cgroup" in result.stderr
