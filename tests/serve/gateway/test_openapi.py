"""Schemathesis sends each documented route what its schema allows, and what it does not."""

import subprocess

import pytest

from conf.errors import CheckError
from tests.support.command import BIN
from tests.support.gateway import Gateway

pytestmark = pytest.mark.slow


def test_no_request_gets_a_5xx(chatty, tmp_path, monkeypatch):
    def no_cluster(*_):
        raise CheckError("This test has no cluster.")

    monkeypatch.setattr("serve.control.hosting.Hosting.ensure", no_cluster)
    with Gateway(chatty / "model").serving() as gateway:
        gateway.add("bot", "chat.max_tokens=4")
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{gateway.add("spare")}"\n')
        options = "--checks=not_a_server_error", "--seed=0", "--max-examples=25", "--no-color"
        command = [BIN / "schemathesis", "run", f"{gateway.url}/openapi.json", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout
        assert 'status="200"' in gateway.http.get("/metrics").text  # some of them reached the model
