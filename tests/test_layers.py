"""The package's shape: which folder may import which, and what only one folder may do."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"src/etnpu": "etnpu", "exir": "etnpu/exir", "backends": "etnpu/backends"}
# A module belongs to the longest prefix that it has, and imports only its own entry and those of earlier lines.
LAYERS = [
    ["_compat.seam", "_errors"],
    ["_compat.private", "_compat.on_import", "_files"],
    ["exir.graph"],
    ["exir"],
    ["exir.entry"],
    ["backends.transforms"],
    ["backends.qualcomm", "backends.arm"],
    [""],
    ["_compat.executorch_1_6"],
    ["_lower"],
    ["_llm"],
    ["__init__"],
    ["_cli", "pytest_plugin"],
    ["__main__"],
]
# These make graphs of their own, from templates or as an outline, where there is no node to build beside.
BUILD_WHOLE_GRAPHS = ("exir.graph.", "exir.speed.", "exir.backend.resplit")

PUBLIC_BY_DESIGN = {"_replace", "_asdict", "_fields", "_exit"}

MODULES = {
    ".".join((Path(package) / path.relative_to(ROOT / folder)).with_suffix("").parts[1:]): ast.parse(path.read_text())
    for folder, package in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
    if "tests" not in path.relative_to(ROOT).parts
}


def run_time_nodes(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from run_time_nodes(child)


def imported_names(tree):
    for node in run_time_nodes(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, (getattr(node, "module", ""), each.name))) for each in node.names)


def module_of(name):
    candidates = (name, f"{name}.__init__", name.rpartition(".")[0], f"{name.rpartition('.')[0]}.__init__")
    return next((each for each in candidates if each in MODULES), "__init__")


IMPORTS = {
    (module, module_of(name.removeprefix("etnpu.")))
    for module, tree in MODULES.items()
    for name in imported_names(tree)
    if name.partition(".")[0] == "etnpu"
}


def place(module):
    fitting = [(each, at) for at, layer in enumerate(LAYERS) for each in layer if f"{module}.".startswith(f"{each}.")]
    return max(fitting, key=lambda pair: len(pair[0]), default=("", LAYERS.index([""])))


def test_imports_point_down():
    assert len(IMPORTS) > 1000
    crossing = [(source, target) for source, target in IMPORTS if place(source) != place(target)]
    assert sorted(pair for pair in crossing if place(pair[0])[1] <= place(pair[1])[1]) == []


def test_no_folders_import_each_other():
    """A module at the top of the package counts as a folder."""
    folders = defaultdict(set)
    for pair in IMPORTS:
        source, target = (module.rpartition(".")[0] or module for module in pair)
        folders[source] |= {target} - {source}
    graphlib.TopologicalSorter(folders).prepare()


def test_only_the_seams_import_a_backend():
    for module, tree in MODULES.items():
        for backend in ("qualcomm", "arm"):
            if not module.startswith((f"backends.{backend}.", "_compat.")):
                pattern = rf"\w+\.(backends|_compat\.private)\.{backend}\b"
                assert [name for name in imported_names(tree) if re.match(pattern, name)] == [], module


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """A class may use its own, and those of the class that it extends. An op's name is no private name."""
    for name in imported_names(tree):
        if not name.startswith("etnpu") and any(map(is_private, name.split("."))):
            yield name
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | PUBLIC_BY_DESIGN
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            if not re.fullmatch(r"self|cls|super\(\)|.*(aten|dim_order_ops)", ast.unparse(node.value)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            yield from (
                arg.value
                for arg in node.args[1:2]
                if isinstance(arg, ast.Constant) and is_private(arg.value) and arg.value not in own
            )


def nodes_added_by_hand(tree):
    calls = (
        node.func for node in ast.walk(tree) if isinstance(node, ast.Call) and "super()" not in ast.unparse(node.func)
    )
    adding = ("call_function", "create_node", "get_attr", "node_copy", "placeholder")
    return (ast.unparse(each) for each in calls if isinstance(each, ast.Attribute) and each.attr in adding)


def options_in_force(tree):
    return (name for name in imported_names(tree) if name in ("etnpu.exir.options", "etnpu.exir.options.current"))


@pytest.mark.parametrize(
    ("find", "where", "but"),
    [
        (private_names, "", "_compat."),
        (nodes_added_by_hand, "", BUILD_WHOLE_GRAPHS),
        (options_in_force, "backends.", ("backends.qualcomm.utils.target", "backends.arm.utils.target")),
    ],
)
def test_a_job_has_one_place(find, where, but):
    found = {module: names for module, tree in MODULES.items() if (names := sorted(set(find(tree))))}
    assert any(module.startswith(but) for module in found)
    assert {m: names for m, names in found.items() if m.startswith(where) and not m.startswith(but)} == {}
