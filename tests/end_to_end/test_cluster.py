"""Two nodes with caches of their own, PostgreSQL and S3."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
from upath import UPath

from apps.cluster import connection
from tests.support import servers
from tests.support.command import BIN, BRIEF_CHECK, Seatrial
from tests.test_manifests import START

pytestmark = [pytest.mark.slow, pytest.mark.extended]
# `ray start` only joins a second node to a cluster whose address is not loopback.
NODES = """
import os, sys, time
from ray.cluster_utils import Cluster

port, scratch, *caches = sys.argv[1:]
nodes, head = Cluster(), {"gcs_server_port": int(port), "include_dashboard": False}
for cache, options in zip(caches, (head, {})):
    os.environ["SEATRIAL_CACHE"] = cache
    nodes.add_node(num_cpus=1, dashboard_agent_listen_port=0, **options)
time.sleep(900)
"""


@pytest.fixture
def two_nodes(tmp_path, postgres, s3):
    """Yields Seatrial, and what starts a new cluster for it in the way that the manifest's head does."""
    address = f"127.0.0.1:{(port := servers.free_port())}"
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        contextlib.ExitStack() as stack,
    ):  # sockets need a short path
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the metadata addresses
        stores = {"SEATRIAL_REGISTRY": postgres(), "SEATRIAL_ARTIFACTS": f"{s3}/artifacts", "SEATRIAL_API_KEY": "key"}
        ray = connection._EMBEDDED | {"HOME": scratch, "RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        seatrial = Seatrial(tmp_path, **stores, **ray, RAY_ADDRESS=address, PATH=f"{BIN}:{os.environ['PATH']}")
        seatrial.http.headers["Authorization"] = "Bearer key"
        nodes = [sys.executable, "-c", NODES, str(port), scratch, tmp_path / "cache-a", tmp_path / "cache-b"]
        post_start = [word.replace("0.0.0.0", f"127.0.0.1 serve.port={seatrial.port}") for word in START]

        def start():
            stack.enter_context(servers.running(nodes, env=seatrial.environment))
            subprocess.run(post_start, env=seatrial.environment, check=True)
            servers.eventually(lambda: seatrial.http.get("/health").is_success, 300, [httpx.TransportError])

        stack.callback(seatrial.kill)
        start()
        yield seatrial, start


def test_a_run_is_trained_and_served_on_both_nodes_and_comes_back_with_a_new_head(
    two_nodes, base, tickets, s3, tmp_path
):
    seatrial, start_again = two_nodes
    settings = [f"model.base={base}", f"data.train={tickets}", "train.steps=3", "train.workers=2", f"out={s3}/run"]
    result = seatrial(
        "run", *settings, "precision=bf16", "serve.replicas=2", f"serve.port={seatrial.port}", *BRIEF_CHECK
    )
    [submission] = result["submissions"]
    workers = [json.loads(line) for line in UPath(s3, "run", "workers.jsonl").read_text().splitlines()]
    assert (submission["status"], len({worker["node_id"] for worker in workers})) == ("deployed", 2)
    assert seatrial.ask("decision").json()["x_submission"] == submission["id"]
    assert [path.name for path in tmp_path.glob("cache-*/*")] == [submission["id"]] * 2

    seatrial.kill()
    start_again()
    servers.eventually(lambda: seatrial.ask("decision").is_success, 300)

    seatrial("teardown", submission["id"])
    assert [*tmp_path.glob("cache-*/*"), *UPath(s3, use_listings_cache=False).glob("artifacts/*/model/*")] == []
    assert seatrial("down")["url"] is None
