"""Two nodes with caches of their own, PostgreSQL and S3."""

import json
import secrets
import sys
import tempfile
from pathlib import Path

import pytest
from upath import UPath

from apps.cluster import connection
from tests.support import servers
from tests.support.command import BRIEF_CHECK, Seatrial

pytestmark = [pytest.mark.slow, pytest.mark.extended]
# `ray start` only joins a second node to a cluster whose address is not loopback.
NODES = """
import os, pathlib, sys, time
from ray.cluster_utils import Cluster

port, scratch, *caches = sys.argv[1:]
nodes, head = Cluster(), {"gcs_server_port": int(port), "include_dashboard": False}
for cache, options in zip(caches, (head, {})):
    os.environ["SEATRIAL_CACHE"] = cache
    nodes.add_node(num_cpus=1, dashboard_agent_listen_port=0, **options)
pathlib.Path(scratch, "ready").touch()
time.sleep(900)
"""


@pytest.fixture
def two_nodes(tmp_path, postgres, s3):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the metadata addresses
        address = f"127.0.0.1:{(port := servers.free_port())}"
        stores = {"SEATRIAL_REGISTRY": postgres(), "SEATRIAL_ARTIFACTS": f"{s3}/artifacts"}
        ray = connection._EMBEDDED | {"HOME": scratch, "RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        seatrial = Seatrial(tmp_path, **stores, **ray, RAY_ADDRESS=address)
        command = [sys.executable, "-c", NODES, str(port), scratch, tmp_path / "cache-a", tmp_path / "cache-b"]
        try:
            with servers.running(command, env=seatrial.environment):
                servers.eventually(Path(scratch, "ready").exists)
                yield seatrial
        finally:
            seatrial.kill()


def test_a_run_trains_on_both_nodes_and_is_served_from_both_caches(two_nodes, base, tickets, s3, tmp_path):
    seatrial = two_nodes
    settings = [f"model.base={base}", f"data.train={tickets}", "train.steps=3", "train.workers=2", f"out={s3}/run"]
    result = seatrial(
        "run", *settings, "precision=bf16", "serve.replicas=2", f"serve.port={seatrial.port}", *BRIEF_CHECK
    )
    [submission] = result["submissions"]
    workers = [json.loads(line) for line in UPath(s3, "run", "workers.jsonl").read_text().splitlines()]
    assert (submission["status"], len({worker["node_id"] for worker in workers})) == ("deployed", 2)
    assert seatrial.ask("decision").json()["x_submission"] == submission["id"]
    assert [path.name for path in tmp_path.glob("cache-*/*")] == [submission["id"]] * 2

    seatrial("teardown", submission["id"])
    assert [*tmp_path.glob("cache-*/*"), *UPath(s3, use_listings_cache=False).glob("artifacts/*/model/*")] == []
    assert seatrial("down")["url"] is None
