"""`culvert cdi`: the spec, and the hook on made-up images. deployment/ has a real engine."""

import json
import os
import random
import shutil
import socket
import subprocess

import pytest

LIBRARIES = "opt/culvert/lib/culvert"
NAMES = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"]
LDCONFIG = shutil.which("ldconfig", path="/sbin:/usr/sbin")
UNSHARE = ["unshare", "--mount", *(["--user", "--map-root-user"] if os.geteuid() else [])]
BLANK_SONAME = b"x" * 40


def generate(build, *options, env=None):
    return build.run(build.culvert, "cdi", "generate", *options, env=env)


def spec_of(build, *options, env=None):
    result = generate(build, *options, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def mounts_of(holder):
    return {m["containerPath"]: m["hostPath"] for m in holder["containerEdits"]["mounts"]}


def test_spec_names_what_exists_and_only_fields_of_its_version(build, short_path):
    spec = spec_of(build, "--server", f"unix:{short_path}/gpu", "--nvidia-smi", "/bin/true")
    assert spec.keys() == {"cdiVersion", "kind", "devices", "containerEdits"}
    assert (spec["cdiVersion"], spec["kind"]) == ("0.5.0", "culvert.dev/gpu")
    (device,) = spec["devices"]
    assert device["name"] == "all"
    assert device["containerEdits"]["env"] == ["CULVERT_SERVER=unix:/run/culvert/gpu"]
    assert mounts_of(device) == {"/run/culvert": str(short_path)}
    assert mounts_of(spec)[f"/{LIBRARIES}"] == str(build.client_dir)
    assert mounts_of(spec)["/usr/bin/nvidia-smi"] == "/bin/true"
    edits = spec["containerEdits"]
    assert not [variable for variable in edits["env"] if variable.startswith("LD_")]
    assert [hook["path"] for hook in edits["hooks"]] == [str(build.culvert)]
    for mount in edits["mounts"] + device["containerEdits"]["mounts"]:
        assert mount.keys() <= {"hostPath", "containerPath", "type", "options"}
        if mount.get("type") != "tmpfs":
            assert os.path.exists(mount["hostPath"])
            assert {"bind", "ro", "nosuid", "nodev"} <= set(mount["options"])


def test_nvidia_smi_comes_from_the_path_unless_it_is_declined(build, short_path):
    (short_path / "nvidia-smi").touch(0o755)
    server = f"--server=unix:{short_path}/socket"
    path = {"PATH": f"::/nowhere:{short_path}"}
    found = mounts_of(spec_of(build, server, env=path))["/usr/bin/nvidia-smi"]
    assert found == f"{short_path}/nvidia-smi"
    assert "nvidia-smi" not in generate(build, server, "--nvidia-smi=none", env=path).stdout
    assert "no nvidia-smi" in generate(build, server, env={"PATH": "/nowhere"}).stderr


def test_any_path_survives_quoting(build):
    chance = random.Random(8)
    for _ in range(10):
        folder, name = ("".join(chance.choices('"\\\n\t\x01\x7f\x85é😀 ,:%{', k=8)) for _ in "ab")
        spec = spec_of(build, "--server", f"unix:/nowhere/{folder}/{name}x")
        (device,) = spec["devices"]
        assert mounts_of(device) == {"/run/culvert": f"/nowhere/{folder}"}
        assert device["containerEdits"]["env"] == [f"CULVERT_SERVER=unix:/run/culvert/{name}x"]


def test_each_tenants_socket_is_a_device(build, tmp_path):
    config = tmp_path / "tenants.ini"
    lines = ["[tenant a@b.example]", "Socket = /nowhere/a/s", "[tenant none]", "[tenant 7]"]
    config.write_text("\ufeff" + "\r\n".join([*lines, "socket=/nowhere/ab/s"]))
    devices = {d["name"]: mounts_of(d) for d in spec_of(build, "--config", config)["devices"]}
    assert devices == {
        "a_b.example": {"/run/culvert": "/nowhere/a"},
        "7": {"/run/culvert": "/nowhere/ab"},
    }
    both = spec_of(build, "--config", config, "--server", "unix:/nowhere/c/s")["devices"]
    assert [device["name"] for device in both] == ["all", "a_b.example", "7"]


@pytest.mark.parametrize(
    ("tenants", "complaint"),
    [
        ({"a": "/nowhere/a", "b": "/nowhere/b"}, "overlap"),
        ({"a": "/nowhere/a/s", "b": "/nowhere/s"}, "overlap"),
        ({"a@b": "/nowhere/a/s", "a_b": "/nowhere/b/s"}, "two devices"),
        ({"a-": "/nowhere/a/s"}, "must end in a letter or digit"),
        ({}, "no tenant"),
    ],
)
def test_tenants_that_cannot_be_devices_are_refused(build, tmp_path, tenants, complaint):
    config = tmp_path / "tenants.ini"
    sections = [f"[tenant {name}]\nsocket = {path}" for name, path in tenants.items()]
    config.write_text("\n".join(["[default]", *sections]))
    result = generate(build, "--config", config)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr


def test_a_folder_that_holds_more_than_the_socket_is_refused(build, short_path):
    server = f"--server=unix:{short_path}/socket"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{short_path}/other")
    assert f"would also reach {short_path}/other" in generate(build, server).stderr
    short_path.chmod(0o1777)
    assert "anyone can put files" in generate(build, server).stderr


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ([], 2, "culvert cdi generate"),
        (["generate", "more"], 2, "unexpected argument"),
        (["generate", "--output", "/nowhere/spec"], 2, "*.json"),
        (["generate", "--server", "tls://gpu.example:7117"], 1, "--upstream"),
        (["generate", "--server", "unix:/nowhere/\udcff/s"], 1, "not UTF-8"),
        (["generate", "--server", "unix:/nowhere/s", "--nvidia-smi", "/"], 1, "not a program"),
        (["hook"], 1, "only a container runtime"),
    ],
)
def test_mistakes_are_explained(build, words, status, complaint):
    result = build.run(build.culvert, "cdi", *words)
    assert (result.returncode, result.stdout) == (status, "")
    assert complaint in result.stderr


