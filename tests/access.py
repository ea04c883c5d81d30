"""Servers with a state folder and network listeners, and clients that speak the stream protocol."""

import socket
import ssl
import struct
import sys

from harness import PATIENCE, await_log, finish

STREAM_MAGIC, TLS, JOINS = 0x73766C63, 1, 2
TRY_AGAIN, FINAL, ADMITTED = range(3)

# Prints the result of cuInit, and then that of a call to the worker for each line of its input.
CUDA_CLIENT = """
import ctypes, sys
cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_size_t())
print(cuda.cuInit(0) or cuda.cuCtxCreate_v2(size, 0, 0), flush=True)
for line in sys.stdin:
    print(cuda.cuMemAlloc_v2(size, ctypes.c_size_t(1)), flush=True)
"""


def token_command(build, state, *words):
    return build.run(build.culvert, "token", *words, "--state", state)


def new_token(build, state, tenant="alice", *options):
    result = token_command(build, state, "create", tenant, *options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def network_address(server):
    return await_log(server, r"listening on ((?!unix)\S+)")[1]


def start_client(server, address, token="", prelude="", **env):
    settings = {"CULVERT_SERVER": address, "CULVERT_TOKEN": token, **server.build.preload(), **env}
    return server.start(sys.executable, "-c", prelude + CUDA_CLIENT, env=settings)


def running_client(*arguments, **env):
    client = start_client(*arguments, **env)
    assert client.stdout.readline() == "0\n", finish(client).stderr
    return client


def next_call(client):
    print(file=client.stdin, flush=True)
    return int(client.stdout.readline())


def assert_works(*arguments, **env):
    client = running_client(*arguments, **env)
    assert next_call(client) == 0
    assert finish(client).stderr == ""


def complaint(*arguments, **env):
    """The one line of a client that cannot start."""
    result = finish(start_client(*arguments, **env))
    assert int(result.stdout) != 0
    (line,) = result.stderr.splitlines()
    return line


def preface(flags=0, subflow=0, session=b"", version=2):
    return struct.pack("<4I16s", STREAM_MAGIC, version, flags, subflow, session)


def dial(address, first_bytes=b"", source="127.0.0.1"):
    port = int(address.rpartition(":")[2])
    connection = socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0))
    connection.sendall(first_bytes)
    return connection


def secure(connection, newest=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = newest
    return context.wrap_socket(connection)


def verdict_from(connection):
    """The outcome, the refusal, and the session's id and secret."""
    refusal, outcome, session, secret = struct.unpack("<8x444sI8x16s32s", connection.recv(512))
    refusal = b"" if outcome == ADMITTED else refusal  # its place holds the session's key
    return outcome, refusal.rstrip(b"\0").decode(), session, secret


def prove(connection, secret, subflow=0):
    connection.sendall(struct.pack("<32sI20x", secret, subflow))
    return verdict_from(connection)


def secret_of(token):
    return bytes.fromhex(token.split("-")[1])
