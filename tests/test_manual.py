"""The manual's commands and code run, page by page in an empty folder, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import synth
from synth.solvers import search
from tests.topology.importers import machines
from tests.topology.test_fabric import discovered

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "schedules" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS_GPUS = re.compile(r"claim_gpu|synth\.torch|comm\.tune|--detect|--emulate|--backend nccl")
QUICKLY = 0.3  # seconds of search: the commands are under test, not the schedules
PATIENTLY = 20  # for a forced method, which has no baseline to fall back on when the machine is busy

HOSTS = [f"gpu{number:02}" for number in range(1, 9)]
GIVEN = {
    "topo.txt": machines.dgx1(),
    "nccl-topo.xml": machines.system(machines.gpu(0) + machines.gpu(1)),
    "topology.conf": "SwitchName=leaf Nodes=gpu[01-08]\n",
    "fabric.txt": discovered([(f"{host} mlx5_{nic}", "leaf", "4xHDR") for host in HOSTS for nic in range(8)]),
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(language, text):
    """Those of `synth`, each with the file that its output goes to."""
    prompt = r"\$ " if language == "console" else ""
    pattern = rf"^{prompt}(?:nvidia-smi topo -m \| )?synth ([^>#\n]*)(?:> (\S+))?"
    found = re.findall(pattern, text.replace("$SLURM_JOB_NODELIST", "gpu[03-05]"), re.MULTILINE)
    return [(shlex.split(line), target) for line, target in found if not NEEDS_GPUS.search(f"synth {line}")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.filterwarnings("ignore::synth.errors.GuessWarning")
def test_the_examples_run(page, command, tmp_path, monkeypatch):
    for name, text in GIVEN.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "allreduce.json").write_bytes((ROOT / "schedules" / "dgx1-allreduce.json").read_bytes())
    solve = synth.solve

    def limited(*arguments, **options):
        return solve(*arguments, **options | {"time_limit": PATIENTLY if options.get("method") else QUICKLY})

    monkeypatch.setattr(synth, "solve", limited, raising=False)
    monkeypatch.setattr(search, "solve", limited)
    for language, text in blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            (tmp_path / named[1]).write_text(text)
        elif language == "yaml" and re.search("^(gpus|machines?):", text, re.MULTILINE):
            (tmp_path / "example.yaml").write_text(text)
            command("topology example.yaml")
        elif language == "python":
            code = compile(text, str(page), "exec")
            if not NEEDS_GPUS.search(text):
                exec(code, {})
        elif language in ("sh", "console"):
            for words, target in commands(language, text):
                line = shlex.join("topo.txt" if word == "-" else word for word in words)
                said = command(line, errors=not target)
                if target:
                    (tmp_path / target).write_text(said)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"({page.relative_to(ROOT)}" not in readme] == []
