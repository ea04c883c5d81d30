"""Tests the generator on generator/sample.*, and pins what it makes of the real descriptions.

After a deliberate change to its output, run with UPDATE_EXPECTED=1 and review the difference.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

SAMPLES = ROOT / "tests/generator"
DESCRIPTION = (SAMPLES / "sample.api").read_text()
RULES = (SAMPLES / "sample.rules").read_text()
HEADER = (SAMPLES / "sample.h").read_text()
UPDATING = bool(os.environ.get("UPDATE_EXPECTED"))


@pytest.fixture
def generate(tmp_path):
    """Runs the generator's command in a tree that has the sample as its only API."""
    shutil.copytree(ROOT / "gen", tmp_path / "gen")
    for folder in ("api/cuda", "src/protocol", "include"):
        (tmp_path / folder).mkdir(parents=True)
    for area in ("", "GL", "EGL", "VDPAU", "Profiler"):
        (tmp_path / f"include/cuda{area}Typedefs.h").touch()

    def run(description=DESCRIPTION, header=HEADER, rules=RULES):
        (tmp_path / "api/cuda/sample.rules").write_bytes(rules.encode())
        (tmp_path / "api/cuda/sample.api").write_bytes(description.encode(errors="surrogateescape"))
        (tmp_path / "src/protocol/private_calls.h").write_bytes(header.encode())
        output = tmp_path / "output"
        shutil.rmtree(output, ignore_errors=True)
        command = [sys.executable, "-m", "gen.cuda", "--include", "include", "--output", output]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result, {path.name: path.read_text() for path in output.glob("*")}

    return run


def expected_files():
    return {path.stem: path.read_text() for path in SAMPLES.glob("expected/*.txt")}


def test_the_sample_gives_the_expected_files(generate):
    result, files = generate()
    assert (result.returncode, result.stderr) == (0, "")
    for name in files if UPDATING else ():
        (SAMPLES / f"expected/{name}.txt").write_text(files[name])
    expected = expected_files()
    assert files.keys() == expected.keys()
    for name, text in files.items():
        assert text == expected[name], name


@pytest.mark.parametrize(("start", "newline"), [("", "\r\n"), ("\ufeff", "\n"), ("\ufeff", "\r\n")])
def test_files_from_windows_read_like_clean_ones(generate, start, newline):
    texts = (start + text.replace("\n", newline) for text in (DESCRIPTION, HEADER, RULES))
    assert generate(*texts)[1] == expected_files()


def test_the_order_of_lines_does_not_change_the_wire(generate):
    files = generate("\n".join(reversed(DESCRIPTION.splitlines())))[1]
    for name in ("call_numbers.h", "call_traits.c", "client_stubs.c", "worker_calls.c"):
        assert files[name] == expected_files()[name]


# The line that names the call is replaced.
BAD_LINES = [
    ("cuDescribe", "cuDescribe", "starts with its wire number"),
    ("cuDescribe", "0 cuDescribe", "starts with its wire number"),
    ("cuDescribe", "70000 cuDescribe", "starts with its wire number"),
    ("cuDescribe", "- cuDescribe", "needs a wire number"),
    ("cuDescribe", "1 cuDescribe quick", "`quick` is not one of"),
    ("cuDescribe", "1 cuDescribe remember=always", "`remember` is one of"),
    ("cuDescribe", "1 cuDescribe forget", "`forget` is one of"),
    ("cuDescribe", "1 cuDescribe order=first", "`order` is all, stream or none"),
    ("cuDescribe", "1 cuDescribe .form=out", "no parameter `form`"),
    ("cuDescribe", "1 cuDescribe .shape=sideways", "not a way to cross"),
    ("cuDescribe", "1 cuDescribe .shape=codec", "not a way to cross"),
    ("cuDescribe", "1 cuDescribe .shape=out:shape", "not a way to cross"),
    ("cuDescribe", "1 cuDescribe .shape=out[]", "not a way to cross"),
    ("cuDescribe", "1 cuDescribe .name=in", "give the length of `name`"),
    ("cuFill", "2 cuFill .pattern=in[count]", "say how `void *start` crosses"),
    ("cuDraw", "6 cuDraw", "say how `Scene *drawn` crosses"),
    ("cuDraw", "5 cuDraw .drawn=codec:drawing", "wire number 5 belongs to cuRead_v2"),
    ("cuRead ", "- cuRead as=cuNothing", "must name a call that is described in full"),
    ("cuRead ", "- cuRead as=cuRead", "must name a call that is described in full"),
    ("cuRead ", "- cuRead as=cuList", "parameters differ from those of cuList"),
    ("cuPaint", "- cuPaint unsupported=taste", "no `reason taste` is defined"),
    ("cuUndeclared", "- cuUndeclared client", "no header declares it"),
    ("cuUndeclared", "- cuVersion client", "already described at"),
    # Each of these would otherwise compile, and do something other than it says.
    ("cuDescribe", "1 cuDescribe defer=true", "defer"),
    ("cuFill", "2 cuFill .start=address .pattern=in[count] .pattern=in", "pattern"),
    ("cuFill", "2 cuFill defer=true order=all .start=address .pattern=in[count]", "order"),
    ("cuFill", "2 cuFill .start=address .pattern=out[count]", "pattern"),
]


