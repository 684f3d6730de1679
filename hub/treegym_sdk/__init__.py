"""All that an environment imports. Standard library only, so it fits into any runtime."""

from treegym_sdk.environment import Environment, Observation, OptionError, Step, Task, TaskError
from treegym_sdk.host import CodeResult, Host
from treegym_sdk.messages import Message, assistant, system, text_of, tool_call, user
from treegym_sdk.tools import Toolbox, ToolError
from treegym_sdk.workflow import Endpoint, Result

__all__ = [
    "CodeResult",
    "Endpoint",
    "Environment",
    "Host",
    "Message",
    "Observation",
    "OptionError",
    "Result",
    "Step",
    "Task",
    "TaskError",
    "ToolError",
    "Toolbox",
    "assistant",
    "system",
    "text_of",
    "tool_call",
    "user",
]
