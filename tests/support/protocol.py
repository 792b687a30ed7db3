"""Holds a reply against the `openai` package's own types. The client itself builds them without any check."""

import json

import pydantic

OURS = {"x_submission", "x_request_id", "x_candidates", "reasoning_content"}
OURS |= {"x_novelty", "x_needs_review", "x_warning", "x_yes"}


def checked(reply):
    strict = type(reply).model_validate_json(json.dumps(reply.to_dict()), strict=True)
    assert _unknown(strict) <= OURS
    return reply


def _unknown(value):
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra or ()) | _unknown([getattr(value, name) for name in type(value).model_fields])
    return {name for item in value for name in _unknown(item)} if isinstance(value, list) else set()