@pytest.mark.parametrize(("name", "line", "problem"), BAD_LINES, ids=[bad[1] for bad in BAD_LINES])
def test_a_bad_line_is_reported_with_its_place(generate, name, line, problem):
    lines = DESCRIPTION.splitlines()
    index = next(i for i, text in enumerate(lines) if re.match(rf"\S+ {name}", text))
    lines[index] = line
    result, _ = generate("\n".join(lines))
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert f"api/cuda/sample.api:{index + 1}: " in message
    assert problem in message


def test_a_struct_with_pointers_must_be_declared_plain(generate):
    result, _ = generate(DESCRIPTION.replace("plain Setting", ""))
    assert result.returncode == 1
    assert re.search(r"sample\.api:\d+: cuDescribe: say how `Setting setting`", result.stderr)


def test_a_call_without_a_line_fails_the_build(generate):
    result, _ = generate(header=HEADER + "CUresult cuNew(void);\n")
    assert (result.returncode, result.stderr) == (1, "no line in api/ describes cuNew\n")


def test_the_coverage_page_is_up_to_date(build):
    generated = (build.root / "generated/coverage.md").read_text()
    assert (ROOT / "docs/coverage.md").read_text() == generated, "run `ninja update-coverage`"


@pytest.mark.parametrize("api", ["cuda", "nvml"])
def test_wire_numbers_keep_their_calls(api):
    """New calls pass. Once released, add them to the list with UPDATE_EXPECTED=1."""
    numbered = re.compile(r"^(\d+) (\w+)", re.MULTILINE)
    described = "\n".join(path.read_text() for path in ROOT.glob(f"api/{api}/*.api"))
    now = dict(numbered.findall(described))
    listing = SAMPLES / f"{api}_wire_numbers.txt"
    pinned = dict(numbered.findall(listing.read_text()))
    if UPDATING:
        pinned = now | pinned
        listing.write_text("".join(f"{n} {pinned[n]}\n" for n in sorted(pinned, key=int)))
    number_of = {name: number for number, name in now.items()}
    assert pinned
    # A call may be retired, but its number then stays unused.
    assert [n for n, name in pinned.items() if now.get(n, name) != name] == []
    assert [name for n, name in pinned.items() if number_of.get(name, n) != n] == []


# The text on the left is replaced.
BAD_RULES = [
    ("handle CUstream INVALID_HANDLE", "", "cuFill: no rule says how `CUstream stream` is checked"),
    ("cuList .streams=in(context)", "", "no rule says how `CUstream *streams` is checked"),
    (".shape=note:shape", "", "no rule says how `Shape *shape` is checked"),
    ("cuFill .start=reach(count)", "", "no rule says how `void *start` is checked"),
    ("type const Scene * admit:scene", "", "no rule says how `const Scene *scene` is checked"),
    ("cuLau* by_hand", "", "no rule says how `void **arguments` is checked"),
    ("cuLau*", "cuPaint", "sample.rules:11: no call that reaches the driver is `cuPaint`"),
    ("in(context)", "in", "sample.rules:8: `in` is not a rule"),
    ("in(context)", "in(graph)", "its rules name the owner `graph`, which it lacks"),
    (".start=", ".end=", "sample.rules:7: cuFill has no parameter `end`"),
    (".shapes=safe", ".shapes=safe .shapes=safe", "`shapes` of cuName already has a rule"),
    (".function=ends", ".function=loose", "`function` is no output"),
]


@pytest.mark.parametrize(("old", "new", "complaint"), BAD_RULES)
def test_a_missing_or_bad_rule_fails_the_build(generate, old, new, complaint):
    result, _ = generate(rules=RULES.replace(old, new))
    assert result.returncode == 1
    assert complaint in result.stderr
