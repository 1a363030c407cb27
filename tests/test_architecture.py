"""The rules of docs/architecture.md. `.importlinter` has the order of the packages."""

import ast
import configparser
import graphlib
import json
import re
import subprocess
import sys
from pathlib import Path

import grimp
import pytest
from small_jobs import ROOT, write_job

import singax

SOURCES = {path.relative_to(ROOT).as_posix(): path for path in ROOT.glob("singax/**/*.py")}


@pytest.fixture(scope="module")
def imports():
    """Each module's imports, lazy and type-checking ones included, less the notebook hooks'."""
    graph = grimp.build_graph("singax", cache_dir=None)
    config = configparser.ConfigParser()
    config.read(ROOT / ".importlinter")
    for line in config["importlinter:contract:layers"]["ignored_imports"].strip().splitlines():
        importer, imported = line.split(" -> ")
        graph.remove_import(importer=importer, imported=imported)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


@pytest.fixture(scope="module")
def syntax():
    return {name: list(ast.walk(ast.parse(path.read_text()))) for name, path in SOURCES.items()}


def test_imports_point_down():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "2 kept, 0 broken" in done.stdout, done.stdout


def test_no_files_import_each_other_in_a_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_module_reaches_upwards_through_the_top_package(imports):
    assert [module for module, imported in imports.items() if "singax" in imported] == []


def test_modules_are_imported_by_name_only_where_that_is_the_point(syntax):
    found = {
        name
        for name, nodes in syntax.items()
        for node in nodes
        if {getattr(node, field, None) for field in ("attr", "id", "name")}
        & {"import_module", "__import__", "resolve_name"}
    }
    # The lazy public names, optional dependencies, and --plugin.
    assert found == {"singax/__init__.py", "singax/base/errors.py", "singax/base/plugins.py"}


def test_no_part_of_singax_is_imported_as_an_optional_dependency(syntax):
    modules = [
        ast.unparse(node.args[0])
        for nodes in syntax.values()
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_extra")
    ]
    assert modules and [module for module in modules if "singax" in module] == []


def test_two_files_use_the_private_parts_of_jax(syntax):
    def used(node):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return [f"{node.value.id}.{node.attr}"]
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    found = {
        name
        for name, nodes in syntax.items()
        for node in nodes
        if any(re.match(r"jax(lib)?\._(?!_)", dotted) for dotted in used(node))
    }
    assert found == {"singax/distributed/jax_internals.py", "singax/kernels/xla_faults.py"}


def test_training_on_one_machine_imports_no_cluster_code_and_no_importer():
    script = """
import atexit, json, sys
from singax.cli import main
atexit.register(lambda: print(json.dumps(list(sys.modules))))
main()
"""
    command = [sys.executable, "-c", script, "train", write_job(), "--set", "train.steps=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = json.loads(done.stdout.splitlines()[-1])
    packages = {name.split(".")[1] for name in modules if name.startswith("singax.")}
    assert "training" in packages
    assert not packages & {"distributed", "importers", "exporters", "sweep", "eager", "report"}


def test_a_folder_has_few_enough_files_to_take_in():
    folders = {path.parent for path in SOURCES.values()} - {ROOT / "singax/layers"}
    counts = {folder: len(list(folder.glob("[!_]*.py"))) for folder in folders}
    assert [folder for folder, count in counts.items() if count > 15] == []


def test_the_architecture_page_lists_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = {name.split("/")[1].removesuffix(".py") for name in SOURCES}
    assert [name for name in packages if name[0] != "_" and f"`{name}`" not in page] == []


def test_every_public_name_resolves_and_no_package_hides_a_call():
    assert all(getattr(singax, name) for name in singax.__all__)
    packages = {name.split("/")[1].removesuffix(".py") for name in SOURCES}
    assert not {"compile", "draw", "load", "load_job", "trace", "train"} & packages
