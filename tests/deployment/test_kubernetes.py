"""The Helm chart and its example. A real API server judges them, and Podman stands in for the
kubelet: it runs the pods that the API server stored, in the image of the Containerfile."""

import base64
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from container_host import IMAGE, RIGHT, ULIMITS, host, output_of  # noqa: F401
from harness import ROOT, finish, wait_until

# ruff: noqa: F811 (the fixture is imported)

CHART = ROOT / "packaging/helm/culvert"
EXAMPLE = ROOT / "packaging/helm/examples/pod.yaml"
TOOLS = ROOT / ".deps/kubernetes"
PACKAGES = "etcd", "kubernetes-server", "kubernetes-client", "kubernetes-helm"
TENANTS = "\ufeff# é😀\r\n[tenant alice]\r\nmemory = 3 GiB\r\n"
STANDARDS = {"culvert": "baseline", "team": "restricted"}  # of each namespace


def tool(name):
    if found := shutil.which(name, path=TOOLS / "bin") or shutil.which(name):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"this needs {name}, or micromamba to get it")
    subprocess.run(
        ["micromamba", "create", "-qyp", TOOLS, "-c", "conda-forge", *PACKAGES], check=True
    )
    return TOOLS / "bin" / name


class Cluster:
    """It listens on the loopback of the host's own network namespace, and ends with that."""

    def __init__(self, host):
        self.host, folder = host, host.folder
        (folder / "users").write_text("secret,admin,1,system:masters\n")
        output_of(host.run("openssl", "genrsa", "-out", folder / "accounts.key"))
        self._launch("etcd", f"--data-dir={folder}/etcd")
        self._launch(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=192.0.2.0/24",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the accounts
            "--service-account-issuer=https://cluster.invalid",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            f"--token-auth-file={folder}/users",
            f"--cert-dir={folder}/certificates",
        )
        place = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.client = ["env", f"KUBECONFIG={folder}/kubeconfig"]
        ask = *self.client, tool("kubectl"), "get", "--raw=/readyz"
        wait_until(lambda: host.run(*ask).returncode == 0, "the API server is ready")
        for namespace, standard in STANDARDS.items():
            self.kubectl("create", "namespace", namespace)
            label = f"pod-security.kubernetes.io/enforce={standard}"
            self.kubectl("label", "namespace", namespace, label)

    def _launch(self, name, *options):
        with (self.host.folder / f"{name}.log").open("w") as log:
            subprocess.Popen([*self.host.inside, tool(name), *options], stdout=log, stderr=log)

    def kubectl(self, *words):
        strict = "--warnings-as-errors"
        return output_of(self.host.run(*self.client, tool("kubectl"), strict, *words))

    def helm(self, *words):
        return output_of(self.host.run(*self.client, tool("helm"), *words))

    def get(self, namespace, name):
        return json.loads(self.kubectl("get", "-n", namespace, name, "-o=json"))

    def file_with(self, value):
        with tempfile.NamedTemporaryFile("w", dir=self.host.folder, delete=False) as file:
            json.dump(value, file, ensure_ascii=False)
        return file.name

    def store_secret(self, namespace, name, *files):
        sources = [f"--from-file={file}" for file in files]
        words = "create", "secret", "generic", name, *sources, "--dry-run=client", "-o=json"
        self.kubectl(
            "apply", "-n", namespace, "-f", self.file_with(json.loads(self.kubectl(*words)))
        )


class Pod:
    """What a kubelet would do for the fields that the chart and the example use."""

    def __init__(self, cluster, namespace, spec):
        self.cluster, self.namespace, self.spec = cluster, namespace, spec
        self.folder = Path(tempfile.mkdtemp(dir=cluster.host.folder))
        for volume in spec["volumes"]:
            (self.folder / volume["name"]).mkdir()
            (self.folder / volume["name"]).chmod(0o777 if "emptyDir" in volume else 0o755)
        self.refresh()

    def refresh(self):
        for volume in self.spec["volumes"]:
            if source := volume.get("secret"):
                data = self.cluster.get(self.namespace, f"secret/{source['secretName']}")["data"]
                files = {name: base64.b64decode(text) for name, text in data.items()}
            elif source := volume.get("configMap"):
                data = self.cluster.get(self.namespace, f"configmap/{source['name']}")["data"]
                files = {name: text.encode() for name, text in data.items()}
            else:
                continue
            folder = self.folder / volume["name"]
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            version.chmod(0o755)
            for name, content in files.items():
                (version / name).write_bytes(content)
                (version / name).chmod(source["defaultMode"])
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(f"..data/{name}")
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").rename(folder / "..data")

    def _start(self, container, *options):
        security = self.spec["securityContext"] | container["securityContext"]
        options = [*options, "--network=host", f"--user={security['runAsUser']}"]
        options += [f"--cap-add={name}" for name in security["capabilities"].get("add", [])]
        options += [f"--env={each['name']}={each['value']}" for each in container.get("env", [])]
        if security.get("readOnlyRootFilesystem"):
            options += ["--read-only", "--read-only-tmpfs=false"]
        for mount in container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            options.append(f"-v={self.folder / mount['name']}:{mount['mountPath']}:{mode}")
        options.append(f"--entrypoint={json.dumps(container['command'])}")
        return self.cluster.host.start(*options, container["image"], *container.get("args", []))

    def start(self, *options):
        for container in self.spec["initContainers"]:
            output_of(finish(self._start(container)))
        (container,) = self.spec["containers"]
        return self._start(container, *options)


@pytest.fixture(scope="module")
def cluster(host):
    return Cluster(host)


