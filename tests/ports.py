"""Ports for tests that name one before a server has it, or after the server has ended."""

import contextlib
import errno
import socket


@contextlib.contextmanager
def reserved_port(hosts=("127.0.0.1",)):
    """A port that a server can take on each of `hosts`, and that the kernel gives to nobody else.

    Its holders never listen. That a port is free on one address says nothing about the next.
    """
    while True:
        with contextlib.ExitStack() as holders:
            port = 0
            try:
                for host in hosts:
                    holder = holders.enter_context(socket.socket())
                    holder.bind((host, port))
                    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    port = holder.getsockname()[1]
            except OSError as error:
                if not port or error.errno != errno.EADDRINUSE:
                    raise
                continue
            yield port
            return
