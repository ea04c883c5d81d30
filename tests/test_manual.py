"""The README and the manual agree with the product."""

import re
import shlex
import signal

import pytest
from harness import ROOT, finish
from ports import reserved_port

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("api/**/*.md")])
README_BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
README_SESSIONS = [block for block in README_BLOCKS if block.startswith("culvert")]


def text_of(name):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("session", README_SESSIONS, ids=range(len(README_SESSIONS)))
def test_the_readmes_commands_work(build, short_path, monkeypatch, session):
    monkeypatch.chdir(short_path)
    with reserved_port() as port:
        for shown, here in {
            "culvert serve": "culvert serve --sim",
            "/tmp/gpu": f"{short_path}/gpu",
            r"(\*|gpu):7117": f"127.0.0.1:{port}",
            "python train.py": shlex.quote(str(build.root / "examples/saxpy")),
            "(?m)^culvert": f"exec {shlex.quote(str(build.culvert))}",
            " *#.*": "",
        }.items():
            session = re.sub(shown, here, session)
        settings = {"CULVERT_STATE": str(short_path / "state")}
        server = None
        try:
            for line in session.splitlines():
                process = build.start("sh", "-c", line.removesuffix("&"), env=settings)
                if line.endswith("&"):
                    server = process
                    assert server.stdout.readline().startswith("listening on"), server.stderr.read()
                else:
                    result = finish(process)
                    assert result.returncode == 0, line + result.stdout + result.stderr
        finally:
            if server:
                server.send_signal(signal.SIGINT)
                assert finish(server).returncode == 0


def test_the_readmes_goals_exist():
    goals = set(re.findall(r"\bmake (\w+)", "".join(README_BLOCKS)))
    phony = re.search(r"^\.PHONY:(.*)", text_of("Makefile"), re.M)[1]
    assert {"demo", "test"} <= goals <= set(phony.split())


def test_the_demo_runs(build):
    result = build.run(ROOT / "examples/demo", build.root)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_option_and_variable_is_described(build):
    overview = build.run(build.culvert, "--help").stdout
    commands = re.findall(r"^  ([a-z]+) ", overview, re.M)
    helps = [overview, *(build.run(build.culvert, name, "--help").stdout for name in commands)]
    names = r"--[a-z][a-z-]+|CULVERT_[A-Z_]+"
    offered = set(re.findall(names, "".join(helps)))
    assert len(offered) > 35
    offered.remove("--device")  # a container engine's
    assert offered == set(re.findall(names, text_of("docs/configuration.md")))


def test_troubleshooting_quotes_real_messages():
    sources = "".join(path.read_text() for path in ROOT.glob("src/**/*.[ch]"))
    strings = re.sub(r'"\s*"', "", sources)
    cells = re.findall(r"^\| ([^|]*)\|", text_of("docs/troubleshooting.md"), re.M)
    messages = re.findall(r"`([^`]+)`", "".join(cells))
    assert len(messages) > 25
    assert [message for message in messages if message not in strings] == []


def test_the_walkthrough_shows_the_real_description():
    line = re.search(r"^ +(\d+ cu.*)$", text_of("CONTRIBUTING.md"), re.M)[1]
    assert line in text_of("api/cuda/streams.api").splitlines()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)
