"""The System One route for decisions."""

from collections.abc import Callable

from pydantic import Field

from conf.body import Body
from modeling.kinds.decision.request import parse_request
from modeling.kinds.decision.trained import Trained
from modeling.kinds.request import RequestError
from serve.gateway.kinds.base import InferenceRequest
from serve.policy.routing import DEFAULT_ALIAS


class DecisionRequest(InferenceRequest):
    """Holds what both protocols have in common. A replica sees only the shape of System One."""

    takes_pictures = True

    @classmethod
    def defaults(cls, content: Callable[[str], bytes | None]) -> dict[str, object]:
        return {"questions": questions} if (questions := Trained.read(content).questions) else {}

    @staticmethod
    def checked(body: Body) -> Body:
        return {name: value for name, value in parse_request(body).to_json().items() if value or name == "state"}


class SystemOneRequest(DecisionRequest):
    route = "/v1/systemone"
    operation = "decide"
    description = "A probability for every allowed answer to each question about a state."
    has_openai_errors = False
    id_header = "x-typesafe-request-id"
    state: object = Field(description="A string, an object or an array.")
    questions: dict[str, object] | None = Field(
        None, description="By id: a `type`, `instructions` and `criteria` each. Unset: those of the model's training."
    )
    assets: object = Field(
        None, description="Pictures with their `data_base64`, by the name that the state gives each."
    )

    def body(self) -> Body:
        if self.questions is None and self.model == DEFAULT_ALIAS and "model" in self.model_fields_set:
            raise RequestError(("questions",), f"must be given with {DEFAULT_ALIAS}: name a model to get its own")
        return self.checked(dict(self))
