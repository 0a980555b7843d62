"""The manual's commands and code run, page by page in an empty folder, and print what the manual shows.

A `console` block shows commands with their output, in which a line `...` stands for any lines. In Python, a
comment after `print` shows the output. A block whose first line is a file's name in a comment is that file.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import synth
from tests.topology.importers import machines
from tests.topology.test_fabric import discovered

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "schedules" / "README.md", *MANUAL]
NOT_HERE = re.compile(r"^(make|srun|ibnetdiscover) |claim_gpu|synth\.torch|--detect|--emulate|synth check")
NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?)(%?)")
SHAPE = re.compile(r"\w+: \d+ chunks, \d+ steps, \d+ slices?")
# Another release of HiGHS may find a schedule of another shape, and a slightly different time.
SEARCHED, COMPUTED = 0.03, 0.01

HOSTS = [f"gpu{number:02}" for number in range(1, 9)]
GIVEN = {
    "topo.txt": machines.dgx1(),
    "topology.conf": "SwitchName=leaf Nodes=gpu[01-08]\n",
    "fabric.txt": discovered([(f"{host} mlx5_{nic}", "leaf", "4xHDR") for host in HOSTS for nic in range(8)]),
}
STAND_INS = {
    "nvidia-smi topo -m | synth topology -": "synth topology topo.txt",
    "$SLURM_JOB_NODELIST": "gpu[03-05]",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def parsed(line):
    """Its words and its numbers. A percentage counts as a factor, so that 0.1% is close to 0.2%."""
    line = SHAPE.sub("", line)
    numbers = [float(number) + 100 * bool(percent) for number, percent in NUMBER.findall(line)]
    return NUMBER.sub(r"#\2", line).split(), numbers


def shows(shown, said, tolerance):
    """Whether the lines `said` are those `shown`."""
    if not shown or not said:
        return not said and set(shown) <= {"..."}
    if shown[0] == "...":
        return any(shows(shown[1:], said[skipped:], tolerance) for skipped in range(len(said) + 1))
    words, numbers = parsed(shown[0])
    return parsed(said[0]) == (words, pytest.approx(numbers, rel=tolerance)) and shows(
        shown[1:], said[1:], tolerance
    )


def test_other_output_is_noticed():
    said = ["first", "It takes 22.45 ms, 2.7% more.", "last"]
    assert shows(["...", "It takes 22.5 ms, 2.9% more.", "..."], said, COMPUTED)
    for line in "It takes 23 ms, 2.7% more.", "It takes 22.45 us, 2.7% more.", "It takes 22.45 ms, 5% more.":
        assert not shows(["...", line, "..."], said, COMPUTED)
    assert not shows(said[:2], said, COMPUTED)
    assert not shows(["last", "...", "first"], said, COMPUTED)


def output_of(line, command):
    for theirs, ours in STAND_INS.items():
        line = line.replace(theirs, ours)
    words = shlex.split(line, comments=True)
    if words[0] == "synth":
        return command(shlex.join(words[1:]), code=int(line.endswith("# exits with 1")))
    start = words.index("torchrun")
    variables = dict(word.split("=") for word in words[:start]) | {"SYNTH_CACHE": "cache"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words[start + 1 :]]
    done = subprocess.run(launch, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_commands(language, text, command):
    entries = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if language == "console" else text.splitlines()
    for line, *shown in (entry.splitlines() for entry in entries):
        if not NOT_HERE.search(line):
            said = output_of(line, command)
            tolerance = SEARCHED if line.startswith("synth solve") else COMPUTED
            assert shows(shown or ["..."], said.rstrip().splitlines(), tolerance), f"$ {line}\n{said}"


@each_page
@pytest.mark.filterwarnings("ignore::synth.errors.GuessWarning")
def test_the_examples_print_what_is_shown(page, command, capsys, tmp_path, monkeypatch):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    for name, text in GIVEN.items():
        (tmp_path / name).write_text(text)
    # The manual shows what two cores find.
    solve = synth.solve
    monkeypatch.setattr(synth, "solve", lambda *given, **options: solve(*given, **options | {"jobs": 2}))

    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            (tmp_path / named[1]).write_text(text)
        elif language == "yaml":
            (tmp_path / "example.yaml").write_text(text)
            command("topology example.yaml")
        elif language == "python":
            code = compile(text, str(page), "exec")
            if not NOT_HERE.search(text):
                exec(code, {})
                assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", text)
        elif language in ("sh", "console"):
            check_commands(language, text, command)


@each_page
def test_the_links_lead_somewhere(page):
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)

    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    files = [path for folder in ("synth", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    text = "".join(path.read_text() for path in [*files, *ROOT.glob(".github/workflows/*")])
    assert [page for page in re.findall(r"\bdocs/[\w/]+\.md", text) if not (ROOT / page).exists()] == []
