"""A request for replies, checked. No tensors here."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

from modeling.backends.sampling import Sampling
from modeling.kinds.request import RequestError
from modeling.tree.packing import Path

MAX_MESSAGES, MAX_SAMPLES, MAX_TOP_LOGPROBS = 1024, 64, 20
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Message(TypedDict):
    """Holds a message. One in a training row may have further keys for the template, such as `reasoning_content`."""

    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, object]]]
    weight: NotRequired[int]  # 0 for a reply that is not trained on


Messages = list[Message]
TemplateVariables = dict[str, object]  # what a chat template gets beside the messages, such as `tools`


class ChatBody(TypedDict, total=False):
    """Holds a request as JSON holds it, with `messages` or a `prompt`. A parameter that it lacks takes its default."""

    messages: Messages
    prompt: str | list[int]
    max_tokens: int | None
    n: int
    best_of: int
    seed: int
    stop: list[str]
    logprobs: int | None
    stream: bool
    return_scores: bool
    ignore_eos: bool
    metadata: dict[str, str]  # a sample request has its known "reply" here
    template: TemplateVariables  # only a row of the quality gate has it
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float


@dataclass(frozen=True)
class ChatRequest:
    prompt: Path
    max_tokens: int
    sampling: Sampling = Sampling()
    samples: int = 1
    n: int = 1  # the replies returned: if there are more samples, the best of them
    seed: int | tuple[int, ...] | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many of the likeliest tokens are reported with each token
    stream: bool = False
    scores: bool = False  # whether every sample's text and score are returned
    messages: Messages | None = None  # as the reward model will read them
    continues_text: bool = False  # the reply is no turn of its own, so a space at its start counts
    reference: Path = ()  # a known reply's path from the root, along which precisions are compared
    ignore_eos: bool = False  # the reply goes on past the token that ends a turn

    @property
    def tokens(self) -> int:
        return len(self.reference or self.prompt)

    @property
    def is_ranked(self) -> bool:
        return self.samples > self.n or self.scores


def parse_messages(messages: object, field: str = "messages") -> Messages:
    if not isinstance(messages, list) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError((field,), f"must be a list of 1 to {MAX_MESSAGES:,} messages")
    return [_message(message, (field, str(index))) for index, message in enumerate(messages)]


def _message(message: object, at: tuple[str, ...]) -> Message:
    fields = message if isinstance(message, dict) else {}
    role = fields.get("role")
    if not isinstance(role, str) or role.strip().lower() not in ROLES:
        raise RequestError((*at, "role"), f"must be one of {', '.join(ROLES)}")
    for key in ("tool_calls", "function_call", "audio"):
        if fields.get(key):
            raise RequestError((*at, key), "is not supported")
    return {"role": ROLES[role.strip().lower()], "content": text_of(fields.get("content"), at)}


def text_of(content: object, at: tuple[str, ...]) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError((*at, "content"), "must be text, or a list of text parts")
    return content


def sample_request(messages: Messages, reply: str | None = None) -> ChatBody:
    """Returns a request as a model folder holds it. Sixteen tokens keep a stress check short."""
    body: ChatBody = {"messages": messages, "max_tokens": 16}
    if reply:
        body["metadata"] = {"reply": reply}
    return body
