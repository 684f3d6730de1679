"""The win rule. A reply makes one move, and wins if that move names the secret and says nothing else of it.

The move is picked without a look at the secret, so no reply can win for two nouns.
"""

import functools
import re

from treegym_twenty_questions import frames, words

_SENTENCE_END = re.compile(
    r"\n|(?<=[?!？])(?![?!？])|(?<=\.)(?<!\b\w\.)(?<!\.\.)(?<!\b[mds][rst]\.)(?<!\bmrs\.)(?<!\betc\.)\s", re.I
)
_ASK = (
    r"(?:is|are|was|does|do|can|could|has|would|will|might|did)(?:n['’]?t)?"
    r" (?:it|its|this|that|they|there|you|i|people|he|she)\b"
)
_STATE = (
    r"(?:it|that)(?:['’]?s| is| must| has to| can only| would| might| could| sounds| seems)|maybe|perhaps"
    r"|you(?:['’]re| are| must be) thinking|how about|what about"
)
_DECLARE = (
    r"i(?:['’](?:m|ll|d)| am| will| would)?(?: \w+){0,3}? (?:think|guess\w*|believe|say|bet|sure|go\w* with)"
    r"|(?:(?:my|the) )?(?:final |best )?(?:guess|answer)"
)
_ASKS = re.compile(rf"\W*(?:{_ASK}|or\b)", re.I)
_STATES = re.compile(rf"\W*(?:{_STATE})\b", re.I)
_DECLARES = re.compile(rf"\b(?:{_DECLARE})\b", re.I)
_AFTER_REMARK = re.compile(
    rf"(?:[,:;—–]| -| so| then| but)[ *_\"“]*(?:(?:so|but|and|then|now) )?"
    rf"(?=(?:{_ASK}|(?:is|does|can) (?:the|your)|{_STATE}|{_DECLARE})\b)",
    re.I,
)
_REASON = re.compile(
    r"(?<=\w)\W* (?:because|since|given|based on|judging|considering"
    r"|as (?:it|that|they)|which (?:fits|would))\b.*",
    re.I,
)
_NUMBERING = re.compile(
    r"^\W*(?:(?:question|q|turn|guess|round|attempt)\W*\d+(?: ?(?:/|of) ?\d+)?|\d+ ?[.):])(?=\W+\w)", re.I
)
_MARKUP = re.compile(r"</?\w+>")
_PROSE = re.compile(r"\b(?:i|it|its|that|this|you|we|my|they|thanks|clues)\b", re.I)
_MOST_CHARACTERS = 5000
_MOST_SENTENCES = 100


@functools.lru_cache(maxsize=1024)
def move_in(reply: str, category: str) -> str | None:
    """The reply's one question or guess, less the remarks around it. None if it has several, or no words."""
    parts = _SENTENCE_END.split(_MARKUP.sub("\n", reply[-_MOST_CHARACTERS:]))[-_MOST_SENTENCES:]
    parts = [_NUMBERING.sub("", part).strip() for part in parts if re.search(r"[^\W_]", part)]
    sentences = [part for part in parts if not frames.is_empty(part, category)] or parts
    cores = [_core(sentence[-1000:], category) for sentence in sentences]
    claims = [core for core in cores if not re.search(r"\bnot\b|n['’]t\b", core, re.I)]
    pairs = zip(sentences, cores, strict=True)
    moves = (
        [core for whole, core in pairs if whole[-1] in "?？" or _ASKS.match(core)]
        or [core for core in claims if _DECLARES.search(core)]
        or [core for core in claims if _STATES.match(core)]
        or [core for core in cores if not _PROSE.search(core)]
    )
    if not moves:
        return " ".join(sentences) or None
    if len({"".join(next(iter(frames.names_in(move, category)), [move])) for move in moves}) > 1:
        return None
    # A bare name may follow remarks, but not other bare names: that is a list.
    bare = [core for core in cores if len(core.split()) <= 2 and not _PROSE.search(core)]
    return None if len(bare) > 1 and moves[-1] in bare and moves[-1][-1] in "?？" else moves[-1]


def _core(sentence: str, category: str) -> str:
    """ "Since it barks, is it a dog, because..." is "is it a dog". An earlier question is no remark."""
    start = 0
    for cut in _AFTER_REMARK.finditer(sentence):
        remark = sentence[start : cut.start()]
        if _ASKS.match(remark) and not frames.is_empty(remark, category):
            break
        if not frames.is_empty(sentence[cut.end() :], category):
            start = cut.end()
    core = _REASON.sub("", sentence[start:])
    return sentence[start:] if frames.is_empty(core, category) else core


class Secret:
    def __init__(self, name: str, aliases: list[str], category: str) -> None:
        self.name = name
        self.category = category
        self._keys = [words.key(each) for each in (name, *aliases)]

    def is_called(self, name: str) -> bool:
        key = words.key(name)
        return any(words.same_noun(key, own) for own in self._keys)


def winning_names(reply: str, category: str) -> list[str]:
    """The secrets for which this reply would win, the likeliest first."""
    # The whole reply counts too, since a name may hold a full stop or a question mark of its own.
    texts = (move_in(reply, category) or "", reply[:_MOST_CHARACTERS])
    return [" ".join(name) for text in texts for name in frames.names_in(text, category)]
