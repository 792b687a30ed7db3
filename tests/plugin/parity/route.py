from pydantic import Field

from serve.gateway.kinds.base import InferenceRequest


class ParityRequest(InferenceRequest):
    route = "/v1/parity"
    operation = "parity"
    description = "Says whether a byte is odd."
    number: int = Field(ge=0, le=255)
    work: int = Field(1, ge=1, le=100, description="The answer takes so many times as long.")

    def body(self):
        return {"number": self.number, "work": self.work}
