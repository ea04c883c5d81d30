"""Reaching a server over a stream: addresses, TLS, refusals, sessions and the client's gateway."""

import contextlib
import os
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from access import (
    ADMITTED,
    FINAL,
    JOINS,
    TLS,
    assert_works,
    complaint,
    dial,
    network_address,
    new_token,
    next_call,
    preface,
    prove,
    running_client,
    secret_of,
    secure,
    start_client,
    token_command,
    verdict_from,
)
from harness import PATIENCE, ROOT, await_log, children_of, finish, wait_until
from relay import Relay


@pytest.fixture
def state(short_path):
    return short_path / "state"


@pytest.fixture
def token(build, state):
    return new_token(build, state)


@pytest.fixture
def listen(start_server, state, token):
    def listen(address="tls://127.0.0.1:0", *options, **env):
        server = start_server("--listen", address, "--state", state, *options, env=env)
        return server, network_address(server)

    return listen


def skip_unless_it_binds(family, place):
    try:
        with socket.socket(family) as probe:
            probe.bind(place)
    except OSError:
        pytest.skip(f"this kernel has no loopback for {family.name}")


@pytest.mark.parametrize("address", ["TLS://LocalHost:0", "tcp://127.0.0.1:0", "tls://[::1]:0"])
def test_run_reaches_a_server(build, listen, state, token, tmp_path, address):
    if "::" in address:
        skip_unless_it_binds(socket.AF_INET6, ("::1", 0))
    server, address = listen(address, CULVERT_LOG="info")
    (tmp_path / "token").write_text(token)
    options = ["--server", address, "--token-file", tmp_path / "token"]
    result = build.run(build.culvert, "doctor", *options, env={"CULVERT_TOKEN": "overridden"})
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    await_log(server, r"serves NVML to process \d+ of alice at \S+ with token \w{12}\n")
    wait_until(lambda: not server.workers(), "the gateways and workers have ended")
    assert (state / "cache/alice").is_dir()


@pytest.mark.parametrize("insecure", [False, True])
def test_vsock(listen, token, insecure):
    skip_unless_it_binds(socket.AF_VSOCK, (1, socket.VMADDR_PORT_ANY))
    server, address = listen("vsock:1:0", *["--insecure"] * insecure)
    assert_works(server, address, token)
    if insecure:
        assert_works(server, address, token, CULVERT_INSECURE="1")
    else:
        assert "only TLS" in complaint(server, address, token, CULVERT_INSECURE="1")


def test_each_refusal_names_its_cause_on_both_sides(build, listen, state, token, short_path):
    server, address = listen(CULVERT_LOG="info")
    prefix, secret, fingerprint = token.split("-")
    revoked = new_token(build, state, "bob")
    token_command(build, state, "revoke", "bob")
    clear = address.replace("tls", "tcp")
    for place, given, told, logged in [
        (address, f"{prefix}-{secret[::-1]}-{fingerprint}", "unknown", "token is unknown"),
        (address, new_token(build, short_path / "other"), "fingerprint", "fingerprint"),
        (address, revoked, "was revoked", r"token \w+ of bob was revoked"),
        (clear, token, "tls://HOST:PORT", "without TLS"),
        (address, "", "needs a token", ""),
        (address, token[:-1], "not one whole token", ""),
        (address, "''", "is empty", ""),
        (token, "", "holds a token", ""),
    ]:
        line = complaint(server, place, given)
        assert told in line and "; " in line
        await_log(server, logged)
        assert secret not in line + server.log()
    assert "serves" not in server.log()


def test_loopback_needs_a_token_too(listen):
    server, address = listen("tcp://127.0.0.1:0")
    assert "needs a token" in complaint(server, address)
    await_log(server, "it has no token")


def test_clear_text_beyond_loopback_needs_consent_at_both_ends(build, state, token):
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    script = """
ip link set lo up && ip address add 192.0.2.1/32 dev lo || exit
"$0" serve --sim --listen tcp://192.0.2.1:7000 2>&1
"$0" serve --sim --listen 'tcp://*:7000' 2>&1
sh -c 'echo $$; exec "$0" serve --sim --listen "tcp://*:7000" --insecure' "$0" | {
    read -r server; read -r line
    "$0" doctor --server tcp://192.0.2.1:7000 | grep -c 'FAILED.*in clear'
    "$0" doctor --server tcp://192.0.2.1:7000 --insecure | grep -c 'right result'
    kill "$server"
}"""
    settings = {"CULVERT_STATE": str(state), "CULVERT_TOKEN": token}
    result = build.run("unshare", "--net", "sh", "-c", script, build.culvert, env=settings)
    lines = result.stdout.splitlines()
    assert ["add --insecure" in line for line in lines[:2]] == [True, True], result
    assert lines[2:] == ["1", "1"], result


def test_server_that_is_silent_or_absent_is_named(server, token):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tls://127.0.0.1:{silent.getsockname()[1]}"
        line = complaint(server, address, token, CULVERT_CONNECT_TIMEOUT="200ms")
        assert "did not answer within 0.2 s" in line
        with silent.accept()[0] as connection:
            assert secret_of(token) not in connection.recv(1 << 16)
    assert "Connection refused" in complaint(server, address, token)


