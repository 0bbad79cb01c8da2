"""A user's kernel is the one that Python would import, and takes no library's module away from it."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moecheck as api
from moecheck.engines.transformers.user_kernel import import_kernel
from moecheck.errors import UsageError
from moecheck.store.loaded_code import LoadedCode

SHAPE = api.Shape(4, 2, 32, 16)
# It imports its gain at each call, so that a late import has to find the right package too.
KERNEL = """
import torch


def forward(experts, rows, ids, weights):
    from {package}.tuning import GAIN

    output = torch.zeros_like(rows)
    for expert in ids[ids < len(experts.down_proj)].unique():
        tokens, slots = torch.where(ids == expert)
        part = experts._apply_gate(rows[tokens] @ experts.gate_up_proj[expert].T) @ experts.down_proj[expert].T
        output.index_add_(0, tokens, GAIN * part * weights[tokens, slots, None])
    return output
"""


def write_package(folder, gain, has_init=True):
    folder.mkdir(parents=True)
    (folder / "tuning.py").write_text(f"GAIN = {gain}\n")
    (folder / "moe.py").write_text(KERNEL.format(package=folder.name))
    if has_init:
        (folder / "__init__.py").write_text("from .moe import forward\n")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """A correct `acme` is installed, and the working folder is an empty checkout."""
    write_package(tmp_path / "site-packages/acme", gain=1)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site-packages")])
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    yield tmp_path / "site-packages"
    for name in [name for name in sys.modules if name.partition(".")[0] == "acme"]:
        del sys.modules[name]


def outcome(result):
    return result.verdict, result.json["target"]["ran"]["backend_file"]


def python(*arguments, path):
    env = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("backend", "has_init", "file"),
    [
        ("acme:forward", True, "acme/__init__.py"),
        ("acme.moe:forward", False, "acme/moe.py"),
        ("acme/moe.py:forward", True, "acme/moe.py"),
    ],
)
def test_the_checkout_comes_before_the_installed_package(backend, has_init, file, tmp_path):
    write_package(Path("acme"), gain=1.5, has_init=has_init)
    result = api.audit(model=SHAPE, backend=backend, out="found")
    assert outcome(result) == ("fail", file) and file in result.text
    assert not any(str(tmp_path).encode() in stored.read_bytes() for stored in Path("found").iterdir())


def test_a_folder_that_only_has_the_packages_name_is_passed_over():
    Path("acme/docs").mkdir(parents=True)
    assert outcome(api.audit(model=SHAPE, backend="acme:forward")) == ("pass", ".../site-packages/acme/__init__.py")


def test_a_function_that_is_handed_over_is_the_one_that_runs():
    write_package(Path("acme"), gain=1.5)
    given = importlib.import_module("acme").forward
    assert outcome(api.audit(model=SHAPE, backend=given)) == ("pass", ".../site-packages/acme/moe.py")


@pytest.mark.parametrize(
    ("backend", "has_init"), [("kernels.moe:forward", True), ("kernels.moe:forward", False), ("top.py:forward", True)]
)
def test_a_folder_named_kernels_leaves_transformers_its_own(backend, has_init):
    write_package(Path("kernels"), gain=1, has_init=has_init)
    Path("top.py").write_text("from kernels.moe import forward\n")
    before = sys.modules.get("kernels")
    assert api.audit(model=SHAPE, backend=backend)
    assert sys.modules.get("kernels") is before


def test_a_neighbour_does_not_replace_a_library_that_is_imported_later(installed):
    (installed / "acme_metrics.py").write_text("WHOSE = 'installed'\n")
    Path("acme_metrics.py").write_text("raise SystemExit('a script of the user')\n")
    Path("top.py").write_text("from acme import forward\n")
    import_kernel("top.py:forward")
    assert importlib.import_module("acme_metrics").WHOSE == "installed"


def test_a_second_torch_is_refused():
    write_package(Path("torch"), gain=1)
    with pytest.raises(UsageError, match="PYTHONPATH"):
        import_kernel("torch.moe:forward")


def test_a_file_with_a_relative_import_is_to_be_named_as_a_module():
    write_package(Path("acme"), gain=1)
    Path("acme/wrapper.py").write_text("from .moe import forward\n")
    with pytest.raises(UsageError, match=r"package\.module:forward"):
        import_kernel("acme/wrapper.py:forward")


@pytest.mark.slow
def test_a_caller_that_has_imported_its_own_kernels_first(model, installed):
    write_package(Path("kernels"), gain=1.5)
    program = f"import kernels, moecheck; print(moecheck.audit(model={str(model())!r}, backend=kernels.forward))"
    done = python("-c", program, path=installed)
    assert "scaled x1.5" in done.stdout, done.stderr


def test_resuming_knows_the_checkouts_files():
    write_package(Path("acme"), gain=1)
    loaded = LoadedCode()
    import_kernel("acme:forward")
    assert loaded.update() and "acme/moe.py" in loaded.checksums


@pytest.mark.slow
@pytest.mark.parametrize("package", ["acme", "kernels"])
def test_ranks_and_the_script_find_the_same_kernel(package, model, installed):
    write_package(Path(package), gain=1.5)
    flags = ["--model", model(), "--backend", f"{package}:forward", "--json"]
    # With -m, the working folder is first on sys.path when transformers is imported. -P is as the console script.
    start = ["-m", "moecheck"] if package == "kernels" else ["-P", "-m", "moecheck"]
    on_ranks = python(*start, "audit", *flags, "--ep", 2, path=installed)
    assert on_ranks.returncode == 1, on_ranks.stderr
    verdict = json.loads(on_ranks.stdout)
    assert verdict["target"]["ran"]["backend_file"] == f"{package}/__init__.py"
    assert verdict["checks"][0]["findings"][0]["cause"] == "scaled x1.5"

    api.audit(model=SHAPE, backend=f"{package}:forward", out="found")
    assert "wrong rows" in python("found/reproduce.py", path=installed).stdout
    Path(package, "tuning.py").write_text("GAIN = 1\n")
    assert python("found/reproduce.py", path=installed).returncode == 0
