"""Traffic for image models."""

import base64
from typing import Any

from load_tests.traffic.base import Traffic


def _picture_fault(body: Any, reply: Any) -> str | None:
    try:
        pictures = [base64.b64decode(item["b64_json"], validate=True) for item in reply["data"]]
    except (KeyError, TypeError, ValueError) as error:
        return f"the reply is malformed ({error!r})"
    whole = sum(picture.startswith(b"\x89PNG") and picture[-8:-4] == b"IEND" for picture in pictures)
    return None if whole == body.get("n", 1) else "the reply lacks a picture"


TRAFFIC = Traffic("/v1/images/generations", lambda body, nonce: body | {"seed": nonce}, _picture_fault)
