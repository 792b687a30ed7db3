"""A request for replies, checked. No tensors here."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NotRequired, TypedDict

from modeling.backends.sampling import Sampling
from modeling.kinds.request import RequestError
from modeling.tree.packing import Path

if TYPE_CHECKING:
    from modeling.kinds.chat.structure.reader import Reading

MAX_MESSAGES, MAX_SAMPLES, MAX_TOP_LOGPROBS = 1024, 64, 20
MAX_PROMPTS = 128  # in one request, each counted once for every sample
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

JsonSchema = dict[str, object]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[JsonSchema | None]
    strict: NotRequired[bool | None]


class Tool(TypedDict):
    type: str
    function: Function


class CalledFunction(TypedDict):
    name: str
    arguments: object  # not as text, which a template would quote


class ToolCall(TypedDict):
    type: str
    function: CalledFunction
    id: NotRequired[str]


class Message(TypedDict):
    """Holds a message. One in a training row may have further keys for the template."""

    role: str
    content: str
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    weight: NotRequired[int]  # 0 for a reply that is not trained on


Messages = list[Message]
TemplateVariables = dict[str, object]  # what a chat template gets beside the messages, such as `tools`


class ChatBody(TypedDict, total=False):
    """Holds a request as JSON holds it, with `messages` or a `prompt`. A parameter that it lacks takes its default."""

    messages: Messages
    prompt: str | list[int]
    prompts: list[str] | list[list[int]]  # in place of one; a replica makes a request of each
    tools: list[Tool]
    tool_choice: str | dict[str, object]
    parallel_tool_calls: bool
    response_format: dict[str, object]
    reasoning_effort: str
    chat_template_kwargs: TemplateVariables
    echo: bool
    logit_bias: dict[int, float]
    min_tokens: int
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
    min_tokens: int = 0
    bias: dict[int, float] = field(default_factory=dict)  # added to these tokens' logits
    echo: bool = False  # the reply begins with the prompt
    grammar: str | None = None  # in llguidance's Lark; the reply must follow it
    reading: "Reading | None" = None  # how thoughts and calls are told from the content

    @property
    def tokens(self) -> int:
        return len(self.reference or self.prompt)

    @property
    def is_ranked(self) -> bool:
        return self.samples > self.n or self.scores

    @property
    def reported_logprobs(self) -> int | None:
        """Returns how many of the likeliest tokens a sampler must report, or None if no log-probability is needed."""
        return 0 if self.logprobs is None and self.is_ranked else self.logprobs


def parse_messages(messages: object, field: str = "messages") -> Messages:
    if not isinstance(messages, list) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError((field,), f"must be a list of 1 to {MAX_MESSAGES:,} messages")
    return [_message(message, (field, str(index))) for index, message in enumerate(messages)]


def _message(message: object, at: tuple[str, ...]) -> Message:
    fields = message if isinstance(message, dict) else {}
    role = fields.get("role")
    if not isinstance(role, str) or role.strip().lower() not in ROLES:
        raise RequestError((*at, "role"), f"must be one of {', '.join(ROLES)}")
    for key in ("function_call", "audio"):
        if fields.get(key):
            raise RequestError((*at, key), "is not supported")
    role, content, calls = ROLES[role.strip().lower()], fields.get("content"), fields.get("tool_calls")
    if calls and (role != "assistant" or not isinstance(calls, list)):
        raise RequestError((*at, "tool_calls"), "must be a list, in a message of the assistant's")
    thoughts = role == "assistant" and (fields.get("reasoning_content") or fields.get("reasoning"))
    parsed: Message = {"role": role, "content": text_of((content or "") if calls or thoughts else content, at)}
    if calls:
        parsed["tool_calls"] = [_call(call, (*at, "tool_calls", str(index))) for index, call in enumerate(calls)]
    if isinstance(thoughts, str):
        parsed["reasoning_content"] = thoughts
    if role == "tool" and isinstance(id := fields.get("tool_call_id"), str):
        parsed["tool_call_id"] = id
    if role == "tool" and isinstance(name := fields.get("name"), str):
        parsed["name"] = name
    return parsed


def _call(call: object, at: tuple[str, ...]) -> ToolCall:
    fields = call if isinstance(call, dict) else {}
    if not isinstance(function := fields.get("function"), dict) or not isinstance(function.get("name"), str):
        raise RequestError((*at, "function"), "must have a name")
    try:
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may stand for half a character
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError((*at, "function", "arguments"), "must be a JSON object")
    parsed: ToolCall = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if isinstance(fields.get("id"), str):
        parsed["id"] = fields["id"]
    return parsed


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
