"""The rules of the source's layout that import-linter does not check."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import pytest_sandbox

PACKAGE = Path(pytest_sandbox.__file__).parent
MODULES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")
}
CLASSES = [
    (module, node)
    for module, tree in MODULES.items()
    for node in ast.walk(tree)
    if isinstance(node, ast.ClassDef)
]


def test_no_directory_has_more_than_16_modules():
    sizes = Counter(Path(module).parent for module in MODULES if not module.endswith("__init__.py"))
    assert {directory: size for directory, size in sizes.items() if size > 16} == {}


def test_no_two_classes_share_a_name():
    modules = defaultdict(list)
    for module, node in CLASSES:
        modules[node.name.lstrip("_")].append(module)
    assert {name: paths for name, paths in modules.items() if len(paths) > 1} == {}


def test_every_module_and_class_says_what_it_is():
    missing = [module for module, tree in MODULES.items() if not ast.get_docstring(tree)]
    missing += [f"{module}: {node.name}" for module, node in CLASSES if not ast.get_docstring(node)]
    assert missing == []
