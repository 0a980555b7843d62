"""Imports point one way, a name means one thing, and what a user does not ask for is not loaded."""

import ast
import doctest
import importlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import networkx as nx
import pytest

import synth

PACKAGE = Path(synth.__file__).parent
LAYERS = "topology collective schedule solvers nccl interop runtime torch bench report cli"
RUNTIME_LAYERS = "bootstrap lowering backends startup"


def modules_in(package):
    paths = {path: path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py")}
    return {".".join(name.parts).removesuffix(".__init__"): path for path, name in sorted(paths.items())}


MODULES = modules_in(PACKAGE)


def import_graph(modules):
    """Every import counts: at the top, inside a function, for types only, or by a name in a string."""
    graph = nx.DiGraph()
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Constant) and re.fullmatch(r"synth(\.\w+)+(:\w+)?", str(node.value)):
                names = {node.value.partition(":")[0]} & modules.keys()
            for name in names:
                home = name if name in modules else name.rpartition(".")[0]
                if home in modules and home != module:
                    graph.add_edge(module, home)
    return graph


def circles(graph):
    return [sorted(part) for part in nx.strongly_connected_components(graph) if len(part) > 1]


@pytest.mark.parametrize(("package", "order"), [("synth", LAYERS), ("synth.runtime", RUNTIME_LAYERS)])
def test_imports_point_down(package, order):
    level = {f"{package}.{folder}": level for level, folder in enumerate(order.split())}
    folders = {name for name, path in MODULES.items() if path.name == "__init__.py"}
    assert {name for name in folders if name.rpartition(".")[0] == package} == level.keys()

    def layer(module):
        # The list of the solvers belongs to them. It lies outside their folder so that --help loads none.
        module = module.replace("synth.methods", "synth.solvers.methods")
        return next((level[folder] for folder in level if f"{module}.".startswith(f"{folder}.")), -1)

    # The utility modules beside the folders of synth lie below all. The runtime's lie above and below.
    judged = [
        name
        for name in MODULES
        if layer(name) >= 0 or (package == "synth" and name not in ("synth", "synth.__main__"))
    ]
    graph = import_graph(MODULES)
    assert [edge for edge in graph.out_edges(judged) if layer(edge[1]) > layer(edge[0])] == []


def test_no_modules_import_each_other_in_a_circle():
    assert circles(import_graph(MODULES)) == []


@pytest.mark.parametrize(
    "hidden", ["def f():\n  from synth import a", "if TYPE_CHECKING:\n  import synth.a", "HOME = 'synth.a:A'"]
)
def test_a_hidden_circle_is_found(tmp_path, hidden):
    (package := tmp_path / "synth").mkdir()
    (package / "a.py").write_text("from synth.b import B")
    (package / "b.py").write_text(hidden)
    assert circles(import_graph(modules_in(package))) == [["synth.a", "synth.b"]]


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for module, path in MODULES.items():
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(encoding="utf-8"), re.MULTILINE):
            homes[name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_imports_nothing_heavy():
    loaded = modules_after("import synth.cli; synth.cli.main(['--help'])")
    assert "synth.cli.solve" in loaded
    assert not loaded & {"numpy", "scipy", "pydantic", "synth.solvers"}


def test_loading_a_schedule_imports_no_solver():
    loaded = modules_after("import synth; synth.load_schedule; synth.verify; synth.load_topology")
    assert "synth.schedule.file" in loaded
    assert not loaded & {"synth.solvers", "ortools", "highspy"}
    assert "scipy.sparse" not in modules_after("import synth; synth.load_schedule('a100-2x8-allreduce')")


def test_public_names_resolve():
    assert [name for name in synth.__all__ if not hasattr(synth, name)] == []
    assert not hasattr(synth, "missing")


@pytest.mark.parametrize(
    "module", [name for name, path in MODULES.items() if ">>>" in path.read_text("utf-8")]
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted > 0 == failed