def test_output_is_replaced_whole_or_not_at_all(build, tmp_path):
    output = tmp_path / "cdi/culvert.json"
    options = "--output", output, "--server"
    assert generate(build, *options, "unix:/nowhere/old").returncode == 0
    old = output.read_text()
    limited = "sh", "-c", 'ulimit -f 1; exec "$@"', "sh", build.culvert, "cdi", "generate"
    assert "cannot write" in build.run(*limited, *options, "unix:/nowhere/new").stderr
    assert output.read_text() == old
    with output.open() as reader:
        assert generate(build, *options, "unix:/nowhere/new").returncode == 0
        assert reader.read() == old
    assert "/run/culvert/new" in output.read_text()
    assert (os.listdir(output.parent), output.stat().st_mode & 0o777) == ([output.name], 0o644)


@pytest.fixture(scope="session")
def blank_library(tmp_path_factory):
    if not LDCONFIG or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("the hook's tests need ldconfig and a mount namespace")
    path = tmp_path_factory.mktemp("cdi") / "blank"
    soname = f"-Wl,-soname={BLANK_SONAME.decode()}"
    subprocess.run(
        ["cc", "-shared", "-nostdlib", soname, "-xc", os.devnull, "-o", path], check=True
    )
    return path.read_bytes()


class Image:
    """A bundle whose root has culvert's libraries where the spec mounts them."""

    def __init__(self, build, bundle, blank):
        self.build, self.bundle, self.blank = build, bundle, blank
        self.root = bundle / 'ro"ot é😀'
        self.cache = self.root / "etc/ld.so.cache"
        for folder in "etc/ld.so.conf.d", "opt/culvert/loader":
            (self.root / folder).mkdir(parents=True)
        for name in NAMES[1::2]:
            self.add_library(f"{LIBRARIES}/{name}")
            (self.root / LIBRARIES / name.removesuffix(".1")).symlink_to(name)

    def add_file(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content)

    def add_library(self, path):
        soname = os.path.basename(path).encode().ljust(len(BLANK_SONAME), b"\0")
        self.add_file(path, self.blank.replace(BLANK_SONAME, soname))

    def ldconfig(self, *options):
        subprocess.run([LDCONFIG, "-X", "-r", self.root, *options], check=True, capture_output=True)

    def listing(self):
        text = subprocess.check_output([LDCONFIG, "-p", "-C", self.cache], errors="replace")
        return [line for line in text.splitlines() if " => " in line]

    def hook(self, *variables, before=":", after=":"):
        """Runs it between two scripts, in the root and in a mount namespace of their own."""
        config = {
            "annotations": {"root": '}]\\"', "nested": [[{"root": {"path": "/nowhere"}}], 1.5]},
            "process": {"terminal": False, "env": list(variables)},
            "root": {"readonly": True, "path": self.root.name},
        }
        (self.bundle / "config.json").write_text(json.dumps(config, indent="\t"))
        state = json.dumps({"pid": 1, "bundle": str(self.bundle)})
        script = f'cd "$1" && {before} && printf %s "$2" | "$0" cdi hook && {after}'
        return self.build.run(*UNSHARE, "sh", "-c", script, self.build.culvert, self.root, state)

    def prepare(self, *variables, **scripts):
        result = self.hook(*variables, **scripts)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout


