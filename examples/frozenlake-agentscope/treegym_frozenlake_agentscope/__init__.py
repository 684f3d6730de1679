"""An AgentScope agent on the built-in lake. AgentScope lives in this package's runtime, not the trainer's."""

from agentscope.agent import Agent, InjectionConfig
from agentscope.credential import OpenAICredential
from agentscope.message import UserMsg
from agentscope.model import OpenAIChatModel

from treegym_frozenlake.environment import FrozenLake
from treegym_sdk import Endpoint, Result, Task, assistant, text_of


class LakeAgent(FrozenLake):
    async def solve(self, task: Task, model: Endpoint, roles: dict[str, Endpoint], seed: int) -> Result:
        rules, board = map(text_of, self.reset(task, seed).messages)
        credential = OpenAICredential(api_key=model.api_key, base_url=model.base_url)
        agent = Agent(
            name="walker",
            system_prompt=rules,
            model=OpenAIChatModel(credential, model.name, max_retries=0),
            # The time of day in the prompt would keep rollouts from sharing a prefix.
            injection_config=InjectionConfig(inject_runtime_state=False),
        )
        reward = 0.0
        for _ in range(task["agent_max_steps"]):
            reply = await agent.reply(UserMsg("lake", board))
            step = self.step(assistant(reply.get_text_content() or ""))
            reward += step.reward
            if step.terminated or step.truncated:
                return Result(reward, success=step.success)
            board = text_of(step.messages[-1])
        return Result(reward, success=False)
