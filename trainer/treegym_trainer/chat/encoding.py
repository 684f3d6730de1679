"""Text to token ids and back. Only a chat template writes control tokens; a message's text never does.

Before rendering, a mark goes inside whatever spells a control token in a message. Encoding cuts the text
at the marks, so the two halves come out as ordinary tokens.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from treegym.trainer_api import THINK_TAGS
from treegym_trainer.chat.replies import CALL, END_CALL

MARK = "\ufdd0"  # a Unicode noncharacter, set aside for a program's own use
_UNENCODABLE = re.compile(f"[{MARK}\ud800-\udfff]")
_SAMPLE = " Two  words,\n12 é"
_SLICE = 1 << 15  # characters counted at a time, in a text that is probably too long
_TOKENS_PER_CUT = 64  # more than cutting a text in the middle of a word can add


class Codec:
    def __init__(self, tokenizer: Any, markers: Iterable[str] = ()) -> None:
        """`markers` go around reasoning that stands in a message's text."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        markup = {token.content for token in added.values() if re.fullmatch(r"[<\[].+[>\]]", token.content)}
        self._foreign = _starts_of(markup.union(self.special.values()))
        self._own = _starts_of(set(self.special.values()) - {*THINK_TAGS, *markers, CALL, END_CALL})
        self.cuts = _cut_points(tokenizer, markup.union(self.special.values()))
        """Matches control tokens before which a text can be cut without changing its ids."""
        # Some tokenizers treat the start of a text specially, so later pieces are put behind a token.
        anchors = [id_ for id_ in self.special if not added[id_].rstrip and not added[id_].normalized]
        self._anchor = anchors[:1]
        self._anchor_text = self.decode(self._anchor)
        # Asking transformers once also switches off any truncation that the tokenizer's file turns on.
        expected = tokenizer.encode(_SAMPLE, add_special_tokens=False, verbose=False)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.tokenise(_SAMPLE) != expected:
            self._backend = None
        spaced = self._encode_piece(" a", True)
        self.strips_start = self.decode(spaced) != self.decode(spaced, continues=True)
        """Whether decoding drops a space at the start, as SentencePiece does."""
        self._piece = lru_cache(maxsize=64)(self._encode_piece)  # a group's rollouts ask for the same text

    def escape_special_tokens(self, text: str, foreign: bool = True) -> str:
        """Mark control tokens. Text that is not `foreign` keeps its reasoning and tool-call tags."""
        text = text if text.isascii() else _UNENCODABLE.sub("\ufffd", text)
        starts = self._foreign if foreign else self._own
        return starts.sub(rf"\g<0>{MARK}", text) if starts.search(text) else text

    def encode(self, text: str, continues: bool = False) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(text.split(MARK)):
            ids += self._piece(piece, continues or index > 0)
        return ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a huge `text` has more than `tokens` tokens. It reads only as far as it takes to tell."""
        if len(text) > max(_SLICE, 8 * tokens):
            for start in range(0, len(text), _SLICE):
                tokens -= len(self.encode(text[start : start + _SLICE], True)) - _TOKENS_PER_CUT
                if tokens < 0:
                    return True
        return False

    def decode(self, ids: Sequence[int], continues: bool = False) -> str:
        if continues:
            return self.decode([*self._anchor, *ids]).removeprefix(self._anchor_text)
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def tokenise(self, text: str) -> list[int]:
        """The ids of `text` as it stands. The Rust tokenizer is a third quicker with no offsets to find."""
        if self._backend is None:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _encode_piece(self, text: str, continues: bool) -> list[int]:
        anchor = self._anchor_text if continues else ""
        ids = self.tokenise(anchor + text)
        return ids[ids.index(self._anchor[0]) + 1 :] if anchor else ids


def after(marked: str, start: int, text: str) -> int | None:
    """Where `text` ends in `marked`, if it stands at `start` once marks are ignored."""
    end = start + len(text)
    while (missing := len(text) - len(found := marked[start:end].replace(MARK, ""))) and end < len(marked):
        end += missing
    return end if found == text else None


def common_prefix(first: str, second: str) -> int:
    """How many characters they share at the start. It bisects, so that the comparing is done in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle - 1)
    return low


def _cut_points(tokenizer: Any, control: set[str]) -> re.Pattern[str]:
    """The tokenizers library first splits a text at added tokens, and then encodes each part by itself.
    A token is left out if its match depends on what precedes it, or if it could begin inside another."""
    added = list(tokenizer.added_tokens_decoder.values())
    plain = set()
    if getattr(tokenizer, "is_fast", False) and not any(token.single_word for token in added):
        plain = {t.content for t in added if not (t.lstrip or t.normalized) and len(t.content) > 1} & control
    firsts = {text[0] for text in plain}
    inner = {t.content[at:] for t in added for at in range(1, len(t.content)) if t.content[at] in firsts}
    inner |= {token.content for token in added if token.lstrip}
    safe = [text for text in plain if not any(text.startswith(end) or end.startswith(text) for end in inner)]
    return re.compile("|".join(map(re.escape, sorted(safe))) or "(?!)")


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, overlapping ones included."""
    tails: dict[str, list[str]] = {}
    for token in sorted(tokens):
        if len(token) > 1:
            tails.setdefault(token[0], []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(c)}(?={'|'.join(rest)})" for c, rest in tails.items()) or "(?!)")
