"""`python -m benchmarks.gateway`: the gateway before a model that does nothing, beside an empty Serve ingress.

The empty ingress makes one handle call, and has the same Serve options.
"""

import functools
import os
import tempfile
from typing import Any

import httpx

from apps import cluster
from benchmarks.servers import free_port
from benchmarks.timing import medians
from conf.load import load

BODY = {"model": "bench", "state": "My parcel is late.", "questions": {"late": {"type": "noul"}}}


def measure() -> None:
    from ray import serve  # only once `cluster.prepare` has run

    from registry.stores import Stores
    from registry.submission import Status
    from serve import applications, service

    @serve.deployment(**applications.options())
    class Nothing:
        async def infer(self, _: Any) -> dict[str, Any]:
            return {"answers": {}}

    @serve.deployment(**applications.options())
    class Ingress:
        def __init__(self, handle: Any) -> None:
            self._handle = handle

        async def __call__(self, _: Any) -> Any:
            return await self._handle.infer.remote(None)

    settings = load(None, ["kind=decision", f"serve.port={free_port()}"])
    fleet = service.join(Stores.from_environment(), settings, supervised=False)
    id = fleet.registry.create("nothing", "bench", "bf16", settings).id
    serve.run(Nothing.bind(), name=applications.PREFIX + id, route_prefix=None)  # type: ignore[attr-defined]
    serve.run(Ingress.bind(Nothing.bind()), name="empty", route_prefix="/empty")  # type: ignore[attr-defined]
    fleet.registry.move(id, Status.DEPLOYED, "For a benchmark.")
    fleet.settle(id)
    with httpx.Client(base_url=fleet.service.url) as http:

        def post(route: str) -> None:
            http.post(route, json=BODY).raise_for_status()

        routes = "/v1/systemone", "/empty"
        ours, empty = medians({route: functools.partial(post, route) for route in routes}, 500, warmup=50).values()
    print(f"The gateway: {1000 * ours:.2f} ms. An empty ingress: {1000 * empty:.2f} ms. That is {ours / empty:.2f}x.")


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["SEATRIAL_HOME"]:
        cluster.prepare()
        with cluster.connected():
            measure()


if __name__ == "__main__":
    main()
