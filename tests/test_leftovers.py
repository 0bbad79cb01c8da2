"""What a run leaves behind: no temporary folder, however it ends, and no part of a secret."""

import os
import signal
import socket
import tempfile
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import killing
import pytest
from serving import TASK, journal, survivors, target, wait_for

from moecheck.config.target import Target
from moecheck.engines.server import log
from moecheck.engines.server.client import Client
from moecheck.engines.server.redaction import Redactor, without_key
from moecheck.supervision.scratch import OWNER, remove_abandoned_folders, scratch_folder

KEY = "q7Zk/0123456789abcdefghijklmnopqrstuvwxyzABCDEFG"


@pytest.fixture
def temporary(monkeypatch):
    """Not under tmp_path, which is too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield lambda: sorted(Path(folder).glob("moecheck-*"))


def abandon_a_folder():
    def work():
        with scratch_folder("layers") as folder:
            (folder / "weights").mkdir()
            os.kill(os.getpid(), signal.SIGKILL)

    killing.finish(killing.start(work))


def test_only_a_dead_runs_folder_is_removed(temporary, tmp_path):
    abandon_a_folder()
    (of_another_host,) = temporary()
    (of_another_host / OWNER).write_text("another-host")
    users_own = Path(tempfile.mkdtemp(prefix="moecheck-runs-"))
    (tmp_path / OWNER).write_text(socket.gethostname())
    (tmp_path / "precious").touch()
    link = users_own.with_name("moecheck-link")
    link.symlink_to(tmp_path)
    abandon_a_folder()
    with scratch_folder("layers") as living:
        killing.finish(killing.start(remove_abandoned_folders))
        remove_abandoned_folders()
        assert temporary() == sorted([of_another_host, users_own, link, living])
    assert not living.exists() and (tmp_path / "precious").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGHUP, 143), (signal.SIGKILL, -9)])
def test_a_signal_under_layers_on_a_server(shell, recipe, model, temporary, sent, code):
    path = recipe(target=target("vllm", model(), {"FAULT": "never ready", "ONE_GROUP": "1"}))
    process = shell.start("audit", path, "--layers", 1, before=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    wait_for(lambda: journal("pids"))
    assert len(temporary()) == 2
    os.kill(process.pid, sent)
    assert killing.finish(process) == code
    wait_for(lambda: not survivors())
    if sent == signal.SIGKILL:
        assert shell("run", path, "--dry-run").code == 0
    assert not temporary()


def test_an_error_that_echoes_the_key_where_it_is_cut(moecheck, recipe, model, monkeypatch):
    monkeypatch.setenv("MOECHECK_API_KEY", f"{KEY}\n")
    path = recipe(target=target("vllm", model(), {"FAULT": "echoes the key"}), checks=["gsm8k"], tasks=TASK)
    result = moecheck("run", path, "--no-baseline", "--out", "r")
    assert result.code == 125 and "xxx ***" in Path("r/manifest.json").read_text()
    stored = "".join(file.read_text(errors="replace") for file in Path("r").iterdir())
    assert KEY[:8] not in stored + result.out + result.err


@pytest.mark.parametrize("echo", [KEY, KEY[:20], KEY.replace("/", "\\/")])
def test_a_reply_that_echoes_the_key(echo, tmp_path):
    (tmp_path / "reply").write_text(f'{{"text": "it is {echo}"}}')
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with closing(Client(f"http://127.0.0.1:{server.server_port}", KEY, 30, False, Redactor(Target()))) as client:
            assert client.run(client.json, "/reply") == {"text": "it is ***"}


def test_a_short_key_does_not_change_what_the_model_wrote():
    assert without_key(b"The answer is 123456.", "123456") == b"The answer is 123456."


def test_a_long_log_is_not_cut_inside_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "END_BYTES", 30)
    (tmp_path / "log").write_text(f"first {KEY} middle {KEY} last")
    assert log.ServerLog(tmp_path / "log", [], [], None).text() == "first\n[...]\nlast"
