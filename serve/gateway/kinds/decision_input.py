"""The input of OpenAI's decision protocol, and the state that it stands for."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Discriminator, Field, Tag

from modeling.kinds.decision.request import as_text
from modeling.kinds.request import RequestError


def _as_parts(content: object) -> object:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextPart(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class JsonPart(BaseModel):
    type: Literal["input_json"]
    data: dict[str, object] | list[dict[str, object]]


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str = Field(description="A data URL. No other is fetched.")


Part = Annotated[TextPart | RefusalPart | JsonPart | ImagePart, Field(discriminator="type")]
# A text stands for a list of one part, so that an error names the faulty part and not both forms.
Content = Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


class Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Call(BaseModel):
    call_id: str
    name: str
    arguments: str = Field(validation_alias=AliasChoices("arguments", "input"))


class CallOutput(BaseModel):
    call_id: str
    output: Content


def _sort_of(item: object) -> str | None:
    sorts = {"message": "message", "function_call": "call", "custom_tool_call": "call"}
    sorts |= {"function_call_output": "output", "custom_tool_call_output": "output"}
    return sorts.get(str(item.get("type", "message"))) if isinstance(item, dict) else None


Item = Annotated[
    Annotated[Message, Tag("message")] | Annotated[Call, Tag("call")] | Annotated[CallOutput, Tag("output")],
    Discriminator(
        _sort_of, custom_error_type="item", custom_error_message="must be a message, a call or the output of a call"
    ),
]
Input = Annotated[list[Item], Field(min_length=1), BeforeValidator(_as_items, json_schema_input_type=str | list[Item])]


def content_of(parts: Sequence[Part], assets: dict[str, str]) -> object:
    """Returns a lone JSON part as it is, and other parts as one text. Pictures go to `assets`, under new names."""
    if len(parts) == 1 and isinstance(parts[0], JsonPart):
        return parts[0].data
    text, after_text = "", False
    for part in parts:
        if isinstance(part, ImagePart):
            assets[name := f"picture-{len(assets) + 1}-{secrets.token_hex(4)}"] = part.image_url
            text += name
        else:
            own = (
                part.text
                if isinstance(part, TextPart)
                else part.refusal
                if isinstance(part, RefusalPart)
                else part.data
            )
            text += "\n" * after_text + as_text(own)
        after_text = not isinstance(part, ImagePart)
    return text


def state_of(items: Sequence[Item], assets: dict[str, str]) -> object:
    """Returns the content of a lone message of the user's, and otherwise an array with an object for each item."""
    if len(items) == 1 and isinstance(items[0], Message) and items[0].role == "user":
        return content_of(items[0].content, assets)
    state, called = list[dict[str, object]](), dict[str, str]()
    for index, item in enumerate(items):
        if isinstance(item, Message):
            state.append({"role": item.role, "content": content_of(item.content, assets)})
        elif isinstance(item, Call):
            called[item.call_id] = item.name
            state.append({"role": "assistant", "call": item.name, "arguments": item.arguments})
        elif item.call_id in called:
            state.append({"role": "tool", "name": called[item.call_id], "content": content_of(item.output, assets)})
        else:
            raise RequestError(("input", str(index), "call_id"), "must be that of an earlier call")
    return state
