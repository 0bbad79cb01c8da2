"""A model that the hub does not give, through a loopback hub."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from moecheck.engines.server.process import free_port

REFUSALS = {"gated": (403, "GatedRepo"), "missing": (401, "RepoNotFound"), "old": (404, "RevisionNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = REFUSALS[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    return point


@pytest.mark.parametrize(
    ("name", "words"), [("gated", "is gated"), ("missing", "no such model"), ("old", "no revision")]
)
def test_a_model_that_is_refused(moecheck, hub_at, name, words):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(hub.server_port)
        result = moecheck("audit", "--model", f"somebody/{name}")
        hub.shutdown()
    assert result.code == 2 and words in result.err


@pytest.mark.slow
def test_no_network_is_no_verdict(moecheck, hub_at):
    hub_at(free_port())
    result = moecheck("audit", "--model", "somebody/model")
    assert result.code == 125 and "cannot be reached" in result.err
