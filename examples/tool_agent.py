"""An agent on the plain `openai` client that drives any environment with tools, such as tau2's or ReTool.

treegym profile tau2-library --workflow examples/tool_agent.py:solve --model M --out runs/agent
"""

from typing import Any

import openai

from treegym_sdk import Endpoint, Task


async def solve(task: Task, model: Endpoint, roles: dict[str, Endpoint], env: Any) -> float:
    observation, _ = await env.reset()
    total, done = 0.0, False
    while not done:
        reply = await model.client.chat.completions.create(
            model=model.name, messages=observation["messages"], tools=observation["tools"] or openai.omit
        )
        observation, reward, terminated, truncated, _ = await env.step(reply.choices[0].message)
        total, done = total + reward, terminated or truncated
    return total
