"""Which parts may import which, as docs/architecture.md says. An import counts wherever it stands."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from commands import child_environment

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for package in ("opgraph", "runtime")
    for path in (ROOT / package).rglob("*.py")
}
TOOLS = ("__main__", "cli", "drawing", "editor", "photos", "probes", "quantizer", "torch", "verify")
# The only imports that may close a circle or go up a layer. None of them runs when its module is imported.
LAZY = {
    ("opgraph.ir.graph", "opgraph.drawing.__init__"),  # a notebook's picture of a graph
    ("opgraph.plan.plan", "opgraph.drawing.__init__"),  # and of a plan
    ("opgraph.plan.plan", "opgraph.plan.file"),  # Plan.save
}
FACADE = "opgraph.__init__"  # hands out each public name at its first use


def imported(nodes):
    """The dotted names that the import statements among `nodes` give."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    """The module of ours that a dotted name is, or is in."""
    parent = name.rpartition(".")[0]
    return next((m for m in (name, f"{name}.__init__", parent, f"{parent}.__init__") if m in FILES), None)


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(path.read_text("utf-8")) for module, path in FILES.items()}


@pytest.fixture(scope="module")
def names(trees):
    return {module: set(imported(ast.walk(tree))) for module, tree in trees.items()}


@pytest.fixture(scope="module")
def edges(names):
    pairs = {(module, module_of(name)) for module in names for name in names[module]}
    return {(a, b) for a, b in pairs if b not in (None, a) and a != FACADE} - LAZY


def layer(module):
    """0 for the core, 1 for the runtime, 2 for the tools."""
    package, part = module.split(".")[:2]
    return 2 if part in TOOLS else int(package == "runtime")


def circle(edges):
    """A circle among the modules and subpackages of any one package, or None. Each layer stands alone."""
    graph = defaultdict(set)
    for importer, target in edges:
        a, b = importer.split("."), target.split(".")
        depth = next(i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y) + 1
        if layer(importer) == layer(target):
            graph[layer(importer), ".".join(a[:depth])].add((layer(target), ".".join(b[:depth])))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [name for _, name in error.args[1]]
    return None


def test_no_layer_imports_a_higher_one(edges):
    assert [(a, b) for a, b in edges if layer(a) < layer(b)] == []


def test_there_is_no_circle(edges):
    assert circle(edges) is None


@pytest.mark.parametrize(
    ("edge", "through"),
    [
        (("opgraph.sizes", "opgraph.types"), "opgraph.sizes"),
        (("opgraph.ir.windows", "opgraph.ops.record"), "opgraph.ir"),
        (("runtime.gpu.problem.views", "runtime.gpu.cuda.source"), "runtime.gpu.problem"),
    ],
)
def test_a_new_circle_would_be_found(edge, through, edges):
    assert through in circle(edges | {edge})


def test_the_lazy_imports_are_lazy_and_still_there(trees, names):
    assert not list(imported(trees[FACADE].body))
    for module, target in LAZY:
        assert target in map(module_of, names[module])
        assert target not in map(module_of, imported(trees[module].body))


def test_running_a_stored_plan_imports_no_reader_and_no_pass():
    script = "import sys, opgraph, runtime\n"
    script += "runtime.Engine(opgraph.load(sys.argv[1]), 'cpu'); print(*sys.modules)"
    command = [sys.executable, "-c", script, ROOT / "tests/files/version1.ogp"]
    loaded = subprocess.check_output(command, env=child_environment(), text=True).split()
    assert "runtime.cpu" in loaded
    assert not {"opgraph.syntax", "opgraph.onnx", "opgraph.passes", "opgraph.lowering"} & set(loaded)


IMPORTERS = {
    "cupy": ("runtime",),
    "cudnn": ("runtime.gpu.cudnn",),
    "runtime": ("runtime", "opgraph.cli", "opgraph.photos", "opgraph.probes", "opgraph.torch"),
    "pygls": ("opgraph.editor",),
    "click": ("opgraph.cli",),
    "torch": ("opgraph.torch", "opgraph.tracing"),
    "opgraph.cli": ("opgraph.cli", "opgraph.__main__"),
    "opgraph.syntax": ("opgraph",),
    "onnx": ("opgraph.onnx", "opgraph.verify.onnx_runtime"),
}


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("package", IMPORTERS)
def test_only_these_import_it(package, names):
    users = [module for module in names if any(is_within(name, [package]) for name in names[module])]
    assert users
    assert [module for module in users if not is_within(module, IMPORTERS[package])] == []
