"""Refuses schemas that would take long to compile, or lead the compiler so deep that its stack overflows."""

import json
from collections.abc import Sequence

from modeling.kinds.request import RequestError

MAX_CHARACTERS = 1 << 17
MAX_PROPERTIES = 3000  # the time to compile an object grows with their square
MAX_DEPTH = 1000


def check_schemas(schemas: Sequence[object], field: str) -> None:
    """The limits are for all schemas together."""
    if len(json.dumps(schemas)) > MAX_CHARACTERS:
        raise RequestError((field,), f"is too large: its schemas may have {MAX_CHARACTERS:,} characters")
    properties = 0
    for schema in schemas:
        references: dict[tuple[str, str], int] = {}  # the deepest place of each. No chain has one of them twice.
        left = [(schema, "", 1)]
        while left:
            node, base, depth = left.pop()
            if isinstance(node, dict):
                base += str(node.get("$id", node.get("id") if isinstance(node.get("id"), str) else ""))
                properties += len(named) if isinstance(named := node.get("properties"), dict) else 0
                if isinstance(target := node.get("$ref"), str):
                    references[base, target] = max(depth, references.get((base, target), 0))
                node = list(node.values())
            if isinstance(node, list):
                left += ((child, base, depth + 1) for child in node)
        if sum(references.values()) > MAX_DEPTH:
            raise RequestError((field,), f"is too large: its references could nest more than {MAX_DEPTH:,} deep")
    if properties > MAX_PROPERTIES:
        raise RequestError((field,), f"is too large: its schemas may have {MAX_PROPERTIES:,} properties")
