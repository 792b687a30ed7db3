"""Who may call what."""

import hashlib
import hmac
import ipaddress
import os
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request

from serve.gateway.wire import ApiError


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


@dataclass(frozen=True)
class Keys:
    """Holds hashes of the keys. Without an admin key, the inference key opens the admin routes too."""

    inference: bytes | None
    admin: bytes | None

    @classmethod
    def from_environment(cls) -> "Keys":
        keys = (os.environ.get(name) for name in ("SEATRIAL_API_KEY", "SEATRIAL_ADMIN_KEY"))
        return cls(*(_digest(key) if key else None for key in keys))

    def allow_inference(self, request: Request) -> None:
        if self.inference and not _bears(request, self.inference, self.admin):
            raise _unauthorised()

    def allow_admin(self, request: Request) -> None:
        if not (needed := self.admin or self.inference):
            refuse_other_origins(request)
        elif not _bears(request, needed):
            if _bears(request, self.inference):
                raise ApiError(403, "permission_error", "This route needs the admin key.")
            raise _unauthorised()


def refuse_other_origins(request: Request) -> None:
    """Refuses a call from another site.

    Any web page can make a browser call 127.0.0.1, or point a name of its own there.
    """
    host, site = request.headers.get("host", ""), request.headers.get("sec-fetch-site", "none")
    origin = request.headers.get("origin", f"http://{host}")
    # A proxy on this machine has a port of its own. Only the browser knows that the page came from there too.
    is_own = origin == f"http://{host}" or (site == "same-origin" and _is_loopback(origin.partition("://")[2]))
    if not (is_own and _is_loopback(host) and site in ("none", "same-origin")):
        raise ApiError(403, "permission_error", "Without a key, only this machine's own page may call this route.")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _bears(request: Request, *keys: bytes | None) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = _digest(token.strip())
    return scheme.lower() == "bearer" and any(key and hmac.compare_digest(given, key) for key in keys)


def _unauthorised() -> ApiError:
    message = "Send a valid key as 'Authorization: Bearer KEY'."
    return ApiError(401, "authentication_error", message, {"WWW-Authenticate": "Bearer"})


class Signer:
    """Request ids name their submission and are signed, so a vote needs no record of each request."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def is_secret(self, token: str | None) -> bool:
        return token is not None and hmac.compare_digest(token.encode(), self._secret)

    def request_id(self, submission: str) -> str:
        return self._signed(f"{submission}:{secrets.token_hex(8)}")

    def submission_of(self, request_id: str) -> str | None:
        claim = request_id.rpartition(":")[0]
        genuine = hmac.compare_digest(self._signed(claim).encode(), request_id.encode())
        return claim.rpartition(":")[0] if genuine else None

    def _signed(self, claim: str) -> str:
        return f"{claim}:{hmac.digest(self._secret, claim.encode(), 'sha256').hex()[:16]}"
