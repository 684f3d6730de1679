"""One game. A rule decides the win, and after the opening the player reads only `yes`, `no` or `n/a`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from treegym_sdk import (
    Environment,
    Host,
    Message,
    Observation,
    OptionError,
    Step,
    Task,
    TaskError,
    system,
    text_of,
    user,
)
from treegym_twenty_questions import answerer, guesses, replies, table, words
from treegym_twenty_questions.oracle import Asker

_RULES = """\
We are playing 20 Questions. I am thinking of something, and you have {turns} turns to find it.
Ask one yes-or-no question a turn, such as "Is it alive?". I answer yes, no or n/a.
You win by naming it in a question of its own: "Is it a ...?\""""

_ANSWERER_RULES = """\
You are the answerer in a game of 20 Questions. The secret is "{answer}", in the category "{category}".
Answer the player's question about the secret with one word: yes, no, or n/a if neither fits."""

_MAX_QUESTION_LENGTH = 500
_SHOWN = {True: "yes", False: "no", None: "n/a"}


class TwentyQuestions(Environment):
    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        if options["max_questions"] < 1:
            raise OptionError("max_questions must be at least 1")

    def tasks(self, split: str) -> Iterator[Task]:
        for noun in table.nouns().values():
            if noun.split == split:
                task = {"answer": noun.name, "category": noun.category, "aliases": list(noun.aliases)}
                yield {"id": noun.name.replace(" ", "-"), **task, "tags": {"category": noun.category}}

    def parse_task(self, row: Task) -> Task:
        category = _name(row.get("category") or "anything", "category")
        tags = row.get("tags")
        return row | {
            "answer": _name(row.get("answer"), "answer"),
            "category": category,
            "aliases": [_name(alias, "aliases") for alias in _aliases(row.get("aliases") or [])],
            "tags": {"category": category} | (tags if isinstance(tags, dict) else {}),
        }

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task
        self.secret = guesses.Secret(task["answer"], task["aliases"], task["category"])
        self.asked: list[tuple[str, bool | None]] = []
        turns = self.options["max_questions"]
        # Asking is sure to win only for a noun of the table, answered from the table.
        self.asker = None if "answerer" in self.host.roles else Asker.sure_of(self.secret, turns, seed)
        return Observation(
            [system(_RULES.format(turns=turns)), user(f"Category: {task['category']}. Ask your question.")],
            max_turns=turns,
            info={} if self.asker else {"oracle_reads_secret": True},
        )

    async def step(self, message: Message) -> Step:
        reply = replies.without_thinking(text_of(message))
        if self.secret.is_won_by(reply):
            return Step([user("yes")], reward=1.0, terminated=True, success=True, metrics=_counts(True))
        question = guesses.question_in(reply)
        if question is None:
            return Step([user("n/a")], metrics=_counts(None, invalid=True))
        question = question[-_MAX_QUESTION_LENGTH:]
        answer = await self._ask(question)
        self.asked.append((question, answer))
        return Step([user(_SHOWN[answer])], metrics=_counts(answer))

    def oracle(self) -> str:
        return self.asker.next_question(self.asked) if self.asker else f"Is it {self.task['answer']}?"

    async def _ask(self, question: str) -> bool | None:
        if "answerer" not in self.host.roles:
            return answerer.answer(question, self.secret)
        # One short question and no history, so that no player can overflow the answerer's context.
        rules = _ANSWERER_RULES.format(answer=self.task["answer"], category=self.task["category"])
        reply = await self.host.chat("answerer", [system(rules), user(question)])
        return replies.verdict(text_of(reply))


def _counts(answer: bool | None, invalid: bool = False) -> dict[str, float]:
    return {"questions": 1, "unanswered": int(answer is None), "invalid_actions": int(invalid)}


def _name(value: Any, field: str) -> str:
    name = " ".join(str(value).split())
    if type(value) not in (str, int) or not 0 < len(words.split(name)) <= 20 or len(name) > 200:
        raise TaskError(f"`{field}` must be a name of 1 to 20 words, not {value!r:.60}", field)
    return name


def _aliases(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if not value.lstrip().startswith("["):
        return [alias for alias in re.split("[|;]", value) if alias.strip()]
    try:
        return json.loads(value)
    except ValueError:
        raise TaskError('write `aliases` as ["couch", "settee"] or as couch|settee', "aliases") from None
