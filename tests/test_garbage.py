"""Oversized and malformed messages end only their own connection, and take little memory."""

import contextlib
import fcntl
import mmap
import os
import random
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from access import ADMITTED, TLS, dial, preface, prove, secret_of, secure
from harness import PATIENCE, wait_until
from site_under_stress import GIB, MIB, SEED, read_to_end, site_starter

start_site = pytest.fixture(site_starter)

HELLO = struct.pack("<4I", 0x76756C63, 2, 1, 0).ljust(16 + 8 + 32 * 16 + 8192 + 24, b"\0")
CONTROL_CHANNEL = 1
CHANNEL_BYTES, REQUESTS_AT, REPLIES_AT, REPLIED_AT = 644 * 1024, 4096, 516 * 1024, 128
CU_INIT, TAKE_OUTPUT, INVALID_VALUE = 1, 3, 1
LINK_GREETING = struct.pack("<IHHqQQ", 0x6B6E6C63, 1, 1, 3600 * 10**9, 1, 0)
WRITE, BULK, PACKET_HELLO, CHANNEL, MAP, UNMAP = 3, 4, 7, 8, 9, 11


def request(call, *words, size=None, follows=0):
    size = 24 + 8 * len(words) if size is None else size
    return struct.pack(f"<IHxxQI4x{len(words)}Q", size, call, 0, follows, *words)


def unix_connection(site):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(str(site.server.socket))
    return connection


def worker_connection(site):
    connection = unix_connection(site)
    connection.sendall(HELLO)
    welcome = connection.recv(512)
    assert welcome[8] == 0, welcome
    return connection


def send_channel(connection, number, first_bytes, size=CHANNEL_BYTES, seals=fcntl.F_SEAL_SHRINK):
    """Hands over a channel that already holds these bytes, and returns its memory."""
    file = os.memfd_create("channel", os.MFD_ALLOW_SEALING)
    os.ftruncate(file, size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    os.pwrite(file, struct.pack("<Q", len(first_bytes)), 0)
    os.pwrite(file, first_bytes, REQUESTS_AT)
    memory = mmap.mmap(file, size)
    socket.send_fds(connection, [struct.pack("<QQ", CONTROL_CHANNEL, number)], [file])
    os.close(file)
    return memory


def result_of(connection, number, message):
    with send_channel(connection, number, message) as channel:
        wait_until(lambda: any(channel[REPLIED_AT : REPLIED_AT + 8]), "the worker answers")
        return struct.unpack_from("<4xi", channel, REPLIES_AT)[0]


def frame(packet):
    return struct.pack("<IIQ", 1, len(packet), 0) + packet + bytes(-len(packet) % 8)


def packet(kind, number=0, token=0, start=0, size=0, payload=b""):
    return frame(struct.pack("<IIQQQ", kind, number, token, start, size) + payload)


def link_connection(site):
    connection = secure(dial(site.tls, preface(TLS)))
    assert prove(connection, secret_of(site.token))[0] == ADMITTED
    return connection


def session_connection(site):
    connection = link_connection(site)
    connection.sendall(LINK_GREETING + packet(PACKET_HELLO, payload=HELLO))
    heard = b""
    while HELLO[:8] not in heard:  # the welcome
        heard += (more := connection.recv(65536))
        assert more
    return connection


def assert_is_ended_by(connection, garbage):
    with connection:
        with contextlib.suppress(OSError):
            connection.sendall(garbage)
        read_to_end(connection)


@contextlib.contextmanager
def among_bystanders(site):
    before = site.settle_after_use()
    bystanders = site.bystanders()
    yield random.Random(SEED)
    for client in bystanders:
        site.assert_finishes_well(client)
    assert site.settle_after_use() == before
    assert site.stop() < (GIB if site.build.sanitizers else 256 * MIB)


def test_garbage_for_the_manager(start_site):
    with among_bystanders(site := start_site()) as dice:
        for garbage in (
            dice.randbytes(4 * MIB),
            HELLO[:8] + dice.randbytes(4 * MIB),
            HELLO[:16] + b"\xff" * 8 + HELLO[24:],
            HELLO[:-26] + b"xx" + HELLO[-24:],
            preface(flags=0xFFFFFFFF),
            preface(version=0xFFFFFFFF),
            preface(TLS | 2, 0xFFFFFFFF, dice.randbytes(16)),
            preface(TLS) + dice.randbytes(4 * MIB),
        ):
            assert_is_ended_by(unix_connection(site), garbage)
            assert_is_ended_by(dial(site.tls), garbage)
        with unix_connection(site) as connection:
            socket.send_fds(connection, [b"no hello"], [connection.fileno()] * 200)
            read_to_end(connection)


def test_garbage_for_a_gateway(start_site):
    with among_bystanders(site := start_site()) as dice:
        trials = [(secure(dial(site.tls, preface(TLS))), dice.randbytes(MIB))]
        for garbage in (
            dice.randbytes(MIB),
            LINK_GREETING + struct.pack("<IIQ", 1, 0xFFFFFFFF, 0),
            LINK_GREETING + frame(b"short"),
            LINK_GREETING + packet(CHANNEL),
            LINK_GREETING + packet(PACKET_HELLO, payload=HELLO[:-8]),
        ):
            trials.append((link_connection(site), garbage))
        for garbage in (
            packet(0xFFFFFFFF),
            packet(CHANNEL, 0xFFFFFFFF),
            packet(WRITE, start=4096, size=2**63, payload=b"few bytes"),
            packet(BULK, start=4096, size=2**40),
            packet(MAP, token=1, size=2**46) + packet(UNMAP, start=2**64 - 4096, size=8192),
            b"".join(frame(dice.randbytes(40)) for _ in range(1000)),
        ):
            trials.append((session_connection(site), garbage))
        with ThreadPoolExecutor(len(trials)) as pool:  # each gateway waits a second for a goodbye
            list(pool.map(lambda trial: assert_is_ended_by(*trial), trials))


def test_garbage_for_a_worker(start_site):
    with among_bystanders(site := start_site()) as dice:
        for message, options in (
            (request(CU_INIT, size=0), {}),
            (request(CU_INIT, size=27), {}),
            (request(CU_INIT, size=2 * GIB + 8), {}),
            (request(CU_INIT, follows=2**32 - 1), {}),
            (request(CU_INIT, 0), {"size": 8192}),
            (request(CU_INIT, 0), {"seals": 0}),
        ):
            with worker_connection(site) as connection:
                send_channel(connection, 0, message, **options).close()
                read_to_end(connection)
        assert_is_ended_by(worker_connection(site), dice.randbytes(MIB))


def test_a_worker_takes_no_memory_for_mere_claims(build, start_site):
    channels = 32 if build.sanitizers else 2000
    with among_bystanders(site := start_site()):
        others = site.family.members()
        with worker_connection(site) as connection:
            (worker,) = site.family.members() - others
            for number in range(channels):
                send_channel(connection, number, request(CU_INIT, size=2 * GIB)).close()
            room = 2 * GIB - MIB
            assert result_of(connection, channels, request(CU_INIT, 0)) == 0
            assert result_of(connection, channels + 1, request(TAKE_OUTPUT, 8, 4, 8, 8)) == 0
            asks_for_much = request(TAKE_OUTPUT, room, 4, 8, room)
            assert result_of(connection, channels + 2, asks_for_much) == INVALID_VALUE
            # Memory that is promised and not yet touched, which the threads' stacks are too.
            promised = re.search(r"VmData:\s+(\d+)", Path(f"/proc/{worker}/status").read_text())
            assert build.sanitizers or int(promised[1]) * 1024 < channels * 32 * MIB
