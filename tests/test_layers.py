"""Imports point down the layers only, and only `rdma` knows its devices."""

import ast
import re
from importlib.util import resolve_name

import pytest

import rdma
from tests.support import CHECKOUT

# Lowest first: each directory, and the name that it installs under.
LAYERS = {"rdma": "rdma", "ulps": "ulps", "targets": "ulps.targets", "fuse": "ulps.fuse"}
PACKAGES = list(LAYERS.values())
DEVICES = [f"rdma.{path.parent.name}" for path in CHECKOUT.glob("rdma/*/__init__.py")]
DEVICE_NAME = re.compile(rf"(?<![a-z])({'|'.join(rdma.device_names())})", re.IGNORECASE)


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer_of(module):
    """-1 for a library."""
    return max((n for n, package in enumerate(PACKAGES) if within(module, package)), default=-1)


def imports(source, package):
    """Each imported name, and whether it was imported relatively."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{base}.{alias.name}", node.level > 0) for alias in node.names)


def words(source):
    """Names and strings. Comments and docstrings may cite a fabric's specification."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if node not in docstrings and not isinstance(node, ast.alias | ast.ImportFrom):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def faults(source, package):
    home = layer_of(package)
    if home > 0:
        yield from (
            f"{word!r} names a device" for word in words(source) if DEVICE_NAME.search(word)
        )
    renamed = PACKAGES[home] not in LAYERS
    for name, relative in imports(source, package):
        if layer_of(name) > home:
            yield f"{name} is in a higher layer"
        elif home > 0 and any(within(name, device) for device in DEVICES):
            yield f"{name} belongs to a device"
        elif name.partition(".")[0] in ("targets", "fuse", "tests", "benchmarks"):
            yield f"{name} is not installed under that name"
        elif renamed and relative != (layer_of(name) == home):
            yield f"{name} must be imported {'absolutely' if relative else 'relatively'}"


@pytest.mark.parametrize("directory", LAYERS)
def test_layer_keeps_the_import_rules(directory):
    root = CHECKOUT / directory
    found = {}
    for path in root.rglob("*.py"):
        package = ".".join([LAYERS[directory], *path.parent.relative_to(root).parts])
        found[str(path)] = list(faults(path.read_text(), package))
    assert found
    assert {path: broken for path, broken in found.items() if broken} == {}


@pytest.mark.parametrize(
    ("package", "source", "fault"),
    [
        ("rdma.iwarp", "import ulps", "higher layer"),
        ("ulps", "from . import targets", "higher layer"),
        ("ulps.nfs", "def late():\n from ulps.fuse import x", "higher layer"),
        ("ulps.targets", "from ulps import fuse", "higher layer"),
        ("ulps.rpc", "from rdma import iwarp", "device"),
        ("ulps.fuse", "import rdma.iwarp.mpa", "device"),
        ("ulps.iser", "from rdma.ib.wire import MTUS", "device"),
        ("ulps.targets", "from rdma import ib", "device"),
        ("ulps.rpc", "slow = device.name == 'roce'", "names a device"),
        ("ulps.targets", "print(f'try iWARP, not {name}')", "names a device"),
        ("ulps.fuse", "def tune(is_roce): ...", "names a device"),
        ("ulps.fuse", "import targets", "not installed"),
        ("ulps.targets", "from ulps.targets.files import x", "relatively"),
        ("ulps.targets", "from ..nfs import x", "absolutely"),
    ],
)
def test_broken_rule_is_noticed(package, source, fault):
    [found] = faults(source, package)
    assert fault in found
