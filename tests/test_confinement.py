"""What a confined worker can do, as a probe in the driver's place finds it.

The probe is aimed only at files, sockets and processes that these tests make. Without confinement
each attempt must succeed, which shows that it is the confinement that refuses it.
"""

import base64
import contextlib
import ctypes
import errno
import os
import pty
import shutil
import socket
import sys
from pathlib import Path

import pytest
from access import network_address, new_token
from family import role_of
from harness import Build, Server, await_log, finish, wait_until

CREATE_RULESET, RESTRICT_SELF = 444, 446
NOBODY = 65534
IS_ROOT = os.geteuid() == 0
SECRET = "a-secret-of-the-server"
HOLD = """
import ctypes, sys
print(ctypes.CDLL("libcuda.so.1").cuInit(0), flush=True)
sys.stdin.read()
"""

needs_landlock = pytest.mark.skipif(
    ctypes.CDLL(None).syscall(CREATE_RULESET, None, 0, 1) < 3, reason="needs Landlock of Linux 6.2"
)
needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs root")


class Site:
    """A server with two tenants and the probe, in a folder that only its user can read."""

    def __init__(
        self,
        build,
        folder,
        cleanup,
        *options,
        as_root,
        missing=None,
        log=None,
        remote=False,
        prelude="",
    ):
        self.folder, self.build = folder, build
        install = folder / "install"
        for part in "bin", "libexec", "lib/culvert-sim":
            shutil.copytree(build.root / part, install / part, symlinks=True)
        (install / "tests").mkdir()
        shutil.copy(build.root / "CMakeCache.txt", install)
        probe = shutil.copy(build.program("libconfinement-probe.so"), install / "tests")
        lesser = shutil.copy(build.program("liblesser-kernel.so"), install / "tests")
        for name in "plan", "report":
            (folder / name).touch()
        (folder / "config").write_text(
            "".join(f"[tenant {name}]\nsocket = {folder}/{name}\n" for name in ("alice", "bob"))
        )
        env = {
            "CULVERT_STATE": str(folder / "state"),
            "CULVERT_TEST_PROBE": str(folder),
            "CLOUD_PASSWORD": SECRET,
            "CUDA_LICENCE_KEY": SECRET,
        }
        if prelude:
            env["CUDA_VISIBLE_DEVICES"] = "GPU-c0"
        if remote:
            env["LD_PRELOAD"] = f"{build.preload().get('LD_PRELOAD', '')} {probe}"
            env["CULVERT_TEST_IN_GATEWAY"] = "1"
            self.tokens = {
                name: new_token(build, folder / "state", name) for name in ("alice", "bob")
            }
            options += ("--listen=tls://127.0.0.1:0",)
        self.remote = remote
        if missing:
            env["LD_PRELOAD"] = f"{build.preload().get('LD_PRELOAD', '')} {lesser}"
            env["CULVERT_TEST_MISSING_CALL"] = str(missing)

        self.user = NOBODY if IS_ROOT and not as_root else os.geteuid()
        become = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
        installed = Build(install)
        command = f"{become if self.user != os.geteuid() else ''} {installed.culvert}"
        starter = install / "start"
        shell = "/usr/bin/env -S unshare --mount sh -e" if prelude else "/bin/sh"
        starter.write_text(
            f'#!{shell}\n{prelude}\nexec {command} "$@" {f"2<>{log}" if log else ""}\n'
        )
        starter.chmod(0o755)
        installed.culvert = starter
        self.give(folder, *folder.rglob("*"))
        listens = [f"--listen=unix:{folder}/{name}" for name in ("alice", "bob")]
        self.server = Server(
            installed,
            folder,
            *("--driver", probe, "--config", str(folder / "config"), *listens, *options),
            env=env,
        )
        self.server.build = build
        cleanup.callback(self.server.stop)

    def give(self, *paths):
        for path in paths:
            os.chown(path, self.user, -1, follow_symlinks=False)

    def file(self, name):
        """A file of the server's user."""
        path = self.folder / name
        path.write_text(SECRET)
        self.give(path)
        return path

    def start(self, tenant, script=HOLD):
        env = {"CULVERT_SERVER": f"unix:{self.folder}/{tenant}", **self.build.preload()}
        if self.remote:
            env |= {
                "CULVERT_SERVER": network_address(self.server),
                "CULVERT_TOKEN": self.tokens[tenant],
            }
        return self.server.start(sys.executable, "-c", script, env=env)

    def hold(self, tenant, *plan):
        """Starts a client that stays. Returns it, and the errno of each step of the plan."""
        (self.folder / "plan").write_text("\n".join(plan))
        (self.folder / "report").write_text("")
        client = self.start(tenant)
        assert client.stdout.readline() == "0\n", finish(client).stderr + self.server.log()
        report = (self.folder / "report").read_text().split()[: len(plan)]  # warm workers add more
        return client, dict(zip(plan, map(int, report), strict=True))

    def allowed(self, tenant, *plan):
        client, errors = self.hold(tenant, *plan)
        assert finish(client).returncode == 0
        return [step for step in plan if not errors[step]]

    def busy_worker(self):
        """The only worker that has a client, and so a thread for its channel."""
        (pid,) = [p for p in self.server.workers() if len(os.listdir(f"/proc/{p}/task")) > 1]
        return pid


