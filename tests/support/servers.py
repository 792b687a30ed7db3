"""Real servers on loopback: PostgreSQL, SeaweedFS for S3, and uvicorn for an application of the test's own."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fastapi
import psycopg
import pytest
import s3fs
import uvicorn

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"  # where .ci/run puts its servers


# Below the range from which the kernel gives ports to connections and to Ray, and apart for each test process.
FIRST_PORT = 21000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.cycle(range(FIRST_PORT, FIRST_PORT + 1000))


def free_port():
    """A port that stays free until the test uses it."""
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("No port is free.")


def eventually(condition, timeout_s=120, ignoring=()):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while True:
        with contextlib.suppress(*ignoring):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def program(name, *folders):
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)])):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def postgres():
    """Yields a function that makes an empty database and returns its URL."""
    binaries = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
    user, port, numbers = "postgres" if os.geteuid() == 0 else None, free_port(), itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        if user:  # it refuses to run as root
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        create = [binaries / "initdb", "--auth=trust", "--no-sync", "--encoding=UTF8", "--username=test", folder]
        subprocess.run(create, check=True, capture_output=True, **options)
        url = f"postgresql://test@127.0.0.1:{port}"

        def database():
            with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {(name := f'registry{next(numbers)}')}")
            return f"{url}/{name}"

        command = [binaries / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        with running(command, **options) as server:
            eventually(database, ignoring=[psycopg.OperationalError])
            yield database
            server.send_signal(2)  # a fast shutdown, which takes its children along
            server.wait(30)


@contextlib.contextmanager
def s3():
    """Yields the URL of an empty bucket. The environment then points S3 clients at its server."""
    weed = program("weed", TOOLS)
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
        with running(command, cwd=folder):
            eventually(lambda: socket.create_connection(("127.0.0.1", ports["s3.port"])).close() or 1, 120, [OSError])
            eventually(lambda: s3fs.S3FileSystem().mkdir("seatrial") or True, ignoring=[OSError])
            yield "s3://seatrial"


@contextlib.contextmanager
def http(app):
    """Yields the URL at which `app` answers."""
    server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="warning"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {}
http {
    access_log off;
    %s
    server { listen 127.0.0.1:%d; location /team/models/ { proxy_pass %s/; } }
}
"""


@contextlib.contextmanager
def proxy(upstream):
    """Yields the URL at which nginx, with its defaults, serves `upstream` under a prefix."""
    nginx, port = program("nginx", TOOLS.parent / "sbin", "/usr/sbin"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        paths = "".join(
            f"{use}_temp_path {folder}/{use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        Path(folder, "nginx.conf").write_text(NGINX % (paths, port, upstream))
        with running([nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]):
            eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() or 1, 30, [OSError])
            yield f"http://127.0.0.1:{port}/team/models/"


@contextlib.contextmanager
def webhook():
    """Yields a receiver. It keeps the JSON that it takes in `heard`, and answers with its `status`."""
    receiver, app = SimpleNamespace(heard=[], status=200), fastapi.FastAPI()

    @app.post("/hook")
    async def hear(body: dict):
        if receiver.status == 200:
            receiver.heard.append(body)
        return fastapi.Response(status_code=receiver.status)

    with http(app) as url:
        receiver.url = f"{url}/hook"
        yield receiver
