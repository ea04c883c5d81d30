"""A real single-node Slurm runs jobs through culvert, with the files of packaging/slurm.

Slurm, munge, sshd and the server share network, mount and pid namespaces of their own, which end
with the test. They get private keys and folders, and only loopback.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, finish, wait_until

PYTHON = "/usr/bin/python3"  # one that every user can run
TOOLS = "slurmctld", "slurmd", "sbatch", "munged", "sshd", "ssh", "ip", "unshare", PYTHON
USER, STRANGER = "nobody", "daemon"
SERVER = "tls://127.0.0.1:7117"
# With 127.0.0.1 alone, Slurm's lookups take the machine to have no IPv4.
ISOLATE = """set -e; mount -t tmpfs tmpfs /run; mkdir /run/sshd; hostname localhost
ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo; cat"""

SLURM_CONF = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/controller
SlurmdSpoolDir={0}/spool
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MpiDefault=none
PartitionName=all Nodes=ALL Default=YES
"""

SSHD_CONF = """ListenAddress 127.0.0.1
HostKey {0}/host-key
AuthorizedKeysFile {0}/authorized_keys
StrictModes no
"""

# Two processes, so that the request is seen to cover both. Then it waits to be looked at.
JOB = """#!/bin/bash
client() { culvert run -- "$PYTHON" "$FOLDER/quota_client.py"; }
unset CULVERT_MEMORY
(echo start; echo totals; echo allocate 1500; until [ -e go ]; do sleep 0.1; done) | client >first &
until [ "$(wc -l <first)" = 3 ]; do sleep 0.1; done 2>/dev/null
printf 'start\\nallocate 600\\nallocate 500\\n' | client >second 2>complaint
echo "$CULVERT_TOKEN_FILE" >path
wait
"""


class Cluster:
    def __init__(self, build, folder):
        self.build, self.folder, self.work = build, folder, folder / "work"
        self.scripts = folder / "scripts"
        self.daemons = []
        spaces = "--net", "--mount", "--uts"
        holder = "unshare", *spaces, "--pid", "--mount-proc", "--kill-child", "sh", "-c", ISOLATE
        self.holder = build.start(*holder)
        if not self.holder.stdout.readline():
            pytest.skip(f"cannot make namespaces: {finish(self.holder).stderr}")
        pids = f"--pid=/proc/{self.holder.pid}/ns/pid_for_children"
        self.inside = "nsenter", f"--target={self.holder.pid}", *spaces, pids, f"--wd={folder}"
        self.env = {
            "PATH": f"{folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURM_CONF": f"{folder}/slurm.conf",
            "FOLDER": str(folder),
            "PYTHON": PYTHON,
        }

    def run(self, *command, user="root"):
        become = "setpriv", f"--reuid={user}", "--regid=65534", "--clear-groups"
        start = *self.inside, "env", f"--chdir={self.work}", *(become if user != "root" else ())
        return self.build.run(*start, *command, env=self.env)

    def output(self, *command, user="root"):
        result = self.run(*command, user=user)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def lay_out(self):
        folder = self.folder
        folder.chmod(0o755)
        self.work.mkdir()
        shutil.chown(self.work, USER)
        for part in "bin", "lib", "libexec":
            shutil.copytree(self.build.root / part, folder / part, symlinks=True)
        shutil.copy(ROOT / "tests/quota_client.py", folder)
        shutil.copytree(ROOT / "packaging/slurm", self.scripts)
        for name, start in ("slurm.conf", SLURM_CONF.format(folder)), ("gres.conf", ""):
            text = (self.scripts / f"{name}.example").read_text()
            text = text.replace("/etc/slurm/culvert", str(self.scripts))
            text = text.replace("cpu[1-4] Gres", "cpu[1-4] NodeAddr=127.0.0.1 CPUs=4 Gres")
            (folder / name).write_text(start + text.replace("cpu[1-4]", "localhost"))

    def make_keys(self):
        folder = self.folder
        self.output("mungekey", f"--keyfile={folder}/munge.key")
        for key in "host-key", "key":
            self.output("ssh-keygen", "-N", "", "-t", "ed25519", "-f", folder / key)
        gate = f"{self.scripts}/token-gate {folder}/bin/culvert token --state {folder}/state"
        public = (folder / "key.pub").read_text()
        (folder / "authorized_keys").write_text(f'restrict,command="{gate}" {public}')
        (folder / "known").write_text("127.0.0.1 " + (folder / "host-key.pub").read_text())
        (folder / "sshd.conf").write_text(SSHD_CONF.format(folder))
        trust = f"-F none -o BatchMode=yes -o UserKnownHostsFile={folder}/known"
        self.ssh = f"ssh {trust} -i {folder}/key root@127.0.0.1"
        self.settings = (self.scripts / "culvert.conf").read_text()
        self.use_token_commands(f"{self.ssh} culvert token")

    def use_token_commands(self, *commands):
        words = " ".join(f'"{command}"' for command in commands)
        ours = f"servers={SERVER}\ntoken_commands=({words})\n"
        (self.scripts / "culvert.conf").write_text(self.settings + ours)

    def start_daemon(self, words):
        log = f"exec {words} >>{self.folder}/daemons.log 2>&1"
        self.daemons.append(self.build.start(*self.inside, "sh", "-c", log, env=self.env))

    def start(self):
        folder = self.folder
        files = f"--key-file={folder}/munge.key --seed-file=seed --pid-file=munge.pid"
        self.start_daemon(f"munged --foreground --socket={folder}/munge.socket {files}")
        self.start_daemon(f"{shutil.which('sshd')} -D -e -f {folder}/sshd.conf")
        self.start_daemon(f"culvert serve --sim --state {folder}/state --listen {SERVER}")
        wait_until((folder / "munge.socket").exists, "munge listens")
        self.start_daemon("slurmctld -D")
        self.start_daemon("slurmd -D")
        self.await_idle()

    def await_idle(self):
        wait_until(lambda: self.run("sinfo", "-ho", "%t").stdout == "idle\n", "the node is idle")

    def tokens(self):
        listing = self.output("culvert", "token", "list", "--state", self.folder / "state")
        heading, *rows = (line.split() for line in listing.splitlines())
        return [dict(zip(heading, row, strict=True)) for row in rows]

    def stop(self):
        for process in self.holder, *self.daemons:
            finish(process)
        for log in self.folder.glob("*.log"):
            print(log.name, log.read_text(), sep="\n")  # shown if a test failed