def test_silent_and_foreign_clients_are_refused(listen):
    server, address = listen(CULVERT_CONNECT_TIMEOUT="500ms")
    with dial(address) as silent, dial(address, preface(TLS)) as halting:
        assert b"no hello came" in silent.recv(512)
        assert halting.recv(512) == b""
    await_log(server, r"refused 127.0.0.1:\d+: it was silent for 0.5 s")
    await_log(server, "fell silent before it had identified itself")
    with dial(address, preface(version=7)) as later:
        assert "version 2 and the client version 7" in verdict_from(later)[1]
    with dial(address, preface(TLS | 64)) as garbled:
        assert "malformed" in verdict_from(garbled)[1]


@pytest.mark.concurrent
def test_only_the_sessions_secret_joins_it(listen, token):
    _, address = listen()
    with pytest.raises(ssl.SSLError):
        secure(dial(address, preface(TLS)), newest=ssl.TLSVersion.TLSv1_2)
    with secure(dial(address, preface(TLS))) as first, contextlib.ExitStack() as stalled:
        if " aes " in Path("/proc/cpuinfo").read_text():
            assert first.cipher()[0] == "TLS_AES_128_GCM_SHA256"
        outcome, _, session, secret = prove(first, secret_of(token))
        assert outcome == ADMITTED
        joining = preface(TLS | JOINS, 1, session)
        for _ in range(80):
            stalled.enter_context(dial(address, joining))
        for proof, subflow, admitted in (secret_of(token), 1, 0), (secret, 2, 0), (secret, 1, 1):
            with secure(dial(address, joining)) as second:
                assert (prove(second, proof, subflow)[0] == ADMITTED) == admitted
    with dial(address, preface(TLS | JOINS, 1, b"another")) as lost:
        assert verdict_from(lost)[0] == FINAL


def test_flood_displaces_only_itself(build, listen, token):
    if build.sanitizers:
        pytest.skip("so many sanitized processes take gigabytes")
    server, address = listen(CULVERT_CONNECT_TIMEOUT="5m")
    with dial(address, preface(TLS)) as slow, contextlib.ExitStack() as flood:
        for first_bytes in [preface(TLS)] * 140 + [b""] * 300:
            flood.enter_context(dial(address, first_bytes, source="127.0.0.2"))
        await_log(server, "that of 127.0.0.2:.*too many")
        assert_works(server, address, token)
        wait_until(lambda: len(server.workers()) <= 128, "the strangers are bounded")
        with secure(slow) as connection:
            assert prove(connection, secret_of(token))[0] == ADMITTED


def test_revoking_ends_that_tokens_sessions_alone(build, listen, state, token):
    server, address = listen()
    other = running_client(server, address, new_token(build, state))
    client = running_client(server, address, token)
    first_id = token_command(build, state, "list").stdout.splitlines()[1].split()[0]
    assert token_command(build, state, "revoke", first_id).returncode == 0
    await_log(server, f"ended the session of .*: token {first_id} of alice was revoked")
    wait_until(lambda: next_call(client), "the client's calls fail")
    (line,) = finish(client).stderr.splitlines()
    assert "token was revoked" in line
    (state / "tokens").write_text("damaged")
    assert "cannot read its tokens" in complaint(server, address, token)
    assert next_call(other) == 0
    server.process.kill()  # it would wait for the gateway that lingers to explain


def test_session_outlives_its_manager(build, listen, token):
    server, address = listen()
    with Relay(build, address.removeprefix("tls://")) as relay:
        client = running_client(server, f"tls://{relay.address}", token)
        server.process.kill()
        server.process.wait()
        listen(address)
        relay.command("cut-all")
        assert relay.cuts and next_call(client) == 0
        assert finish(client).stderr == ""


@pytest.mark.parametrize(
    "options, env", [(["--grace", "0.5 s"], {}), ([], {"CULVERT_GRACE": ".5"})]
)
def test_grace_can_be_shortened_at_either_end(build, listen, token, options, env):
    server, address = listen("tls://127.0.0.1:0", *options)
    with Relay(build, address.removeprefix("tls://")) as relay:
        client = running_client(server, f"tls://{relay.address}", token, **env)
    assert next_call(client) != 0
    assert "0.5 seconds" in finish(client).stderr
    wait_until(lambda: not server.workers(), "the server has freed the session")


@pytest.mark.parametrize("action", ["signal.SIG_DFL", "signal.SIG_IGN", "lambda *_: None"])
def test_program_does_not_notice_its_gateway(listen, token, action):
    server, address = listen()
    prelude = f"""
import os, signal, threading
signal.signal(signal.SIGCHLD, {action})
signal.signal(signal.SIGINT, lambda *_: None)
threading.Thread(target=threading.Event().wait, daemon=True).start()
os.dup2(os.open("/dev/zero", os.O_RDONLY), 77)
os.chdir("/")
"""
    client = running_client(server, address, token, prelude)
    assert not children_of(client.pid)
    wanted = f"client-side\0{address}\0--detach\0".encode()
    gateways = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            gateways += [process] * (process / "cmdline").read_bytes().endswith(wanted)
    (gateway,) = gateways
    assert not (gateway / "fd/77").exists() and os.readlink(gateway / "fd/1") == "/dev/null"
    os.killpg(client.pid, signal.SIGINT)
    assert next_call(client) == 0
    assert finish(client).stderr == ""
    wait_until(lambda: not (gateway / "exe").exists(), "the gateway has ended")