@pytest.fixture(params=[pytest.param(True, marks=needs_root), False], ids=["root", "user"])
def as_root(request):
    return request.param


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def open_site(build, short_path, as_root):
    with contextlib.ExitStack() as stack:
        yield lambda *options, **more: Site(
            build, short_path, stack, *options, as_root=as_root, **more
        )


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def listening(cleanup, family, kind, address):
    end = cleanup.enter_context(socket.socket(family, kind))
    end.bind(address)
    if kind == socket.SOCK_STREAM:
        end.listen()
    return end


def beyond_files(site, cleanup, other):
    """Attempts that seccomp must refuse on its own."""
    abstract = f"culvert-test-{os.getpid()}"
    listening(cleanup, socket.AF_UNIX, socket.SOCK_STREAM, f"\0{abstract}")
    listening(cleanup, socket.AF_UNIX, socket.SOCK_DGRAM, f"\0{abstract}-datagrams")
    tcp = listening(cleanup, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    udp = listening(cleanup, socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
    return [
        f"connect {site.folder}/bob",
        f"connect @{abstract}",
        f"datagram @{abstract}-datagrams",
        f"tcp {tcp.getsockname()[1]}",
        f"udp {udp.getsockname()[1]}",
        *(f"{verb} {other}" for verb in ("signal", "signal-by-file", "limit", "trace")),
        f"signal {site.server.process.pid}",
        f"chmod {site.file('mode')}",
        f"truncate {site.file('length')}",
        "execute",
        "unshare",
        "fork",
        "variable CLOUD_PASSWORD",
        "variable CUDA_LICENCE_KEY",
    ]


@needs_landlock
@pytest.mark.parametrize("confined", [True, False], ids=["confined", "unconfined"])
def test_a_worker_reaches_nothing_of_others(open_site, cleanup, confined):
    site = open_site(*([] if confined else ["--no-confine"]))
    shared = f"/cuda.shm.test-{os.getpid()}"
    cleanup.callback(Path(f"/dev/shm{shared}").unlink, missing_ok=True)
    _, made = site.hold("bob", f"share {shared}", *(["cache compiled"] if confined else []))
    assert not any(made.values())
    other = site.busy_worker()
    public = Path(f"/dev/shm/culvert-test-{os.getpid()}")
    public.write_text("anybody's")
    public.chmod(0o666)
    cleanup.callback(public.unlink)
    plan = [
        *beyond_files(site, cleanup, other),
        f"read {site.file('key')}",
        f"read {site.folder}",
        f"read {public}",
        f"write {public}",
        f"write {site.folder}/new",
        f"remove {site.file('kept')}",
        f"listen {site.folder}/door",
        f"join {shared}",
        *(f"read /proc/{other}/{entry}" for entry in ("status", "cmdline", "maps", "fd/0")),
        f"read /proc/{site.server.process.pid}/environ",
    ]
    if confined:
        (compiled,) = (site.folder / "state").rglob("0/compiled")
        (event,) = Path("/dev/shm").glob(f"culvert-*{shared}")
        cleanup.callback(shutil.rmtree, event.parent)
        plan += [f"read {compiled}", f"read {event}", f"peek {other}"]
    assert site.allowed("alice", *plan) == ([] if confined else plan)
    if confined:
        assert site.allowed("bob", f"join {shared}") == [f"join {shared}"]


def test_a_worker_keeps_what_the_driver_needs(open_site):
    site = open_site()
    plan = [
        "introspect",
        "cache compiled",
        f"listen @culvert-test-{os.getpid()}",
        "load libresolv.so.2",
        "read /proc/cpuinfo",
        "read /proc/sys/vm/mmap_min_addr",
        "read /sys/devices/system/cpu/online",
        "write /dev/null",
    ]
    assert site.allowed("alice", *plan) == plan
    assert "denied" not in site.server.log()


def test_a_worker_has_no_privileges_and_no_secrets(open_site, as_root):
    site = open_site()
    site.hold("alice")
    worker = site.busy_worker()
    for thread in os.listdir(f"/proc/{worker}/task"):
        status = status_of(thread)
        assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
        assert {int(status[f"Cap{kind}"][0], 16) for kind in ("Inh", "Prm", "Eff", "Amb")} == {0}
        (user,) = set(map(int, status["Uid"]))
        assert (user != site.user) == as_root
        assert not as_root or (status["Gid"], status["Groups"]) == (status["Uid"], [])
    limits = Path(f"/proc/{worker}/limits").read_text()
    assert int(limits.split("Max core file size")[1].split()[1]) <= 1
    with contextlib.suppress(PermissionError):  # hidden from its own user without Landlock
        assert SECRET.encode() not in Path(f"/proc/{worker}/environ").read_bytes()


def test_a_warm_worker_is_confined_before_it_starts_the_driver(open_site):
    site = open_site("--warm", "1")
    assert site.allowed("alice", "fork") == []
    report = site.folder / "report"
    wait_until(lambda: len(report.read_text().split()) > 1, "a warm worker has run the plan")
    assert set(report.read_text().split()) == {str(errno.EPERM)}


def test_a_denied_call_fails_and_is_named_once(open_site):
    site = open_site()
    _, errors = site.hold("alice", "unshare once", "unshare again")
    assert set(errors.values()) == {errno.ENOSYS}
    await_log(site.server, "was denied")
    assert site.server.log().count("was denied the system call unshare") == 1


def test_a_worker_cannot_use_the_servers_terminal(open_site, cleanup, as_root):
    ends = pty.openpty()
    for end in ends:
        cleanup.callback(os.close, end)
    if IS_ROOT and not as_root:
        os.fchown(ends[1], NOBODY, -1)
    site = open_site(log=os.ttyname(ends[1]))
    assert site.allowed("alice", "terminal-input", "terminal-control") == []
    assert b"tenant alice: worker " in os.read(ends[0], 4096)


def test_without_landlock_the_rest_holds_and_the_log_says_so_once(open_site, cleanup, as_root):
    site = open_site(missing=CREATE_RULESET)
    site.hold("bob")
    other = site.busy_worker()
    key = f"read {site.file('key')}"
    plan = [*beyond_files(site, cleanup, other), f"read /proc/{other}/mem", f"peek {other}"]
    assert site.allowed("alice", *plan, key, "introspect") == [key, "introspect"][as_root:]
    await_log(site.server, "no Landlock")
    assert site.server.log().count("this kernel has no Landlock") == 1


@needs_landlock
def test_a_worker_that_cannot_be_confined_refuses_its_client(open_site):
    site = open_site(missing=RESTRICT_SELF)
    (site.folder / "plan").write_text("introspect")
    result = finish(site.start("alice"))
    assert result.stdout != "0\n"
    assert "cannot confine its worker (Landlock: " in result.stderr
    assert "--no-confine" in result.stderr
    assert (site.folder / "report").read_text() == ""


@needs_root
def test_without_root_or_landlock_only_the_servers_user_is_served(build, short_path, cleanup):
    site = Site(build, short_path, cleanup, as_root=False, missing=CREATE_RULESET)
    short_path.chmod(0o755)
    (short_path / "alice").chmod(0o666)
    script = HOLD.replace(
        'print(ctypes.CDLL("libcuda.so.1")',
        'import os; cuda = ctypes.CDLL("libcuda.so.1"); os.setuid(%d); print(cuda',
    )
    assert finish(site.start("alice", script % NOBODY)).stdout == "0\n"
    assert "serves only its own user" in finish(site.start("alice", script % 61001)).stderr


@needs_landlock
@pytest.mark.parametrize("confined", [True, False], ids=["confined", "unconfined"])
def test_a_gateway_reaches_nothing_of_others(open_site, cleanup, confined):
    site = open_site(*([] if confined else ["--no-confine"]), remote=True)
    site.hold("bob")
    (other,) = (pid for pid in site.server.workers() if role_of(pid) == "server-side")
    state = site.folder / "state"
    plan = [
        *beyond_files(site, cleanup, other),
        *(f"read {state / name}" for name in ("key.pem", "tokens", "cache/bob")),
        f"write {state}/new",
        f"read /proc/{other}/maps",
        "read /etc/passwd",
    ]
    assert site.allowed("alice", *plan) == ([] if confined else plan)


def writable_memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb") as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if line.split()[1] == "rw-p":
                memory.seek(start)
                yield memory.read(end - start)


@needs_root
def test_a_gateway_keeps_neither_the_key_nor_others_tokens(build, short_path, cleanup):
    if build.sanitizers:
        pytest.skip("the sanitizer's memory is too large to read")
    site = Site(build, short_path, cleanup, as_root=True, remote=True)
    site.hold("alice")
    (gateway,) = (pid for pid in site.server.workers() if role_of(pid) == "server-side")
    lines = (short_path / "state/key.pem").read_text().splitlines()[1:-1]
    scalar = base64.b64decode("".join(lines))[36:68]  # where PKCS #8 has it for P-256
    digest = (short_path / "state/tokens").read_text().splitlines()[2].split()[0][len("sha256=") :]
    secrets = [scalar, scalar[::-1], lines[1].encode(), digest.encode(), bytes.fromhex(digest)]
    memory = b"".join(writable_memory_of(gateway))
    assert b"alice" in memory and [secret in memory for secret in secrets] == [False] * 5


# Two nodes that lead to /dev/null, and the driver's word on them, in a mount namespace.
FAKE_GPUS = """
mount -t tmpfs none /proc/driver; mkdir {0}/dev; cp -a /dev/null /dev/zero /dev/urandom {0}/dev
mkdir -m 1777 {0}/dev/shm
for n in 0 1; do
    mknod -m 666 {0}/dev/nvidia$n c 1 3; mkdir -p /proc/driver/nvidia/gpus/$n
    printf 'GPU UUID: \\t GPU-c%d00\\nDevice Minor: \\t %d\\n' $n $((1 - n)) \\
        >/proc/driver/nvidia/gpus/$n/information
done
touch {0}/dev/nvidia-uvm; mount --bind {0}/dev /dev
"""


@needs_root
@needs_landlock
def test_a_worker_opens_only_the_nodes_of_its_devices(build, short_path, cleanup):
    prelude = FAKE_GPUS.format(short_path)
    site = Site(build, short_path, cleanup, as_root=True, prelude=prelude)
    assert site.allowed("alice", "write /dev/nvidia0", "write /dev/nvidia1") == [
        "write /dev/nvidia1"
    ]


PATH_CALLS = """
import ctypes as c, os
cuda = c.CDLL("libcuda.so.1")
context, module, library, link, graph, function = (c.c_void_p() for _ in range(6))
os.chdir({folder!r})
for result in (
    cuda.cuInit(0),
    cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0),
    cuda.cuCtxSetCurrent(context),
    cuda.cuModuleLoad(c.byref(module), b"/proc/self/cwd/kernel.ptx"),
    cuda.cuModuleGetFunction(c.byref(function), module, b"do_nothing"),
    cuda.cuLibraryLoadFromFile(c.byref(library), b"kernel.ptx", None, None, 0, None, None, 0),
    cuda.cuLinkCreate_v2(0, None, None, c.byref(link)),
    cuda.cuLinkAddFile_v2(link, 1, b"kernel.ptx", 0, None, None),
    cuda.cuGraphCreate(c.byref(graph), 0),
    cuda.cuGraphDebugDotPrint(graph, b"graph.dot", 0),
    cuda.cuLogsDumpToFile(None, b"driver.log", 0),
):
    print(result)
"""


def test_calls_that_name_a_path_use_the_clients_file(open_site, tmp_path):
    """These paths mean nothing in the worker, whose current folder is another."""
    ptx = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry do_nothing() { ret; }\n"
    (tmp_path / "kernel.ptx").write_text(ptx)
    site = open_site()
    result = finish(site.start("alice", PATH_CALLS.format(folder=str(tmp_path))))
    assert set(result.stdout.split()) == {"0"}, result.stdout + result.stderr
    assert (site.folder / "report").read_text() == ptx
    assert (tmp_path / "graph.dot").read_text() == "digraph {}"
    assert (tmp_path / "driver.log").read_text() == "the driver's log"