@pytest.fixture
def image(build, tmp_path, blank_library):
    return Image(build, tmp_path, blank_library)


@pytest.mark.parametrize("layout", ["new", "compat"])
def test_the_cache_is_what_ldconfig_would_make(image, layout):
    chance = random.Random(layout)
    stems = ["cuda", "cudart", "cuda9", "cud", "nvidia-ml", "nvidia-m1", "nvidia", "z", "3", "A"]
    for _ in range(60):
        name = f"lib{chance.choice(stems)}.so.{chance.choice([0, 2, 10, '1a', '1.9', '1.10'])}"
        levels = (
            ["", "glibc-hwcaps/x86-64-v2/", "glibc-hwcaps/x86-64-v3/"] if layout == "new" else []
        )
        image.add_library(f"extra/{chance.choice(levels or [''])}{name}")
    image.ldconfig("-c", layout, "/extra", f"/{LIBRARIES}")
    expected = image.listing()
    image.ldconfig("-c", layout, "/extra")
    assert len(image.listing()) == len(expected) - len(NAMES)
    image.prepare()
    assert image.listing() == expected
    once = image.cache.read_bytes()
    image.prepare()
    assert image.cache.read_bytes() == once


def test_the_containers_own_ldconfig_keeps_the_libraries(image):
    image.add_file("etc/ld.so.conf", b"include /etc/ld.so.conf.d/*.conf\n")
    image.prepare()
    ours = image.listing()
    image.ldconfig()
    assert image.listing() == ours
    assert len(ours) == len(NAMES)


def test_a_damaged_cache_still_gives_the_libraries(image):
    chance = random.Random(3)
    for name in "glibc-hwcaps/x86-64-v2/liba.so.1", "libb.so.1":
        image.add_library(f"lib/{name}")
    image.ldconfig()
    sound = image.cache.read_bytes()
    for _ in range(20):
        damaged = bytearray(sound[: chance.choice([len(sound), chance.randrange(1, len(sound))])])
        for _ in range(4):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 0x7F, 0xFF])
        image.cache.write_bytes(damaged)
        image.prepare()
        assert f"/{LIBRARIES}/libcuda.so.1\0".encode() in image.cache.read_bytes()


