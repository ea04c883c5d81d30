"""`culvert token`, the state folder and mistakes in the client's config file."""

import hashlib
import stat

import pytest
from access import new_token, secret_of, token_command
from harness import finish


def rows(build, state):
    return [line.split() for line in token_command(build, state, "list").stdout.splitlines()[1:]]


def test_concurrent_creations_share_one_key_and_store_only_hashes(build, tmp_path):
    state = tmp_path / "new/state"
    command = [build.culvert, "token", "create", "alice"]
    makers = [build.start(*command, env={"CULVERT_STATE": str(state)}) for _ in range(8)]
    tokens = [finish(maker).stdout.strip() for maker in makers]
    assert len(set(tokens)) == 8 and len({token.split("-")[2] for token in tokens}) == 1
    ids = {hashlib.sha256(secret_of(token)).hexdigest()[:12] for token in tokens}
    assert {row[0] for row in rows(build, state)} == ids
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    for file in state.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert not any(secret_of(token).hex() in file.read_text() for token in tokens)


def test_revoke_takes_a_tenant_or_an_id(build, tmp_path):
    tokens = [new_token(build, tmp_path, tenant) for tenant in ("a", "b", "a", "b")]
    assert token_command(build, tmp_path, "revoke", "a").stdout.count("is revoked") == 2
    token_command(build, tmp_path, "revoke", rows(build, tmp_path)[1][0].upper())
    assert [row[2] == "-" for row in rows(build, tmp_path)] == [False, False, False, True]
    result = token_command(build, tmp_path, "revoke", tokens[3])
    assert result.returncode == 1 and "no token" in result.stderr
    assert tokens[3][:30] not in result.stderr


@pytest.mark.parametrize(
    "name, old, new, cause",
    [
        ("tokens", "tokens 1", "tokens 3", "line 1: a newer release"),
        ("tokens", "tenant=", "colour=red tenant=", "line 2: it has a field"),
        ("tokens", "tenant=", "memory=0 tenant=", "line 2: it is damaged"),
        ("tokens", "tenant=", "expires=soon tenant=", "line 2: it is damaged"),
        ("tokens", "tenant=", "tenant=../", "line 2: it is damaged"),
        ("tokens", "sha256=", "sha256=0", "line 2: it is damaged"),
        ("tokens", "created", "\0", "not a text file"),
        ("key.pem", "BEGIN", "", "is damaged"),
    ],
)
def test_damaged_or_newer_file_is_named_and_kept(build, tmp_path, name, old, new, cause):
    new_token(build, tmp_path)
    file = tmp_path / name
    file.write_text(text := file.read_text().replace(old, new))
    for command in ["token", "create", "bob"], ["serve", "--sim", "--listen=tls://127.0.0.1:0"]:
        result = build.run(build.culvert, *command, "--state", tmp_path)
        assert (result.returncode, result.stdout) == (1, "")
        assert str(file) in result.stderr and cause in result.stderr
        assert file.read_text() == text


def test_failed_write_loses_no_token(build, tmp_path):
    new_token(build, tmp_path)
    command = ["prlimit", "--fsize=150", build.culvert, "token", "create", "bob"]
    result = build.run(*command, "--state", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert [row[3] for row in rows(build, tmp_path)] == ["alice"]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("hush", "no '='"),
        ("tokn = hush", "key is unknown"),
        ("token = 'hush", "quotes"),
        ("SERVER = hush", "given before"),
        ("insecure = hush", "neither yes nor no"),
        pytest.param("token = " + "hush" * 4096, "too long", id="long"),
    ],
)
def test_bad_config_line_is_named_but_not_quoted(build, tmp_path, line, cause):
    config = tmp_path / ".config/culvert/config"
    config.parent.mkdir(parents=True)
    config.write_text(f"server = unix:/a\n\n{line}\n")
    home = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}
    result = build.run(build.culvert, "run", "true", env=home)
    assert result.returncode == 2 and "hush" not in result.stderr
    assert f"{config}, line 3: " in result.stderr and cause in result.stderr
    assert build.run(build.culvert, "run", "--server=unix:/b", "true", env=home).returncode == 0