def test_library_finds_the_gateway_from_where_it_really_is(build, listen, token, tmp_path):
    server, address = listen()
    (tmp_path / "libcuda.so.1").symlink_to(build.client_dir / "libcuda.so.1")
    prelude = f"""
import ctypes, os
os.chdir("{tmp_path}")
ctypes.CDLL("./libcuda.so.1")
os.chdir("/")
"""
    assert_works(server, address, token, prelude)
    copy = shutil.copytree(build.client_dir, tmp_path / "lib/culvert", symlinks=True)
    line = complaint(server, address, token, LD_LIBRARY_PATH=str(copy))
    assert f"cannot start {tmp_path}/libexec/culvert/culvert-gateway" in line


def test_gateway_that_is_still_connecting_ends_with_its_program(server, token):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        address = f"tls://127.0.0.1:{silent.getsockname()[1]}"
        client = start_client(server, address, token, CULVERT_CONNECT_TIMEOUT="5m")
        with silent.accept()[0]:
            client.kill()
            assert finish(client).stderr == ""


def forward(near, path):
    with near, socket.socket(socket.AF_UNIX) as far, contextlib.suppress(OSError):
        far.connect(str(path))
        while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
            (far if source is near else near).sendall(data)


def test_unix_socket_that_passes_no_descriptors_needs_no_token(start_server, short_path, state):
    server = start_server("--state", state, env={"CULVERT_LOG": "info"})
    with socket.create_server(str(short_path / "forwarded"), family=socket.AF_UNIX) as entrance:

        def accept():
            with contextlib.suppress(OSError):
                while pair := (entrance.accept()[0], server.socket):
                    threading.Thread(target=forward, args=pair, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        assert_works(server, f"unix:{short_path}/forwarded")
        entrance.shutdown(socket.SHUT_RDWR)
    await_log(server, f"serves CUDA to process \\d+ of uid:{os.getuid()} at local process")


def test_tls_that_is_forwarded_to_a_unix_socket_needs_its_token(start_server, state, token):
    server = start_server("--state", state)
    for secret, outcome in (bytes(32), FINAL), (secret_of(token), ADMITTED):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(PATIENCE)
        connection.connect(str(server.socket))
        connection.sendall(preface(TLS))
        with secure(connection) as secured:
            assert prove(secured, secret)[0] == outcome


def test_upstream_serves_clients_that_have_no_token(build, listen, state, token, short_path):
    server, address = listen()
    local = f"unix:{short_path}/local"
    command = [build.culvert, "serve", "--upstream", address, "--listen", local]
    assert "needs a token" in build.run(*command).stderr
    near = build.start(*command, env={"CULVERT_TOKEN": token})
    try:
        assert near.stdout.readline() == f"listening on {local}\n"
        assert_works(server, local)
        wait_until(lambda: not server.workers(), "the session has ended")
        token_command(build, state, "revoke", "alice")
        assert f"upstream server at {address} failed: the token was" in complaint(server, local)
    finally:
        near.send_signal(signal.SIGINT)
    assert finish(near).returncode == 0


def test_nvml_shows_a_remote_client_its_tenants_processes(build, listen, state, token):
    server, address = listen(CULVERT_TOKEN=token)
    running_client(server, server.address)
    running_client(server, address, new_token(build, state, "bob"))
    neighbour = running_client(server, address, token)
    for worker in server.workers():
        assert token not in Path(f"/proc/{worker}/environ").read_text()
    program = [sys.executable, ROOT / "tests/nvml_client.py", "processes", neighbour.pid]
    settings = {"CULVERT_SERVER": address, "CULVERT_TOKEN": token, **build.preload()}
    result = server.run(*program, env=settings)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("encoding, line_end", [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_config_names_the_server_and_the_token(listen, token, tmp_path, encoding, line_end):
    server, address = listen()
    config = tmp_path / "culvert/config"
    config.parent.mkdir()

    def save(path, text):
        path.write_bytes(text.replace("\n", line_end).encode(encoding))

    home = {"XDG_CONFIG_HOME": str(tmp_path)}
    save(config, f"# GPU\n\n  Server = '{address}' ; lab\nTOKEN_FILE=é token\n")
    save(config.with_name("é token"), f"# mine\n{token[:70]}\n{token[70:]} \n")
    assert_works(server, "", **home)
    assert "in CULVERT_TOKEN does not start" in complaint(server, "", "first", **home)
    save(config, f'server = unix:/absent\ntoken: "{token}"')
    assert_works(server, address, **home)
    assert "token file /first" in complaint(server, address, CULVERT_TOKEN_FILE="/first", **home)
