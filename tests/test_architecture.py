import ast

from small_jobs import ROOT

import singax

# A package may import only those below it.
LEVELS = [
    ["__main__"],
    ["cli"],
    ["api"],
    ["optimizer"],
    ["tensor", "device", "autograd", "opt", "nnx"],
    ["report", "starter", "eager"],
    ["inference"],
    ["cluster"],
    ["training"],
    ["formats"],
    ["runs"],
    ["job"],
    ["data", "updaters", "partition", "algorithms"],
    ["compiler"],
    ["graph"],
    ["layers"],
    ["kernels"],
    ["base"],
]
DEPTH = {name: depth for depth, names in enumerate(LEVELS) for name in names}


def test_imports_point_down():
    for path in (ROOT / "singax").rglob("*.py"):
        own = path.relative_to(ROOT / "singax").with_suffix("").parts[0]
        if own == "__init__":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                if module.startswith("singax.") and (other := module.split(".")[1]) != own:
                    assert DEPTH[other] > DEPTH[own], f"{path} imports {module}"


def test_every_public_name_resolves_and_no_package_hides_a_call():
    assert all(getattr(singax, name) for name in singax.__all__)
    assert not {"compile", "load", "load_job", "train"} & DEPTH.keys()
