"""Commands that only read: `status`, `preferences` and `settings`. They need no cluster."""

import itertools
import shlex
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rich.table import Table

from apps.cluster import connection
from apps.result import LISTED, Result, age, mebibytes, milliseconds, table
from conf.errors import InputError
from conf.load import walk
from conf.schema import Settings
from load_tests.runner import LOCUSTFILE
from registry.preferences import Preferences
from registry.stores import Stores
from registry.submission import Status, Submission
from serve.policy.routing import Routes


def submissions_table(submissions: Sequence[Submission], routes: Routes | None = None) -> Table:
    """With `routes`, it also shows each one's share of its name's traffic, and its age."""

    def row(submission: Submission) -> list[object]:
        figures = submission.figures
        check, fidelity, scores = figures.get("stress"), figures.get("fidelity", {}), figures.get("quality", {})
        latencies = (milliseconds(check["percentiles_ms"] if check else {}, key) for key in ("p50", "p95", "p99"))
        quality = scores.get("accuracy", scores.get("reward")), fidelity.get("agreement", fidelity.get("psnr"))
        status = f"{submission.status} (flagged)" if submission.flag else submission.status
        if submission.is_canary:
            status += f" (weight {submission.ramp:g}{', paused' if submission.is_paused else ''})"
        return [
            submission.id,
            *quality,
            mebibytes(figures.get("size_bytes")),
            *latencies,
            f"{held:.3g}" if check and (held := check.get("held_rate")) is not None else None,
            check["verdict"] if check else None,
            status,
            *((f"{routes.share(submission):.0%}", age(submission.created_at)) if routes else ()),
        ]

    header = (
        "id",
        "accuracy or reward",
        "agreement or PSNR",
        "size",
        "p50 ms",
        "p95 ms",
        "p99 ms",
        "replies/s",
        "verdict",
        "status",
        *(("traffic", "age") if routes else ()),
    )
    return table(header, map(row, submissions))


def reasons(submissions: Sequence[Submission]) -> list[str]:
    """Returns a line for each submission that needs attention, saying why."""
    troubled = (s for s in submissions if s.flag or s.status in (Status.INACTIVE, Status.FAILED))
    return [f"{s.id}: {s.flag or s.reason}" for s in troubled]


def one(submission: Submission, good: bool = True, *more: str | Table) -> Result:
    display = [submissions_table([submission]), submission.flag or submission.reason, *more]
    return Result(submission.to_json(), display, 0 if good else 1)


def lineage(id: str) -> Result:
    registry = Stores.from_environment().registry()
    submission, routes = registry.get(id), Routes(registry.find([Status.DEPLOYED]), None)
    known: Mapping[str, Any] = submission.figures.get("lineage", {})
    lines = [f"Submitted: {submission.model}"]
    if known:
        lines.append(f"Base: {known['base']}, at {known['base_revision']}")
    if "run" in known:
        changed = " ".join(f"{key}={value}" for key, value in known["changed"].items()) or "with its defaults"
        lines += [f"Run: {known['run']}", f"Recipe: {known['settings']['recipe']} {changed}"]
        for split, origin in known["data"].items():
            lines.append(f"{split.capitalize()} data, {origin['rows']:,} rows, by SHA-256:")
            lines += [f"  {digest}  {place}" for place, digest in origin["files"].items()]
    display: list[str | Table] = [submissions_table([submission], routes), submission.flag or submission.reason, *lines]
    return Result(_with_traffic(submission, routes), display)


def _with_traffic(submission: Submission, routes: Routes) -> dict[str, object]:
    return submission.to_json() | {"share": routes.share(submission), "age_s": time.time() - submission.created_at}


def status(everything: bool = False) -> Result:
    registry = Stores.from_environment().registry()
    submissions, head = registry.find(), connection.service()
    routes = Routes(submissions, None)
    url = (registry.entry("service") or {}).get("url")
    url = url if url and (head or connection.has_address()) and _answers(url) else None
    data: dict[str, object] = {
        "url": url,
        "locustfile": str(LOCUSTFILE),
        "submissions": [_with_traffic(submission, routes) for submission in submissions],
    }
    lines = [f"The service is at {url}." if url else "The service is down: `seatrial up` starts it."]
    if url:
        lines.append(f"`locust -f {shlex.quote(str(LOCUSTFILE))}` loads it.")
    if head:
        data["ray"] = {
            "address": head.address,
            "jobs_url": head.jobs_url,
            "token_file": str(connection.token_file()),
        }
        lines.append(f"Ray's job API is at {head.jobs_url}, and its token in {connection.token_file()}.")
    kept = [submission for submission in submissions if submission.status != Status.TORNDOWN]
    first = 0 if everything else len(kept) - LISTED
    shown = [s for index, s in enumerate(kept) if index >= first or s.status == Status.DEPLOYED]
    more = [f"{len(kept) - len(shown):,} older ones are not shown: add --all."] if len(shown) < len(kept) else []
    return Result(data, [*lines, submissions_table(shown, routes), *reasons(shown), *more] if kept else lines)


def preferences(name: str, out: str) -> Result:
    lines = Preferences(Stores.from_environment().registry().engine).lines(name)
    if not (first := next(lines, None)):
        raise InputError(f"No preference vote on {name} has its text: submit it with chat.keep_text=true.")
    with (path := Path(out).expanduser().absolute()).open("x", encoding="utf-8") as file:
        count = 0
        for line in itertools.chain([first], lines):
            file.write(line)
            count += 1
    return Result({"file": str(path), "pairs": count}, [f"{count} pairs are in {path}."])


def _answers(url: str) -> bool:
    address = urlsplit(url)
    try:
        socket.create_connection((address.hostname, address.port or 80), timeout=2).close()
    except OSError:
        return False
    return True


def settings() -> Result:
    rows = [(key, value, rules.help) for key, rules, value in walk(Settings())]
    shown = table(
        ["key", "default", ""],
        ((key, None if value is None else str(value), text) for key, value, text in rows),
    )
    return Result({key: value for key, value, _ in rows}, [shown])
