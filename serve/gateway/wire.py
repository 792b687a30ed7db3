"""Bytes to JSON and back, within limits, and errors in the protocol's shapes."""

import asyncio
import base64
import gzip
import io
import re
import zlib
from typing import TypeVar

import pydantic
import pydantic_core
import zstandard
from fastapi import Request, Response
from python_multipart import parse_form
from python_multipart.multipart import Field, File

MAX_BODY_BYTES = 2 << 20  # as sent, and again once decompressed
MAX_PICTURES_BYTES = 16 << 20  # of a body with its pictures, on a route that takes them
MAX_NESTING = 32
MAX_PARTS = 64
_PICTURE = re.compile(rb'(?:"data_base64"\s*:\s*"|;base64,)[^"]*')

Fault = tuple[tuple[str | int, ...], str]  # the way to a field, and what is wrong with it
Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return pydantic_core.to_json(content, inf_nan_mode="null")


class ApiError(Exception):
    def __init__(self, status: int, error_type: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}
        self.error_type = error_type
        self.faults: list[Fault] = []  # only an InvalidError has any

    def response(self) -> Response:
        faults = [{"loc": ["body", *at], "msg": message, "type": "value_error"} for at, message in self.faults]
        detail = faults or {"error_type": self.error_type, "message": str(self)}
        return Json({"detail": detail}, self.status, self.headers)

    def openai_response(self) -> Response:
        """Returns the error in OpenAI's shape, in which a malformed request is a 400."""
        field = ".".join(map(str, self.faults[0][0])) if self.faults else ""
        error = {
            "message": str(self) if str(self).startswith(field) else f"{field}: {self}",
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": field or None,
            "code": self.error_type,
        }
        return Json({"error": error}, 400 if self.faults else self.status, self.headers)


class InvalidError(ApiError):
    """Gives a 422, with the list of faults that FastAPI gives."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(422, "invalid_request", faults[0][1])
        self.faults = list(faults)


def documented(schema: type[pydantic.BaseModel]) -> dict[str, object]:
    """Returns the OpenAPI entry of a body that the route reads itself, with `read`."""
    document = schema.model_json_schema()

    def inline(node: object) -> object:
        if isinstance(node, dict) and "$ref" in node:
            return inline(document["$defs"][node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inline(value) for key, value in node.items() if key != "$defs"}
        return [inline(item) for item in node] if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(document)}}}}


async def read(request: Request, schema: type[Schema], takes_pictures: bool = False) -> Schema:
    body, most = bytearray(), MAX_PICTURES_BYTES if takes_pictures else MAX_BODY_BYTES
    _check_size(int(request.headers.get("content-length", 0)), most)
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), most)
    text = _decompress(body, request.headers.get("content-encoding", "identity").strip().lower(), most)
    parts, content_type = {}, request.headers.get("content-type", "")
    if takes_pictures and content_type.lower().startswith("multipart/form-data"):
        parts = await asyncio.to_thread(_parts, content_type, text)
        text = parts.pop("request", b"")
    if len(text) > MAX_BODY_BYTES:
        _check_size(len(_PICTURE.sub(b"", text)), MAX_BODY_BYTES)
    try:
        value = pydantic_core.from_json(text.removeprefix(b"\xef\xbb\xbf") or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise InvalidError(((), f"The body is not valid JSON: {error}")) from None
    _check_nesting(value)
    _attach(parts, value)
    try:
        return schema.model_validate(value)
    except pydantic.ValidationError as error:
        raise InvalidError(*((fault["loc"], _in_words(fault)) for fault in error.errors()[:20])) from None


def _in_words(fault: pydantic_core.ErrorDetails) -> str:
    return "is not supported" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")


def _check_size(size: int, most: int) -> None:
    if size > most:
        limit = f"{MAX_BODY_BYTES:,} bytes, or {MAX_PICTURES_BYTES:,} with the pictures of a decision"
        raise ApiError(413, "request_too_large", f"A body may hold {limit}, compressed or not.")


def _parts(content_type: str, body: bytes) -> dict[str, bytes]:
    """Reads a form as TypeSafe's client sends it: the JSON in the part `request`, and each picture in another."""
    parts: list[tuple[bytes | None, bytes]] = []

    def add(part: Field | File) -> None:
        if len(parts) == MAX_PARTS:
            raise ValueError(f"it has more than {MAX_PARTS} parts")
        if isinstance(part, File):
            part.file_object.seek(0)
        parts.append((part.field_name, part.file_object.read() if isinstance(part, File) else part.value or b""))

    try:
        parse_form({"Content-Type": content_type.encode()}, io.BytesIO(body), add, add)
        return {(name or b"").decode(): content for name, content in parts}
    except ValueError as error:
        raise InvalidError(((), f"The body is not a valid form: {error}")) from None


def _attach(parts: dict[str, bytes], value: object) -> None:
    """Puts each part into the first asset that names it."""
    assets = value.get("assets") if isinstance(value, dict) else None
    for asset in assets.values() if isinstance(assets, dict) else ():
        if isinstance(asset, dict) and (name := str(asset.get("part"))) in parts:
            asset["data_base64"] = base64.b64encode(parts.pop(name)).decode()


def _decompress(body: bytearray, encoding: str, most: int) -> bytes:
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("zstd", "gzip"):
        raise ApiError(415, "unsupported_encoding", "Content-Encoding must be zstd or gzip, or left out.")
    try:
        source = io.BytesIO(body)
        reader = (
            gzip.GzipFile(fileobj=source)
            if encoding == "gzip"
            else zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        )
        text = reader.read(most + 1)
    except (zstandard.ZstdError, OSError, EOFError, zlib.error) as error:
        raise ApiError(400, "invalid_request", f"The body is not valid {encoding}: {error}") from None
    _check_size(len(text), most)
    return text


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (nested := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise InvalidError(((), f"The body is nested more than {MAX_NESTING} deep."))
