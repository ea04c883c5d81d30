"""A server with a socket for each tenant, and clients that take orders."""

import json
import sys
from pathlib import Path

from access import network_address, new_token
from harness import await_log, finish

OK, OUT_OF_MEMORY = "0", "2"


class Client:
    """quota_client.py. Calling it gives it an order, and returns its answer."""

    def __init__(self, server, inside=(), starts=True, **env):
        program = Path(__file__).with_name("quota_client.py")
        before = server.workers()
        self.process = server.start(
            *inside, sys.executable, program, env=server.build.preload() | env
        )
        self.started = self("start") if starts else None
        self.worker = max(server.workers() - before, default=None)

    def __call__(self, order):
        print(order, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def complaints(self):
        return finish(self.process).stderr.splitlines()


class Tenants:
    """alice and bob, each with a socket and a token. `keys` are alice's."""

    def __init__(self, build, start_server, folder, keys="", *options, env=None):
        self.build, self.folder, self.state = build, folder, folder / "state"
        self.tokens = {name: new_token(build, self.state, name) for name in ("alice", "bob")}
        (folder / "config").write_text(
            f"[tenant bob]\nsocket = {folder}/bob\n"
            f"[tenant alice]\nsocket = {folder}/alice\n{keys}\n"
        )
        listens = [f"--listen=unix:{folder}/{name}" for name in self.tokens]
        options = "--config", folder / "config", "--state", self.state, *options
        self.server = start_server(*options, *listens, "--listen=tls://127.0.0.1:0", env=env)
        await_log(self.server, "listening on tls")

    def client(self, name, is_remote=False, **more):
        address = network_address(self.server) if is_remote else f"unix:{self.folder}/{name}"
        return Client(self.server, CULVERT_SERVER=address, CULVERT_TOKEN=self.tokens[name], **more)

    def row(self, name):
        shown = self.build.run(self.build.culvert, "ps", "--json", "--server", self.server.address)
        (row,) = (row for row in json.loads(shown.stdout)["tenants"] if row["name"] == name)
        return row
