"""The win rule. A reply wins if its one question names the secret and says nothing else about it.

    Well,   is it      a        dog      perhaps?
    lead    frame   article    name      tail

Only the words listed here may stand around the name, so "bigger than a dog" and "a hot dog" do not win.
"""

import re

from treegym_twenty_questions import words

LEAD = r"(?:(?:ok|okay|so|then|well|hm+|um|ah|aha|alright|now|finally|i know|question|q?\d+) )*"
_THING = (
    r"(?:the|your|my) (?:secret |mystery |final |next )?(?:secret|answer|word|noun|thing|object|item|guess"
    r"|question|CATEGORY)(?: (?:that )?(?:you are|youre) thinking (?:of|about)| you have in mind)?"
)
_SUBJECT = rf"(?:it|this|that|he|she|they|these|{_THING})"
_FRAME = (
    rf"(?:(?:i think|i guess|i believe|i bet|maybe|perhaps|final guess|final answer|guess|answer|{_THING}) )?"
    rf"(?:(?:is|are) {_SUBJECT}|(?:could|might|would|can) {_SUBJECT} be|{_SUBJECT} (?:is|are|must be)"
    r"|its|are you|are you thinking (?:of|about)|(?:you are|youre) thinking of|how about|what about"
    rf"|i guess|i think|(?:i will|ill) guess|(?:final )?(?:guess|answer)|{_THING})"
    r"(?: perhaps| maybe| possibly| actually| by any chance| called)?"
)
_ARTICLE = r"(?:(?:an?|the|some) )?(?:pair of )?"
_TAIL = re.compile(r"(?:perhaps|maybe|then|right|by any chance)?")
_MAX_WORDS = 60

_SENTENCE_END = re.compile(
    r"\n|(?<=[?!？])(?![?!？])|(?<=\.)(?<!\b\w\.)(?<!\b[mds][rst]\.)(?<!\bmrs\.)\s", re.I
)
_ASKS = re.compile(r"\W*(?:(?:is|are|does|do|can|could|has|would|might) (?:it|this|they|you)|or)\b", re.I)
_BEFORE_ASKING = re.compile(
    r"[,:;—–] *(?=(?:is|are|does|do|can|could|has|would|might) (?:it|this|they|the|you)\b)", re.I
)
_STATES = re.compile(
    r"\W*(?:it is|it['’]?s|maybe|perhaps|i think|i guess|(?:my )?(?:final )?(?:guess|answer))\b", re.I
)


def question_in(reply: str) -> str | None:
    """The reply's one question. Remarks around it are dropped. None if it has several, or no words."""
    sentences = [part.strip() for part in _SENTENCE_END.split(reply) if re.search(r"[^\W_]", part)]
    questions = [part for part in sentences if part[-1] in "?？" or _ASKS.match(part)]
    questions = questions or [part for part in sentences if _STATES.match(part)]
    if not questions:
        return " ".join(sentences) or None
    if len(questions) > 1:
        return None
    remark, *asked = _BEFORE_ASKING.split(questions[0])  # "Based on the clues, is it a dog?"
    return asked[0] if len(asked) == 1 and not _ASKS.match(remark) else questions[0]


class Secret:
    def __init__(self, name: str, aliases: list[str], category: str) -> None:
        self.name = name
        self.category = category
        self._keys = [words.key(each) for each in (name, *aliases)]
        frame = _FRAME.replace("CATEGORY", re.escape(" ".join(words.split(category))))
        self._framed = re.compile(rf"{LEAD}{frame} {_ARTICLE}")
        self._unframed = re.compile(_ARTICLE)

    def is_won_by(self, reply: str) -> bool:
        # The whole reply goes first, since a name may hold a full stop or a question mark of its own.
        if self._names_it(reply, self._framed, self._unframed):
            return True
        # Among other sentences a name needs its frame, or the last item of a list would win.
        return self._names_it(question_in(reply) or "", self._framed)

    def is_called(self, name: str) -> bool:
        key = words.key(name)
        return any(words.same_noun(key, own) for own in self._keys)

    def _names_it(self, text: str, *openings: re.Pattern[str]) -> bool:
        parts = words.split(text)
        if len(parts) > _MAX_WORDS:
            return False
        ends = [end for end in range(len(parts) + 1)[-4:] if _TAIL.fullmatch(" ".join(parts[end:]))]
        opening = ""
        for start, word in enumerate(parts):
            if any(pattern.fullmatch(opening) for pattern in openings):
                names = ["".join(parts[start:end]) for end in ends if end > start]
                if any(words.same_noun(name, own) for name in names for own in self._keys):
                    return True
            opening += f"{word} "
        return False
