"""A Computer as tools for a model: definitions in the OpenAI and Anthropic shapes, and one dispatcher.

`_dispatch` takes a call, in an API's form from `_apis`, to a tool of one of the `_toolsets`. A tool is a coroutine that
gets a `_call.Call`, and is written once for the blocking and the async SDK.
"""

from hutch.tools._dispatch import AsyncTools, Tools
from hutch.tools._results import Picture, ToolResult

__all__ = ["AsyncTools", "Picture", "ToolResult", "Tools"]
