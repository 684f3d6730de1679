"""How many tokens tree training would compute, estimated from stored episodes.

Records hold token counts for each turn, not ids. So the tree here has one node a message, and is built
for each task's group alone. The trainer also shares parts of messages and prefixes across tasks.
"""

from dataclasses import dataclass

from treegym.runs.episodes import Episode
from treegym_sdk import Message

_CHARACTERS_A_TOKEN = 4


@dataclass
class TokenCounts:
    per_turn: float = 0
    """With one training row for each turn."""
    per_episode: float = 0
    """With one row for each episode, and a new one wherever the context was replaced."""
    tree: float = 0
    guessed: bool = False
    """Some turn had no token counts, and its length in characters stood in."""

    def add(self, episode: Episode, nodes: set[int]) -> None:
        """Count an episode. `nodes` holds what earlier rollouts of its task have put in the tree."""
        start, end, node, length = -1, 0, 0, 0.0
        for turn in episode.turns:
            if turn.start != start or turn.index < end:
                start, end, node, length = turn.start, turn.start, 0, 0.0
            texts = [_text(message) for message in episode.messages[end : turn.index + 1]]
            if not texts:
                continue
            if not length and episode.tools:
                texts.insert(0, repr(episode.tools))
            sizes = [1 + len(text) / _CHARACTERS_A_TOKEN for text in texts]
            if turn.prompt_tokens is None or turn.completion_tokens is None:
                self.guessed = True
                prompt = length + sum(sizes[:-1])
            else:
                # A template that drops earlier reasoning can make a prompt shorter than the turn before.
                prompt, new = turn.prompt_tokens, max(0.0, turn.prompt_tokens - length)
                scale = new / (sum(sizes[:-1]) or 1)
                sizes = [size * scale for size in sizes[:-1]] + [turn.completion_tokens]
            for text, size in zip(texts, sizes, strict=True):
                node = hash((node, text))
                if node not in nodes:
                    nodes.add(node)
                    self.tree += size
            end, length = turn.index + 1, prompt + sizes[-1]
            self.per_turn += length
            self.per_episode += sum(sizes)


def _text(message: Message) -> str:
    """What a template would render. The ids of tool calls are random, and seldom shown to the model."""
    calls = "".join(str(call.get("function")) for call in message.get("tool_calls") or ())
    return (
        f"{message.get('role')}{message.get('reasoning_content') or ''}{message.get('content') or ''}{calls}"
    )
