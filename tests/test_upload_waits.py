"""A wait for a small upload is queued only where nothing but later calls can see the upload."""

import json

import pytest
from tls_server import TlsServer

# How the wait travels to a near worker, and to a distant one.
SCENES = {
    "upload_to_an_idle_device": ("queued", "queued"),
    "upload_after_another": ("queued", "queued"),
    "upload_beside_plain_work": ("waiting", "queued"),
    "upload_beside_work_of_another_context": ("waiting", "queued"),
    "upload_to_pool_memory": ("waiting", "queued"),
    "upload_beside_a_polling_kernel": ("waiting", "waiting"),
    "upload_beside_a_host_function": ("waiting", "waiting"),
    "upload_to_shared_memory": ("waiting", "waiting"),
}


def last_wait(build, scene, settings, trace):
    result = build.run(build.program("cases"), scene, env=settings | {"CULVERT_TRACE": str(trace)})
    assert (result.returncode, result.stderr) == (0, "")
    calls = json.loads(trace.read_text().rstrip(",\n") + "]")
    *_, upload, wait = (call for call in calls if call["name"] in ("cvCopy", "cuStreamSynchronize"))
    assert (upload["name"], wait["name"]) == ("cvCopy", "cuStreamSynchronize")
    return wait["cat"]


@pytest.mark.parametrize("scene", SCENES)
def test_near(build, server, tmp_path, scene):
    settings = server.client_environment()
    assert last_wait(build, scene, settings, tmp_path / "trace") == SCENES[scene][0]


@pytest.mark.parametrize("scene", SCENES)
def test_distant(build, short_path, tmp_path, scene):
    with TlsServer(build, short_path) as server:
        settings = server.client_environment()
        assert last_wait(build, scene, settings, tmp_path / "trace") == SCENES[scene][1]
