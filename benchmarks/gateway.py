"""`python -m benchmarks.gateway`: the gateway before a model that does nothing, beside an empty Serve ingress.

The empty ingress makes one handle call, and has the same Serve options.
"""

import functools
import os
import tempfile

import httpx

from apps.cluster import connection
from benchmarks.servers import free_port
from benchmarks.timing import medians
from conf.load import load
from modeling.kinds.decision.request import DecisionReply

BODY = {"model": "bench", "state": "My parcel is late.", "questions": {"late": {"type": "noul"}}}


def measure() -> None:
    from ray import serve  # only once `connection.prepare` has run
    from ray.serve.handle import DeploymentHandle

    from registry.stores import Stores
    from registry.submission import Status
    from serve import service
    from serve.control import applications

    @serve.deployment(**applications.options())
    class Nothing:
        async def infer(self, *_: object) -> DecisionReply:
            return DecisionReply({}, {})

        async def probe(self) -> set[int]:
            return set()

    @serve.deployment(**applications.options())
    class Ingress:
        def __init__(self, handle: "DeploymentHandle") -> None:
            self._handle = handle

        async def __call__(self, _: object) -> DecisionReply:
            return await self._handle.infer.remote(None)

    settings = load(None, ["kind=decision", f"serve.port={free_port()}"])
    fleet = service.join(Stores.from_environment(), settings, supervised=False)
    id = fleet.registry.create("nothing", "bench", "bf16", settings).id
    serve.run(Nothing.bind(), name=applications.PREFIX + id, route_prefix=None)  # type: ignore[attr-defined]
    serve.run(Ingress.bind(Nothing.bind()), name="empty", route_prefix="/empty")  # type: ignore[attr-defined]
    fleet.registry.move(id, Status.DEPLOYED, "For a benchmark.")
    fleet.clean_up(id)
    with httpx.Client(base_url=fleet.service.url) as http:

        def post(route: str) -> None:
            http.post(route, json=BODY).raise_for_status()

        routes = "/v1/systemone", "/empty"
        ours, empty = medians({route: functools.partial(post, route) for route in routes}, 500, warmup=50).values()
    print(f"The gateway: {1000 * ours:.2f} ms. An empty ingress: {1000 * empty:.2f} ms. That is {ours / empty:.2f}x.")


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["SEATRIAL_HOME"]:
        connection.prepare()
        with connection.connected():
            measure()


if __name__ == "__main__":
    main()
