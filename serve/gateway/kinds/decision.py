"""The System One route for decisions."""

from pydantic import Field

from modeling.kinds.decision.request import DecisionBody, parse_request
from serve.gateway.kinds.base import InferenceRequest


class SystemOneRequest(InferenceRequest):
    route = "/v1/systemone"
    operation = "decide"
    description = "A probability for every allowed answer to each question about a state."
    has_openai_errors = False
    id_header = "x-typesafe-request-id"
    state: object = Field(description="A string, an object or an array.")
    questions: dict[str, object] = Field(description="By id: a `type`, `instructions` and `criteria` each.")
    assets: object = Field(None, description="Refused: models take text only.")

    def body(self) -> DecisionBody:
        return parse_request(dict(self)).to_json()
