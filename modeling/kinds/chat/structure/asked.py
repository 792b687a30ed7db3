"""What a request asks of the template and of the reply's form, read from OpenAI's parameters and checked."""

from dataclasses import dataclass

from modeling.kinds.chat.request import ChatBody, JsonSchema, TemplateVariables, Tool
from modeling.kinds.chat.structure.limits import check_schemas
from modeling.kinds.request import RequestError

MAX_TOOLS = 512


@dataclass(frozen=True)
class Asked:
    variables: TemplateVariables  # with all the tools that the model is shown
    tools: list[Tool]  # those that it may call
    must_call: bool
    is_strict: bool  # a call must fit its schema, even one that the model makes of its own accord
    parallel: bool
    schema: JsonSchema | None  # of the content

    @classmethod
    def of(cls, body: ChatBody) -> "Asked":
        offered, variables = _tools(body.get("tools", [])), body.get("chat_template_kwargs", {})
        if "tools" in variables:
            raise RequestError(("chat_template_kwargs", "tools"), "is not a variable: send the parameter `tools`")
        if effort := body.get("reasoning_effort"):
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        tools, must_call = _chosen(offered, body.get("tool_choice", "auto"))
        is_strict = bool(tools) and (tools != offered or any(tool["function"].get("strict") for tool in tools))
        schema = _schema(body.get("response_format", {"type": "text"}))
        check_schemas([schema], "response_format")
        if must_call or is_strict or schema is not None:
            check_schemas([[tool["function"]["name"], tool["function"].get("parameters")] for tool in tools], "tools")
        shown: TemplateVariables = {"tools": offered} if tools else {}
        return cls(variables | shown, tools, must_call, is_strict, body.get("parallel_tool_calls", True), schema)


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _tools(tools: list[Tool]) -> list[Tool]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise RequestError(("tools",), f"must be a list of at most {MAX_TOOLS}")
    for index, tool in enumerate(tools):
        at, name = ("tools", str(index), "function"), _at(tool, "function", "name")
        if not (name and isinstance(name, str)):
            raise RequestError(at, "must have a name: only functions are supported")
        if not isinstance(_at(tool, "function", "parameters"), dict | None):
            raise RequestError((*at, "parameters"), "must be a JSON schema")
    return tools


def _chosen(offered: list[Tool], choice: object) -> tuple[list[Tool], bool]:
    """Returns the tools that may be called, and whether one must be."""
    if choice in ("none", "auto"):
        return offered if choice == "auto" else [], False
    mode: object
    named: object
    if choice == "required":
        mode, named = choice, [*offered]
    elif _at(choice, "type") == "allowed_tools":
        mode, named = _at(choice, "allowed_tools", "mode"), _at(choice, "allowed_tools", "tools")
    else:
        mode, named = "required", [choice]
    names = [_at(tool, "function", "name") for tool in named] if isinstance(named, list) else []
    known = [tool["function"]["name"] for tool in offered]
    if mode not in ("auto", "required") or not 0 < len(names) <= MAX_TOOLS or any(name not in known for name in names):
        raise RequestError(
            ("tool_choice",), "must be none or auto, or with `tools`, required or one of their functions"
        )
    return [tool for tool in offered if tool["function"]["name"] in names], mode == "required"


def _schema(form: object) -> JsonSchema | None:
    if (kind := _at(form, "type")) in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    if kind != "json_schema":
        raise RequestError(("response_format", "type"), "must be text, json_object or json_schema")
    if not isinstance(schema := _at(form, "json_schema", "schema"), dict):
        raise RequestError(("response_format", "json_schema", "schema"), "must be a JSON schema")
    return schema
