"""20 Questions with the OpenAI Agents SDK, which lives in this package's runtime, not the trainer's."""

from typing import Any

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled

from treegym_sdk import Endpoint, Result, Task, assistant, text_of
from treegym_twenty_questions.environment import TwentyQuestions

set_tracing_disabled(True)  # or the SDK uploads every transcript


class Player(TwentyQuestions):
    async def solve(self, task: Task, model: Endpoint, roles: dict[str, Endpoint], seed: int) -> Result:
        rules, opening = self.reset(task, seed).messages
        agent = Agent(
            name="player",
            instructions=text_of(rules),
            model=OpenAIChatCompletionsModel(model.name, model.client),
        )
        history: list[Any] = [opening]
        for asked in range(1, self.options["max_questions"] + 1):
            turn = await Runner.run(agent, history)
            step = await self.step(assistant(str(turn.final_output)))
            if step.terminated:
                return Result(step.reward, metrics={"questions": asked})
            history = [*turn.to_input_list(), *step.messages]
        return Result(0.0, metrics={"questions": self.options["max_questions"]})
