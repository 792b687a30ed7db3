"""Starts and stops the gateway and the supervisor on the connected cluster."""

import ipaddress
import logging
import socket
from dataclasses import asdict

from ray import serve

from conf.errors import InputError
from conf.load import flatten
from conf.schema import ServeSettings, Settings
from registry.stores import Stores
from serve.control import applications
from serve.control.applications import GATEWAY, ON_HEAD, SUPERVISOR
from serve.control.fleet import Fleet, Service
from serve.control.supervisor import Supervisor
from serve.gateway.access import Keys
from serve.gateway.deployment import Gateway

log = logging.getLogger("seatrial")

MAX_CONNECTIONS = 2048  # requests inside the gateway, and as many again waiting for it


def check_address(settings: ServeSettings) -> None:
    """Refuses an address that is taken, or that would let anyone in."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if settings.host == "localhost" else settings.host)
    except ValueError:
        raise InputError(f"serve.host={settings.host} is not valid: use an IP address.") from None
    if not address.is_loopback and not Keys.from_environment().inference:
        raise InputError(f"serve.host={settings.host} is open to other machines: set SEATRIAL_API_KEY first.")
    check_port("serve.port", settings.host, settings.port)
    if settings.jobs_port == settings.port:
        raise InputError(f"serve.jobs_port={settings.port} is not valid: it is also serve.port.")


def check_port(key: str, host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        problem = "is in use" if "in use" in str(error) else f"cannot be opened ({error.strerror})"
        raise InputError(f"Port {port} {problem}: free it, or set another {key}.") from None


def current() -> Service | None:
    """Returns the service on the connected cluster."""
    if GATEWAY not in applications.statuses():
        return None
    if not applications.has_gateway():
        applications.wait_for(GATEWAY, ServeSettings.start_timeout_s)
    return applications.ask_gateway("service")


def join(stores: Stores, settings: Settings, supervised: bool) -> Fleet:
    """Returns the fleet behind the running gateway, which is started if there is none."""
    is_new = not (service := current())
    if not service:
        log.info("Starting the gateway.")
        check_address(settings.serve)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.serve.host, settings.serve.host)
        service = Service(f"http://{f'[{host}]' if ':' in host else host}:{settings.serve.port}", flatten(settings))
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.serve.host, "port": settings.serve.port},
            logging_config={"enable_access_log": False},
        )
        limits = {"max_ongoing_requests": MAX_CONNECTIONS, "max_queued_requests": MAX_CONNECTIONS}
        limits |= {"num_replicas": settings.serve.gateways, "health_check_period_s": 2}
        gateway = serve.deployment(serve.ingress()(Gateway), **limits, **applications.options(resources=ON_HEAD))
        applications.launch(GATEWAY, gateway.bind(stores, service, Keys.from_environment()), "/")
    if supervised and SUPERVISOR not in applications.statuses():
        supervisor = serve.deployment(
            Supervisor, max_ongoing_requests=64, ray_actor_options={"num_cpus": 0, "resources": ON_HEAD}
        )
        applications.launch(SUPERVISOR, supervisor.bind(stores, service))
        stores.registry().set_entry("service", asdict(service))
    if is_new:
        applications.wait_for(GATEWAY, settings.serve.start_timeout_s)
    return Fleet(stores, service)


def leave() -> None:
    """Removes Seatrial's applications from a cluster that goes on. The registry keeps what was deployed."""
    for name in (SUPERVISOR, GATEWAY, *(applications.PREFIX + id for id in applications.running())):
        if name in applications.statuses():
            serve.delete(name)
    if not applications.statuses():
        serve.shutdown()  # frees the port
