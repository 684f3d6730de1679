"""Text to token ids and back. Only a chat template writes control tokens; a message's text never does.

Before rendering, a mark goes inside whatever spells a control token in a message. Encoding cuts the text
at the marks, so the two halves come out as ordinary tokens.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from treegym_trainer.chat.replies import CALL, END_CALL, END_THINK, THINK

MARK = "\ufdd0"  # a Unicode noncharacter, set aside for a program's own use
_UNENCODABLE = re.compile(f"[{MARK}\ud800-\udfff]")


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        markup = {token.content for token in added.values() if re.fullmatch(r"[<\[].+[>\]]", token.content)}
        self._foreign = _starts_of(markup.union(self.special.values()))
        self._own = _starts_of(set(self.special.values()) - {THINK, END_THINK, CALL, END_CALL})
        # Some tokenizers treat the start of a text specially, so later pieces are put behind a token.
        anchors = [id_ for id_ in self.special if not added[id_].rstrip and not added[id_].normalized]
        self._anchor = anchors[:1]
        self._anchor_text = self.decode(self._anchor)
        self._piece = lru_cache(maxsize=64)(self._encode_piece)  # a group's rollouts ask for the same text

    def escape_special_tokens(self, text: str, foreign: bool = True) -> str:
        """Mark control tokens. Text that is not `foreign` keeps its reasoning and tool-call tags."""
        text = _UNENCODABLE.sub("\ufffd", text)
        return (self._foreign if foreign else self._own).sub(rf"\g<0>{MARK}", text)

    def encode(self, text: str, continues: bool = False) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(text.split(MARK)):
            ids += self._piece(piece, continues or index > 0)
        return ids

    def decode(self, ids: Sequence[int], continues: bool = False) -> str:
        if continues:
            return self.decode([*self._anchor, *ids]).removeprefix(self._anchor_text)
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _encode_piece(self, text: str, continues: bool) -> list[int]:
        anchor = self._anchor_text if continues else ""
        ids = self._tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)
        return ids[ids.index(self._anchor[0]) + 1 :] if anchor else ids


def after(marked: str, start: int, text: str) -> int | None:
    """Where `text` ends in `marked`, if it stands at `start` once marks are ignored."""
    end = start + len(text)
    while (missing := len(text) - len(found := marked[start:end].replace(MARK, ""))) and end < len(marked):
        end += missing
    return end if found == text else None


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, overlapping ones included."""
    tails: dict[str, list[str]] = {}
    for token in sorted(tokens):
        if len(token) > 1:
            tails.setdefault(token[0], []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(c)}(?={'|'.join(rest)})" for c, rest in tails.items()) or "(?!)")
