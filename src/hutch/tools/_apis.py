"""A model's call and its answer, in the forms of Anthropic's Messages and OpenAI's Chat Completions and Responses."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from hutch.tools._results import Picture, ToolResult, lines

Given = Mapping[str, Any] | str | None
"""A call's arguments, or their JSON."""


class ToolCall(NamedTuple):
    form: Literal["anthropic", "chat", "responses", "shell", "apply_patch"]
    id: str
    name: str
    arguments: Given

    @classmethod
    def of(cls, call: Any) -> "ToolCall":
        fields = call if isinstance(call, Mapping) else call.model_dump()
        match fields:
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                return cls("anthropic", id, name, arguments)
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                return cls("responses", id, name, arguments)
            case {"type": "shell_call", "call_id": id, "action": arguments}:
                return cls("shell", id, "shell", arguments)
            case {"type": "apply_patch_call", "call_id": id, "operation": arguments}:
                return cls("apply_patch", id, "apply_patch", arguments)
            case {"id": id, "function": {"name": name, "arguments": arguments}}:
                return cls("chat", id, name, arguments)
        raise TypeError("expected an OpenAI tool call or function_call item, or an Anthropic tool_use block")

    def answered(self, result: ToolResult, pictures_follow: bool = False) -> dict[str, Any]:
        text, pictures = result.text, result.pictures
        match self.form:
            case "anthropic":
                content = [{"type": "text", "text": text}, *map(_image_block, pictures)] if pictures else text
                return {"type": "tool_result", "tool_use_id": self.id, "content": content, "is_error": result.is_error}
            case "responses":
                images = [{"type": "input_image", "image_url": _url(picture)} for picture in pictures]
                output = [{"type": "input_text", "text": text}, *images] if pictures else text
                return {"type": "function_call_output", "call_id": self.id, "output": output}
            case "shell":
                refused = [{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}]
                return {"type": "shell_call_output", "call_id": self.id} | (
                    {"output": refused} if "error" in result.data else result.data
                )
            case "apply_patch":
                status = "failed" if result.is_error else "completed"
                return {"type": "apply_patch_call_output", "call_id": self.id, "status": status, "output": text}
        if pictures:
            text = lines(text, "[Pictures follow.]" if pictures_follow else "[Pictures cannot be shown to you here.]")
        return {"role": "tool", "tool_call_id": self.id, "content": text}


def answers(done: list[tuple[ToolCall, ToolResult]]) -> list[dict[str, Any]]:
    """A Chat Completions tool message holds only text, so its pictures go in a user message after the last of them."""
    parts: list[dict[str, Any]] = []
    for call, result in done:
        if call.form == "chat" and result.pictures:
            parts.append({"type": "text", "text": f"From the tool call {call.id}:"})
            parts += [{"type": "image_url", "image_url": {"url": _url(picture)}} for picture in result.pictures]
    answered = [call.answered(result, pictures_follow=True) for call, result in done]
    return [*answered, {"role": "user", "content": parts}] if parts else answered


def _image_block(picture: Picture) -> dict[str, Any]:
    return {"type": "image", "source": {"type": "base64", "media_type": picture.media_type, "data": picture.base64}}


def _url(picture: Picture) -> str:
    return f"data:{picture.media_type};base64,{picture.base64}"
