import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Before anything imports the hub's client or torch. Tiny models gain nothing from threads, and tests run in parallel.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
if not os.environ.get("MOECHECK_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Or the failures that tests provoke would become annotations.
os.environ.pop("GITHUB_ACTIONS", None)
os.environ.pop("GITHUB_STEP_SUMMARY", None)

import hints
import pytest
import serving
import yaml
from hypothesis import settings

from moecheck.cli import invoke, main

# A job in the background of a script inherits an ignored SIGINT, and so would the runs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

KERNELS = Path(__file__).with_name("user_kernels.py")


def pytest_collection_finish():
    """Or every full collection would walk all that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """A run with --url writes an agent's folder there."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def check(self, name):
        return next(check for check in self.json["checks"] if check["name"] == name)

    def causes(self, name):
        return [finding.get("cause") for finding in self.check(name)["findings"]]


@pytest.fixture
def moecheck(capfd, tmp_path, monkeypatch):
    """The command line, in this process and in an empty folder. Whatever it prints may advise only flags that work."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capfd.readouterr()
        words = [str(argument) for argument in arguments]
        result = Result(invoke(words), *capfd.readouterr())
        assert not hints.missing_in_output(words, result.out + result.err)
        return result

    return call


@pytest.fixture
def shell(capfd, tmp_path, monkeypatch):
    """The command line as a shell starts it, but forked, so that it need not import torch again."""
    import killing

    monkeypatch.chdir(tmp_path)

    def start(*arguments, before=lambda: None):
        def program():
            sys.argv = ["moecheck", *map(str, arguments)]
            sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))  # noqa: SIM115
            before()
            main()

        return killing.start(program)

    def call(*arguments, **options):
        capfd.readouterr()
        code = killing.finish(start(*arguments, **options))
        return Result(code, *capfd.readouterr())

    call.start = start
    return call


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import tiny

    @cache
    def folder(architecture="mixtral", **overrides):
        return tiny.save(architecture, tmp_path_factory.mktemp("model") / architecture, **overrides)

    return folder


@pytest.fixture(scope="session")
def baseline(model, tmp_path_factory):
    """A baseline of audit, replay and golden."""

    @cache
    def folder(architecture="mixtral", *flags):
        path = tmp_path_factory.mktemp("baseline") / "snapshot"
        target = ["--model", str(model(architecture)), *flags]
        assert (
            invoke(["record", *target, "--only", "audit,replay,golden", "--allow-garbled", "--baseline", str(path)])
            == 0
        )
        return path

    return folder


@pytest.fixture
def recipe(tmp_path, model):
    def write(**fields):
        path = tmp_path / "recipe.yaml"
        path.write_text(yaml.safe_dump({"target": {"model": str(model())}, "allow_garbled": True, **fields}))
        return path

    return write


@pytest.fixture(scope="session")
def small_calls(tmp_path_factory):
    """A recipe for audits whose point is not the sizes. The large calls take most of the time."""
    path = tmp_path_factory.mktemp("recipe") / "small-calls.yaml"
    path.write_text("audit: {max_tokens: 65}")
    return path


@pytest.fixture
def deploy(model):
    """Starts a replica of `threaded_ranks.py`. All of a test's have their sockets in `deploy.folder`."""
    import threaded_ranks
    from numpy_mixtral import Mixtral

    from moecheck.agent_client.transport import Ranks

    def start(checkpoint=None, layer_class=threaded_ranks.Layer, **fields):
        plan = threaded_ranks.Deployment(**fields)
        return threaded_ranks.Replica(Mixtral(checkpoint or model()), plan, start.folder, layer_class)

    def connect(timeout=60):
        return lifetime.enter_context(closing(Ranks(sorted(start.folder.glob("*.sock")), timeout)))

    with ExitStack() as lifetime:
        start.folder = Path(lifetime.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        start.connect = connect
        yield start


@pytest.fixture
def kernel():
    return lambda name: f"{KERNELS}:{name}"


@pytest.fixture
def engine(model):
    from moecheck.config.target import Target
    from moecheck.engines import open_engine

    return lambda architecture="mixtral", **fields: open_engine(Target(model=str(model(architecture)), **fields))


@pytest.fixture(scope="session")
def chat_model(model, tmp_path_factory):
    """One layer, for thousands of decode steps. Its template has tools, and no date that would change its replies."""
    folder = shutil.copytree(model(num_hidden_layers=1), tmp_path_factory.mktemp("chat") / "mixtral")
    (folder / "chat_template.jinja").write_text(serving.CHAT_TEMPLATE)
    return folder


@pytest.fixture
def serve(moecheck, recipe, chat_model):
    """`serving` on a vLLM of `stand_in_traffic.py` that has this fault. A run is stored in the folder `r`."""

    def call(fault, *flags, command="run", args=(), fields=None, **settings):
        target = serving.target("vllm", chat_model, {"TRAFFIC": fault}, {"args": list(map(str, args))})
        stated = {"target": target, "checks": ["serving"], "serving": serving.LIGHT | settings} | (fields or {})
        return moecheck(command, recipe(**stated), "--json", *["--out", "r"] * (command == "run"), *flags)

    return call