@pytest.fixture(scope="module")
def cluster(build):
    if os.geteuid():
        pytest.skip("Slurm needs root to run jobs as other users")
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is missing; install slurm-wlm, munge and openssh-server")
    if build.sanitizers:
        pytest.skip("the jobs' Python cannot load a sanitized library")
    with tempfile.TemporaryDirectory(prefix="culvert-") as folder:
        cluster = Cluster(build, Path(folder))
        try:
            cluster.lay_out()
            cluster.make_keys()
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


def test_job_is_held_to_its_request_and_its_token_ends_with_it(cluster):
    work = cluster.work
    (work / "job").write_text(JOB)
    submit = "sbatch", "--parsable", "--gres=culvert:2G", "--time=10", "job"
    job = cluster.output(*submit, user=USER).strip()
    wait_until(lambda: (work / "path").exists() and (work / "path").read_text(), "the job has run")
    assert (work / "first").read_text() == "0\n2048 2048 2048\n0\n"
    assert (work / "second").read_text() == "0\n2\n0\n"
    assert "this token has a GPU memory quota of 2048 MiB" in (work / "complaint").read_text()

    path = (work / "path").read_text().strip()
    token = cluster.output("cat", path, user=USER)
    assert "Permission denied" in cluster.run("cat", path, user=STRANGER).stderr
    everything = "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; scontrol -d show job; cat ../*.log"
    shown = cluster.output("sh", "-c", everything)
    assert path in shown and token.split("-")[1] not in shown
    (copy := cluster.folder / "copied-token").write_text(token)
    ask = "culvert", "ps", "--server", SERVER, "--token-file", copy
    assert USER in cluster.output(*ask)

    (work / "go").touch()
    cluster.await_idle()
    assert "the token was revoked" in cluster.run(*ask).stderr
    assert cluster.run("test", "-e", path).returncode == 1
    assert cluster.tokens()[-1]["LABEL"] == f"slurm:test:{job}:localhost"


@pytest.mark.parametrize(
    "options, memory, lifetime",
    [
        ("--gres=culvert:1536M --time=1-2:03:00", "1536MiB", 93780 + 3600),
        ("--gres=culvert:3000000 --time=5", "3MiB", 300 + 3600),
        ("--gres=culvert", "1MiB", 30 * 86400 + 3600),
    ],
)
def test_request_and_time_limit_become_the_tokens_terms(cluster, options, memory, lifetime):
    shown = cluster.output("srun", *options.split(), "printenv", "CULVERT_MEMORY", user=USER)
    token = cluster.tokens()[-1]
    assert (shown.strip(), token["MEMORY"], token["TENANT"]) == (memory, memory, USER)
    made, ends = (
        int(cluster.output("date", "+%s", "-d", token[k])) for k in ("CREATED", "EXPIRES")
    )
    assert 0 <= ends - made - lifetime <= 2


def test_cancelled_array_loses_each_of_its_tokens(cluster):
    cluster.await_idle()
    before = len(cluster.tokens())
    submit = "sbatch", "--parsable", "--array=1-2", "--gres=culvert:1G", "--wrap=sleep 600"
    job = cluster.output(*submit, user=USER).strip()
    wait_until(lambda: len(cluster.tokens()) == before + 2, "both have a token")
    cluster.output("scancel", job)
    cluster.await_idle()
    assert all(token["REVOKED"] != "-" for token in cluster.tokens())


def test_job_that_asks_for_nothing_gets_no_token(cluster):
    before = len(cluster.tokens())
    assert "CULVERT_TOKEN" not in cluster.output("srun", "env", user=USER)
    assert len(cluster.tokens()) == before


def test_store_out_of_reach_fails_the_job_and_spares_the_node(cluster):
    working, broken = f"{cluster.ssh} culvert token", f"{cluster.ssh} culvert token list"
    job = "srun", "--gres=culvert:1G", "echo", "has run"
    try:
        cluster.use_token_commands(broken)
        result = cluster.run(*job, user=USER)
        assert result.returncode and "has run" not in result.stdout
        assert "no token could be made: token-gate: this key only" in result.stdout
        cluster.await_idle()
        cluster.use_token_commands(broken, working)
        assert cluster.output(*job, user=USER) == "has run\n"
        cluster.await_idle()
    finally:
        cluster.use_token_commands(working)


def test_a_failure_of_squeue_is_shown_to_the_job(cluster):
    settings = cluster.scripts / "culvert.conf"
    before = settings.read_text()
    broken = cluster.folder / "broken"
    broken.mkdir()
    (broken / "squeue").write_text("#!/bin/sh\necho no controller >&2; exit 1\n")
    (broken / "squeue").chmod(0o755)
    try:
        settings.write_text(f"{before}PATH={broken}:$PATH\n")
        shown = cluster.output("srun", "--gres=culvert:1G", "env", user=USER)
        assert "gets no remote GPU: squeue: no controller" in shown and "CULVERT_TOKEN" not in shown
        cluster.await_idle()
    finally:
        settings.write_text(before)
