"""From messages to a prompt's token ids, tokenising only the text that is new.

A prompt is a `TokenPath` of pieces. A piece is either an earlier reply, in the very ids that were sampled, or
text that ends before a control token, where the tokenizer starts afresh anyway. So where a template or an
agent rewrites the history, the pieces before the change still stand. Equal pieces with the same parent are
one object, also between conversations: a group's rollouts tokenise and hold their system prompt once.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from treegym.errors import UserError
from treegym.trainer_api import ContextOverflow, TokenPath
from treegym_sdk import Message
from treegym_sdk.messages import text_of
from treegym_trainer.chat.encoding import after, common_prefix
from treegym_trainer.chat.rendering import Renderer, Rendering
from treegym_trainer.chat.replies import Tool
from treegym_trainer.chat.template import Chat, identity

_SHORTEST_PIECE = 24  # characters: a turn's closing token alone is not worth a piece


class _Cut(NamedTuple):
    """The text before `offset` has the ids of `path`."""

    offset: int = 0
    path: TokenPath | None = None
    earlier: "_Cut | None" = None


class Prompt(NamedTuple):
    ids: TokenPath
    rendering: Rendering
    last_cut: _Cut


class PromptCache:
    """What the conversations of one model share. It holds a piece only while some trace does."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.renderer = Renderer(chat)
        self._pieces: WeakValueDictionary[Hashable, TokenPath] = WeakValueDictionary()
        self._lock = threading.Lock()

    def after_text(self, parent: TokenPath | None, text: str) -> TokenPath:
        return self._piece(parent, text, lambda: self._encode(text, parent))

    def after_ids(self, parent: TokenPath, ids: list[int]) -> TokenPath:
        return self._piece(parent, tuple(ids), lambda: ids)

    def _piece(self, parent: TokenPath | None, name: Hashable, ids: Callable[[], list[int]]) -> TokenPath:
        key = id(parent), name  # a piece keeps its parent alive, so the id cannot be another's
        if (piece := self._pieces.get(key)) is not None:
            return piece
        piece = TokenPath(ids(), parent)
        with self._lock:
            return self._pieces.setdefault(key, piece)

    def _encode(self, text: str, parent: TokenPath | None) -> list[int]:
        chat = self.chat
        room = chat.context_length - len(parent or ())
        if room < 1 or chat.codec.surely_exceeds(text, room):
            raise ContextOverflow(f"the prompt is longer than the limit of {chat.context_length} tokens")
        ids = chat.codec.encode(text, continues=parent is not None)
        # Not checked at load: some published tokenizers have a few tokens more, which no prompt holds.
        if chat.vocabulary and (largest := max(ids, default=0)) >= chat.vocabulary:
            raise UserError(
                f"The tokenizer of {chat.tokenizer.name_or_path} gives the token id {largest}, but the "
                f"model's ids end at {chat.vocabulary - 1}. Save the model with its own tokenizer, or resize "
                "its embeddings."
            )
        return ids


class Prompts:
    """The prompts of one conversation. `build` may run on any thread, and calls may overlap."""

    def __init__(self, cache: PromptCache) -> None:
        self._cache, self._chat = cache, cache.chat
        self._last: Prompt | None = None
        self._written: dict[str, str] = {}  # the sampled text of replies with tool calls or reasoning
        self._replies: dict[int, list[tuple[str, str, TokenPath]]] = {}
        """id(a prompt's `last_cut.path`) -> (its text after the cut, the reply's text, all ids)."""

    def new_characters(self, messages: list[Message], tools: list[Tool]) -> int:
        """How much text `build` would have to read."""
        last = self._last
        known = len(last.rendering.messages) if last and last.rendering.leads_to(messages, tools) else 0
        return sum(len(text_of(message)) for message in messages[known:])

    def build(self, messages: list[Message], tools: list[Tool]) -> Prompt:
        """The prompt for a reply to `messages`. Raises `ContextOverflow` if it leaves no room for one."""
        last, cuts, limit = self._last, self._chat.codec.cuts, self._chat.context_length
        rendering = self._cache.renderer.render(last and last.rendering, messages, tools, self._written)
        text, cut = rendering.text, last.last_cut if last else _Cut()
        same = common_prefix(last.rendering.text, text) if last else 0
        while cut.earlier and not (cut.offset <= same and cuts.match(text, cut.offset)):
            cut = cut.earlier
        while True:
            if standing := self._reply_at(cut, text):
                cut = standing
            elif found := cuts.search(text, cut.offset + _SHORTEST_PIECE):
                end = found.start()
                cut = _Cut(end, self._cache.after_text(cut.path, text[cut.offset : end]), cut)
            else:
                break
        ids = self._cache.after_text(cut.path, text[cut.offset :])
        if len(ids) >= limit:
            raise ContextOverflow(f"the prompt has {len(ids)} tokens; the limit is {limit}")
        self._last = prompt = Prompt(ids, rendering, cut)
        return prompt

    def add_reply(self, prompt: Prompt, ids: list[int], stop: Sequence[str]) -> Message:
        """Read the sampled `ids` as a message, and keep them for the prompts that will hold its text."""
        chat, whole = self._chat, prompt.rendering.text
        body = ids[:-1] if ids and ids[-1] in chat.stop_ids else ids
        decoded = chat.codec.decode(body)
        text = _before_stop(decoded, stop)
        message = chat.parse(text, prompt.rendering.tools, whole, ids[len(body) :])
        if message.keys() & {"tool_calls", "reasoning_content"}:
            self._written.setdefault(identity(message), chat.opened(whole) + text)

        text = chat.codec.decode(body, continues=True) if chat.codec.strips_start else decoded
        kept = _before_stop(text, stop)
        while not kept.startswith(text):  # the history holds no stop string, so neither may these ids
            body = body[:-1]
            text = chat.codec.decode(body, continues=True)
        reply = whole[prompt.last_cut.offset :], text, self._cache.after_ids(prompt.ids, body)
        self._replies.setdefault(id(prompt.last_cut.path), []).append(reply)
        return message

    def encode_turn(
        self, context: list[Message], tools: list[Tool], reply: Message
    ) -> tuple[TokenPath, list[int]]:
        """A recorded turn as prompt ids and the completion ids, stop token included, that would say it."""
        prompt = self.build(context, tools)
        whole = self._cache.renderer.render(prompt.rendering, [*context, reply], tools, generate=False)
        ids = self._chat.encode_reply(prompt.rendering.text, whole.text, reply)
        if len(prompt.ids) + len(ids) > self._chat.context_length:
            raise ContextOverflow(f"the turn does not fit the context of {self._chat.context_length} tokens")
        return prompt.ids, ids

    def _reply_at(self, cut: _Cut, text: str) -> _Cut | None:
        """The end of the longest earlier reply that `text` holds next."""
        best = None
        for rest, reply, path in reversed(self._replies.get(id(cut.path), ())):
            if text.startswith(rest, cut.offset):
                end = after(text, cut.offset + len(rest), reply)
                if end is not None and end > (best or cut).offset:
                    best = _Cut(end, path, cut)
        return best


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
