"""Imports point one way, and only what runs or audits a model knows of torch."""

import ast
from functools import cache

import pytest

from moecheck.config.files import PACKAGE

LEVELS = [
    {"agents", "causes", "errors"},
    {"supervision"},
    {"progress"},
    {"config"},
    {"store"},
    {"formats"},
    {"architectures"},
    {"auditor"},
    {"tracer"},
    {"agent_client"},
    {"engines"},
    {"compare"},
    {"checks"},
    {"reports"},
    {"pipeline"},
    {"nightly", "api"},
    {"cli"},
    {"__main__"},
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


@cache
def imported_by(module):
    names = []
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def test_imports_point_one_way():
    for module in MODULES:
        own = module.parts[0].removesuffix(".py")
        others = {name.split(".")[1] for name in imported_by(module) if name.startswith("moecheck.")} - {own}
        assert all(LEVEL_OF[other] < LEVEL_OF[own] for other in others), module


@pytest.mark.parametrize(
    ("prefix", "allowed"),
    [
        (
            "torch",
            (
                "engines/transformers/",
                "auditor/",
                "tracer/",
                "formats/",
                "agents/",
                "agent_client/",
                "engines/server/agent/",
            ),
        ),
        (
            "moecheck.auditor.faults",
            (
                "auditor/faults/",
                "engines/changing.py",
                "agent_client/live_faults.py",
                "agent_client/step_faults.py",
                "engines/transformers/faults/",
                "engines/transformers/engine.py",
            ),
        ),
        ("transformers", ("engines/transformers/", "engines/chat.py")),
        ("moecheck.engines.transformers.faults", ("engines/transformers/faults/", "engines/transformers/engine.py")),
    ],
)
def test_only_these_import_it(prefix, allowed):
    importers = [
        module.as_posix() for module in MODULES if any(name.startswith(prefix) for name in imported_by(module))
    ]
    assert importers and all(importer.startswith(allowed) for importer in importers)
