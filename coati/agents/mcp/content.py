"""Turn MCP's tools and results into the forms that chat templates and coati's own tools have."""

import base64
import json
from typing import Any

from mcp import types

from coati.rewards.waiting import Fault


def schema_of(tool: types.Tool) -> dict[str, Any]:
    """Some templates fail on a tool that lacks a description or properties, so those are at least empty."""
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties") or {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def value_of(result: types.CallToolResult) -> str | list[dict[str, Any]]:
    """A result as text, or as a list of parts if it has an image. One that reports an error raises a `Fault`."""
    blocks = [_text_or_image(block) for block in result.content]
    if not blocks and result.structured_content is not None:
        blocks = [json.dumps(result.structured_content, ensure_ascii=False)]
    texts = [block for block in blocks if isinstance(block, str)]
    if result.is_error:
        raise Fault("\n".join(texts) or "The tool has failed.")
    if len(texts) == len(blocks):
        return "\n".join(texts)
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if isinstance(block, bytes):
            parts.append({"type": "image", "image": block})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += f"\n{block}"
        else:
            parts.append({"type": "text", "text": block})
    return parts


def _text_or_image(block: types.ContentBlock) -> str | bytes:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return str(block.uri)
        case types.ImageContent():
            return _decoded(block.data)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            if (file.mime_type or "").startswith("image/"):
                return _decoded(file.blob)
    raise Fault(f"The result has content of the type {block.type}, but only text and images can be shown.")


def _decoded(image: str) -> bytes:
    try:
        return base64.b64decode(image)
    except ValueError:
        raise Fault("The result has an image that is not valid base64.") from None
