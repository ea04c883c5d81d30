"""The files in stored/ were written by the first release, and must open in every later one."""

import json
import shutil
import sys

import pytest
from access import complaint, network_address, token_command
from harness import ROOT

STORED = ROOT / "tests/stored"


@pytest.fixture
def serve(start_server, short_path):
    """Starts a server on the stored key, cache and tenants, with the tokens in a given format."""

    def start(version):
        state = shutil.copytree(STORED, short_path / "state")
        shutil.copy(STORED / f"tokens-{version}", state / "tokens")
        options = ["--state", state, "--config", state / "tenants.ini"]
        server = start_server(*options, "--listen=tls://127.0.0.1:0")
        return server, state, network_address(server)

    return start


def run_client(build, **settings):
    settings |= {"LD_LIBRARY_PATH": str(build.client_dir), "CULVERT_STATS": "1", **build.preload()}
    result = build.run(sys.executable, STORED / "client.py", env=settings)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("version", [1, 2])
def test_tokens_tenants_config_and_cache_open(build, serve, short_path, version):
    server, _, address = serve(version)
    home = shutil.copytree(STORED, short_path / "culvert")
    config = (STORED / "config").read_text()
    (home / "config").write_text(config.replace("tls://127.0.0.1:7117", address))
    result = run_client(build, XDG_CONFIG_HOME=str(short_path))
    assert result.stdout == "256\n"
    assert "0 of 24 module bytes crossed" in result.stderr
    assert "revoked" in complaint(server, address, (STORED / "bob.token").read_text())


def test_a_tokens_terms_survive_a_rewrite(build, serve):
    _, state, address = serve(2)
    before = token_command(build, state, "list").stdout
    assert token_command(build, state, "create", "dave").returncode == 0
    assert "job:7" in before and token_command(build, state, "list").stdout.startswith(before)
    token = (STORED / "carol.token").read_text()
    assert run_client(build, CULVERT_SERVER=address, CULVERT_TOKEN=token).stdout == "64\n"


def test_a_trace_is_continued(build, serve):
    server, state, _ = serve(1)
    run_client(build, CULVERT_SERVER=server.address, CULVERT_TRACE=str(state / "trace.json"))
    events = json.loads((state / "trace.json").read_text().rstrip(",\n") + "]")
    assert [event["name"] for event in events].count("cuInit") == 2
