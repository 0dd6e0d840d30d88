"""Imports point one way, and the front of the package stays light."""

import ast
import os
import pathlib
import re
import subprocess
import sys

import pytest

import fulmen

SOURCE = pathlib.Path(fulmen.__file__).parent
# A module may import from its own package and from earlier rows.
LAYERS = [
    ["dialect", "_torch"],
    ["names"],
    ["utilities", "storage"],
    ["history"],
    ["runtime"],
    ["accelerators", "plugins", "strategies"],
    ["data", "loggers", "profilers"],
    ["metrics"],
    ["core"],
    ["fabric"],
    ["callbacks"],
    ["trainer"],
    ["tuner"],
    ["legacy"],
    ["cli", "command", "compat", "demos", "loops", "pytorch", "__init__", "__main__"],
]
# What the Trainer may import inside a function, when a program turns out to need them.
ON_DEMAND = ("legacy", "compat.connectors")
IN_HOOK_SIGNATURES = ("fulmen.trainer.trainer", "fulmen.core.module")


def layer(module):
    return next(n for n, row in enumerate(LAYERS) for name in row if f"{module}.".startswith(f"{name}."))


def imports(node, in_function=False):
    """Our modules that code imports, each with whether that happens inside a function."""
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        node.body = [it for it in node.body if getattr(it, "module", None) not in IN_HOOK_SIGNATURES]
        node.body = [it for it in node.body if "fulmen.pytorch." not in ast.unparse(it)]  # stubs, which hold no code
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        assert not getattr(node, "level", 0), "Imports are absolute."
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for name in (prefix + alias.name for alias in node.names):
            assert name.partition(".")[0] not in ("lightning", "pytorch_lightning", "lightning_fabric")
            if name.startswith("fulmen."):
                yield name.removeprefix("fulmen."), in_function
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        yield from ((name, True) for name in re.findall(r"fulmen\.(\w[\w.]*\w)", ast.unparse(node.args[0])))
    for child in ast.iter_child_nodes(node):
        yield from imports(child, in_function or isinstance(node, ast.FunctionDef))


def test_imports_point_one_way():
    edges = [
        (".".join(path.relative_to(SOURCE).with_suffix("").parts), target, lazy)
        for path in SOURCE.rglob("*.py")
        for target, lazy in imports(ast.parse(path.read_text()))
    ]
    assert len(edges) > 100
    upward = [(a, b, lazy) for a, b, lazy in edges if layer(b) > layer(a)]
    assert [
        (a, b) for a, b, lazy in upward if not (lazy and a.startswith("trainer.") and b.startswith(ON_DEMAND))
    ] == []


def test_private_names_of_torch_are_used_in_one_package():
    found = []
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("_torch/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            found += [(path.name, name) for name in names if re.match(r"(torch|dist)\b[\w.]*\._[a-zA-Z]", name)]
    assert found == []


@pytest.mark.slow
def test_importing_loads_nothing_heavy_or_optional():
    code = """
import sys
import fulmen
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
fulmen.Trainer, fulmen.Fabric, fulmen.callbacks.ModelCheckpoint
print(*set(sys.modules) - before)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded if name[0] != "_"}
    assert packages - set(sys.stdlib_module_names) <= {"fulmen", "torch", "tqdm"}
    heavy = ("fulmen.legacy", "torch._dynamo", *(f"torch.distributed.{it}" for it in ("checkpoint", "fsdp", "tensor")))
    assert [name for name in loaded if name.startswith(heavy)] == []


@pytest.mark.slow
def test_an_unknown_torch_that_lacks_private_names_trains_to_the_same_weights():
    code = """
import sys, torch, torch._weights_only_unpickler
if sys.argv[1] == "later":
    torch.__version__ = "2.99.0"
    torch._weights_only_unpickler._get_allowed_globals()  # torch's own list of them, which it caches
    del torch._utils._rebuild_qtensor, torch._utils._rebuild_device_tensor_from_cpu_tensor
from small import Small, fitted
fitted(model := Small()).save_checkpoint("model.ckpt")
weights = [it.tolist() for it in Small.load_from_checkpoint("model.ckpt").parameters()]
print("fulmen._torch.shorter" in sys.modules, weights)
"""
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1] / "support")}
    now, later = (
        subprocess.check_output([sys.executable, "-c", code, it], env=environment, text=True)
        .splitlines()[-1]
        .split(" ", 1)
        for it in ("now", "later")
    )
    assert later == ["False", now[1]]
