"""Rules that hold for the whole package."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path
from pkgutil import resolve_name

import grimp
import pytest

import deepagents_rl

ROOT = Path(deepagents_rl.__file__).parent

DOCUMENTED = {
    "agent.solving": ["repository_task"],
    "config.sandbox": ["SandboxConfig"],
    "envs": ["Environment", "Session", "Prompt", "Step", "Outcome", "Score"],
    "errors": ["Fault"],
    "integrations.deepagents": ["sandbox_backend"],
    "records": ["Task", "Episode", "Turn", "Verdict", "Message", "ToolCall", "Script"],
    "sandbox": ["Sandbox", "Sandbox.workspace"],
    "tasks.patches": ["parse_patch"],
}
"""The Python names in the docs and examples of version 0.1.0. Users' programs import them, so none may be removed."""


@pytest.fixture(scope="module")
def public_classes():
    """Each with its file. The samples are projects for the model to fix, and no code of ours."""
    files = (file.relative_to(ROOT) for file in sorted(ROOT.rglob("*.py")))
    return [
        (node, file.as_posix())
        for file in files
        if file.parts[0] != "samples"
        for node in ast.parse((ROOT / file).read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_every_public_class_has_a_docstring(public_classes):
    assert "Environment" in [node.name for node, _ in public_classes]
    assert [f"{file}: {node.name}" for node, file in public_classes if not ast.get_docstring(node)] == []


def test_no_two_public_classes_share_a_name(public_classes):
    places = defaultdict(list)
    for node, file in public_classes:
        places[node.name].append(file)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("deepagents_rl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # its CycleError names the modules
    assert order.index("deepagents_rl.records") < order.index("deepagents_rl.envs.base")


@pytest.mark.parametrize(("module", "names"), DOCUMENTED.items(), ids=DOCUMENTED)
def test_documented_names_stay_where_they_are(module, names):
    if module == "integrations.deepagents":
        pytest.importorskip("deepagents")
    assert all(callable(resolve_name(f"deepagents_rl.{module}:{name}")) for name in names)