def test_the_images_own_drivers_are_hidden_but_kept(image):
    rivals = ["usr/local/cuda-13/compat/libcuda.so.580", "own/libcuda.so.1", "lib/libcuda.so.1"]
    image.add_library(rivals[2])
    image.ldconfig()
    for rival in rivals:
        image.add_file(rival, b"rival")
    (image.root / "usr/local/cuda").symlink_to("/usr/local/cuda-13")
    (image.root / "usr/local/cuda-13/compat/libcuda.so.1").symlink_to("libcuda.so.580")
    compare = " && ".join(f"cmp {rival} {LIBRARIES}/libcuda.so.1" for rival in rivals)
    image.prepare("A=b", f"LD_LIBRARY_PATH=:/none;/own:/{LIBRARIES}", after=compare)
    assert [(image.root / rival).read_bytes() for rival in rivals] == [b"rival"] * 3
    assert all(f"=> /{LIBRARIES}/" in line for line in image.listing())


@pytest.mark.parametrize("way", ["{}", "../" * 30 + "{}", "/proc/self/root{}"])
def test_no_link_leads_out_of_the_image(image, way):
    outside = image.bundle / "outside"
    outside.mkdir()
    for name in "ld.so.cache", "libcuda.so.1":
        (outside / name).write_text("untouched")
    (image.root / "proc").mkdir()
    (image.root / "own").symlink_to(way.format(outside))
    (image.root / ".culvert-draft").symlink_to(outside / "ld.so.cache")
    (image.root / "etc/ld.so.conf.d").rmdir()
    (image.root / "etc/ld.so.conf.d").symlink_to(way.format(outside))
    image.cache.symlink_to(way.format(outside / "ld.so.cache"))
    scripts = {"before": "mount --rbind /proc proc", "after": "cat ../outside/*"}
    assert image.prepare("LD_LIBRARY_PATH=/own", **scripts) == "untouched" * 2

    shutil.rmtree(image.root / "etc")
    (image.root / "etc").symlink_to(way.format(outside))
    assert "cannot replace the container's /etc/ld.so.cache" in image.hook(**scripts).stderr
    assert [path.read_text() for path in outside.iterdir()] == ["untouched"] * 2


@pytest.mark.parametrize(
    "mounts",
    [
        "mount --bind etc etc",
        'mount --bind . . && cd "$PWD" && mount -o remount,bind,ro "$PWD"',
    ],
    ids=["volume", "read-only"],
)
def test_a_cache_that_may_not_be_written_is_covered(image, mounts):
    image.add_library("lib/libz.so.1")
    image.ldconfig()
    before = image.cache.read_bytes()
    mounts += " && mount -t tmpfs tmpfs opt/culvert/loader"
    listing = image.prepare(before=mounts, after=f"{LDCONFIG} -p -C etc/ld.so.cache")
    assert "=> /lib/libz.so.1" in listing and f"=> /{LIBRARIES}/libcuda.so.1" in listing
    assert image.cache.read_bytes() == before


@pytest.mark.parametrize("own", [None, b"/lib/own.so"])
def test_cupti_is_preloaded_only_while_the_container_runs(image, own):
    if own:
        image.add_file("etc/ld.so.preload", own)
    mounts = "mount -t tmpfs tmpfs opt/culvert/loader"
    listed = image.prepare(before=mounts, after="cat etc/ld.so.preload").split()
    assert listed == [*(own or b"").decode().split(), f"/{LIBRARIES}/libcupti.so.13"]
    assert (image.root / "etc/ld.so.preload").read_bytes() == (own or b"")


def test_a_pipe_and_a_loop_hold_nothing_up(image):
    os.mkfifo(image.cache)
    (image.root / "loop").symlink_to("loop")
    image.prepare("LD_LIBRARY_PATH=/loop")
    assert len(image.listing()) == len(NAMES)


def test_a_root_without_the_specs_mounts_is_left_alone(image):
    shutil.rmtree(image.root / "opt")
    assert "generate the spec again" in image.hook().stderr
    assert not image.cache.exists()
