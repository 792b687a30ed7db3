"""The type of a JSON object whose fields only its own kind of model knows."""

from collections.abc import Mapping

Body = Mapping[str, object]  # each kind has a TypedDict for its own requests, and any of them is a Body