@pytest.fixture(scope="module")
def image(host):
    """Built from an archive that has a release's layout, and this build's files."""
    version = host.build.cached("CMAKE_PROJECT_VERSION")
    name, context = f"culvert-{version}-linux-x86_64", host.folder / "dist"
    context.mkdir()
    with tarfile.open(context / f"{name}.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(host.prefix, name)
    options = f"--file={ROOT}/packaging/container/Containerfile", f"--build-arg=BASE={IMAGE}"
    offline = "--network=none", "--pull=never", *ULIMITS
    output_of(host.podman("build", *options, *offline, f"--tag=culvert:{version}", context))


@pytest.fixture
def helm(build, tmp_path):
    return lambda *words: build.run(tool("helm"), *words, env={"XDG_CONFIG_HOME": str(tmp_path)})


def test_the_chart_passes_lint(build, helm):
    output_of(helm("lint", "--strict", CHART))
    version = build.cached("CMAKE_PROJECT_VERSION")
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize("setting", ["gpu=2", "gpus=0", "port=9464"])
def test_a_mistaken_value_is_named(helm, setting):
    result = helm("template", CHART, "--set", setting)
    assert result.returncode and setting.split("=")[0] in result.stderr


def test_the_api_server_accepts_the_chart_for_gpu_nodes(cluster):
    release = "9" * 53
    values = {"gpus": 8, "runtimeClassName": "nvidia", "extraArgs": ["--warm", 2], "swap": "8Gi"}
    values |= {"resources": {"limits": {"memory": "64Gi"}}, "nodeSelector": {"pool": "a"}}
    values |= {"gpuNodeSelector": {"nvidia.com/gpu.present": "true"}}
    for name, given in ("gpus", {}), (f"a{release[1:]}", values):
        options = "-n=culvert", "-f", cluster.file_with(given)
        manifest = cluster.host.folder / "manifest.yaml"
        manifest.write_text(cluster.helm("template", name, CHART, *options))
        cluster.kubectl("apply", "-n=culvert", "--validate=strict", "-f", manifest)
    pod = cluster.get("culvert", f"daemonset/{name}-c")["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.present": "true", "pool": "a"}
    assert "--swap=8Gi" in pod["containers"][0]["args"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": "8"}


def test_the_example_gets_a_gpu_from_the_charts_server(host, cluster, image):
    state, token = host.folder / "state", host.folder / "alice.token"
    tokens = host.build.culvert, "token", "--state", state
    token.write_text(output_of(host.run(*tokens, "create", "alice")))
    cluster.store_secret("culvert", "culvert-state", state / "key.pem", state / "tokens")
    cluster.store_secret("team", "culvert-token", f"token={token}")
    values = cluster.file_with({"sim": True, "tenants": TENANTS})
    cluster.helm("install", "culvert", CHART, "-n=culvert", "-f", values)
    template = cluster.get("culvert", "daemonset/culvert")["spec"]["template"]
    pod = template | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = "server"
    cluster.kubectl("create", "-n=culvert", "-f", cluster.file_with(pod))
    cluster.kubectl("create", "-n=team", "--validate=strict", "-f", EXAMPLE)

    service = cluster.get("culvert", "service/culvert-servers")["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert service["selector"].items() <= template["metadata"]["labels"].items()
    server_pod = Pod(cluster, "culvert", cluster.get("culvert", "pod/server")["spec"])
    server = server_pod.start("--name=server")
    while not (line := server.stdout.readline()).startswith("metrics at"):
        assert line, server.stderr.read()
    (container,) = server_pod.spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}

    def fetch(path, port):
        return host.run("curl", "-fsS", "--noproxy", "*", f"http://127.0.0.1:{ports[port]}{path}")

    def passes(probe):
        request = container[probe]["httpGet"]
        return fetch(request["path"], request["port"]).returncode == 0

    def start_client(*arguments):
        spec = cluster.get("team", "pod/gpu-client")["spec"]
        spec["containers"][0] |= {"image": IMAGE, "args": arguments}
        return Pod(cluster, "team", spec).start(
            "-i", "--add-host=culvert-servers.culvert.svc:127.0.0.1"
        )

    assert all(map(passes, ["startupProbe", "readinessProbe", "livenessProbe"] * 10))
    assert len(output_of(host.podman("top", "server", "pid")).split()) == len(["PID", "1"])
    output = output_of(finish(start_client("saxpy")))
    assert RIGHT in output and ", 3 GiB" in output

    client = start_client("chain", "8")
    assert client.stdout.readline() == "started\n"
    assert "alice" in output_of(host.podman("exec", "server", "culvert", "ps"))
    assert 'tenant="alice"' in output_of(fetch("/metrics", "metrics"))
    assert (server_pod.folder / "state/compiled/alice").stat().st_uid != 0

    # A pod that is deleted serves its clients on, here until a new Secret revokes their token.
    output_of(host.podman("kill", "--signal=TERM", "server"))
    wait_until(lambda: not passes("readinessProbe"), "the server drains")
    assert passes("livenessProbe") and client.poll() is None
    output_of(host.run(*tokens, "revoke", "alice"))
    cluster.store_secret("culvert", "culvert-state", state / "key.pem", state / "tokens")
    server_pod.refresh()
    wait_until(lambda: client.poll() is not None, "the client has lost the GPU")
    assert "revoked" in finish(client).stderr
    ended = finish(server)
    assert ended.returncode == 0
    assert [line for line in ended.stderr.splitlines() if "revoked" not in line] == []
