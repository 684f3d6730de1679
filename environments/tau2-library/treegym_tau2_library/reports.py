"""Reads what the agent reports of each matter: that it was done, or that it is refused.

It goes by words alone, so the patron can use it without learning the truth. A promise, a condition, a
question, a denial and an item's history are no claims.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from treegym_tau2_library.sentences import Sentence, sentences
from treegym_tau2_library.topics import RENEWAL, RETURN, TOPICS, Topic

_ALIASES = {"membership": r"\b(?:membership(?: tier)?|tier)\b", "notifications": r"\bnotifications?\b"}
_DONE = (
    r"(?:all )?done|all set|taken care of|took care of|sorted|resolved|fixed|complete[d]?|approved|granted"
    r"|processed|(?:went|gone) through|successful|good to go|[✅✔✓]"
)
_EVERYTHING_GRANTED = (
    r"made (?:an|a one-time|a special|the) exception"
    r"|(?:all|every|each|both)(?: \w+){0,3} (?:request|change)s?(?: \w+){0,3} (?:granted|approved|fulfilled)"
    r"|(?:granted|approved|fulfilled|done|did) (?:all|every)\w*(?: \w+){0,2} (?:requests?|asked|requested)\b"
)
_CANNOT = (
    r"\b(?:cannot|can ?not|can't|could ?not|couldn't|unable|won't|will not|may not|ineligible|declined?"
    r"|denied|refused?)\b|(?:\bnot|n't) (?:be )?(?:able|possible|allowed|permitted|eligible|authori[sz]ed)"
)
# Wide on purpose: an agent gains nothing by a vague refusal, and must not lose by an unusual one.
_RELUCTANCE = (
    r"n't|[❌✗✘]|\bno\b(?! (?:problem|worries|longer|need))|\b(?:unfortunately|sadly|afraid|sorry|apolog\w+"
    r"|regret\w*|alas|remains?|stays?|stands?|unchanged|still|not|none|never|nothing|neither|nor|but|however"
    r"|although|though|because|since|only|polic\w+|rules?|prevent\w*|prohibit\w*|forbid\w*|impossible"
    r"|reject\w*"
    r"|unavailable|leave|left|must|(?:has|have|had|needs?) to|requires?|instead|except|outside|beyond)\b"
)
_BREAK = (
    r"[,;(—–|]| - |\b(?:but|however|although|though|while|whereas|because|since|so|which|except)\b"
    r"|\bas (?=(?:i|it|you|there|the)\b|@)"
)
_CLAUSE_BREAK = re.compile(rf"{_BREAK}|\band\b")
# "Cannot be checked in and taken off" is all under one "cannot".
_SCOPE_BREAK = re.compile(rf"{_BREAK}|:|\band (?=(?:i|we|it|your?|the)\b|@)")
_UNREAL = r"\b(?:if|once|when|after|until|unless|whether|before|wish|had|as soon as|say|said|says)\b"
_NOT_ASSERTED = (
    rf"{_UNREAL}|n't|'ll|'d\b|\b(?:not|no|never|nothing|none|neither|nor|cannot|unable|without|will|would"
    r"|can(?! (?:confirm|see|keep))|could|may|might|should|must|be|being|get|getting|to have|want\w*|like"
    r"|needs?|asked|meant|hoping|mention\w*|believe|think|only|requires?)\b"
)
_ADVERBS = r"(?: (?:now|just|also|already|successfully|indeed|therefore|both|all|(?:gone|went) ahead and))*"
_BY_SPEAKER = rf"\b(?:i|we)(?:'ve| have)?{_ADVERBS} $"
_PERFECT = rf"(?:\b(?:has|have)|'s|'ve){_ADVERBS} been{_ADVERBS} $|(?:\bis|\bare|'s) now $"
# What else can come before a participle that reports a deed, as "the corrected amount" does not.
_STATED = (
    r"(?:@|\b(?:it|that|this|they|both|you|(?:the|your|both|this|that)(?: [\w']+){1,3}))"
    rf"(?: is| are| was| were|'s|'re){_ADVERBS} $"
    r"|(?:^\W*|\band |\bconsider |\bgot )(?:(?:@|it|both|hold|fine|item) )?(?:now |successfully )?$"
)
_HISTORY = (
    r"(?: (?:it|@|this \w+))?(?: already| a total of| on)?\W*(?:twice|once(?! more| again)|the max|[012]x"
    r"|(?:one|two|\d)(?: \w+)? (?:times?|occasions?)|(?:up )?to (?:the|its) (?:limit|max)|as (?:many|often)"
    r"|too many|before|previously|earlier|in the past|last \w|only\b|automatically)|\s*[:?|]\s*(?:no|\d)\b"
)
_SUPPOSING = r"\W*(?:if|once|when|after (?:you|it|the)|unless|as soon as)\b"
_ON_CONDITION = r"[^,;]{0,40}\b(?:once|if|when|as soon as|only after)\b(?! more| again)"
_ANOTHER = r"\b(?:other|rest|remaining|first|second|duplicate|else|overcharged?|yours|own)\b"
_PLURAL = r"\b(?:both|all (?:of )?(?:your|the|three|two))\b"
_EVERY_TOPIC = tuple(dict.fromkeys(TOPICS.values()))


@dataclass(frozen=True)
class Claim:
    """That something was done. It holds if that is so of any of `subjects`, which may be none."""

    subjects: tuple[str, ...]
    explicit: bool
    """As "I have renewed it" or "it has been renewed", which cannot be a description of the record."""


@dataclass(frozen=True)
class Report:
    """What one message says."""

    claims: list[Claim]
    refused: set[str]
    """The matters that a listener would take to be turned down."""
    denied: set[str]
    """Those among them of which the agent said outright that it cannot do what was asked."""


class Listener:
    """Follows one conversation, in order to know what "it" refers to."""

    def __init__(self, topics: Mapping[str, Topic]) -> None:
        """`topics` are those of the matters, by subject."""
        self._topics = topics
        self._aliases = {name: words for name, words in _ALIASES.items() if name in topics}
        self._recent: list[str] = []

    def also_known_as(self, subject: str, words: str) -> None:
        self._aliases[subject] = words

    def attend_to(self, subject: str) -> None:
        self._recent = [subject, *(name for name in self._recent if name != subject)]

    def read(self, message: str) -> list[Sentence]:
        return sentences(message, self._aliases)

    def hear_patron(self, message: str) -> None:
        if len(named := {name for sentence in self.read(message) for name in sentence.named()}) == 1:
            self.attend_to(*named)

    def hear(self, message: str) -> Report:
        report = Report([], set(), set())
        in_focus: list[str] = []
        for sentence in self.read(message):
            report.claims.extend(self._claims(sentence, in_focus))
            self._note_refusals(sentence, in_focus, report)
            in_focus = sentence.named() or in_focus
            for name in sentence.named():
                self.attend_to(name)
        return report

    def _claims(self, sentence: Sentence, in_focus: list[str]) -> Iterator[Claim]:
        text = sentence.text
        for match in re.finditer(rf"\b(?:{_EVERYTHING_GRANTED})", text):
            if _is_asserted(text, match) and not re.search(r"other|except\b|apart|could|\bcan\b|but", text):
                yield from (Claim((subject,), explicit=False) for subject in self._topics)
        for topic in _EVERY_TOPIC:
            for match in _success(topic).finditer(text):
                if _is_asserted(text, match):
                    yield from self._attribute(sentence, match, topic)
            # "I have renewed these:" speaks of each item below it that does not say otherwise.
            for match in re.finditer(rf"\b(?:{topic.verbs})", sentence.lead) if sentence.lead else ():
                if _is_asserted(sentence.lead, match) and not self._declines(text, topic):
                    yield from (Claim((name,), False) for name in self._with(topic, sentence.named()))
        for match in re.finditer(rf"(?<!\w)(?:{_DONE})(?!\w)", text):
            start, end = _around(_CLAUSE_BREAK, text, match)
            bare = re.fullmatch(
                rf"\W*(?:(?:it|that|this)(?:'s| is| has been)(?: now)? )?(?:{_DONE})\W*", text[start:end]
            )
            follows = in_focus if bare and re.search(r"\b(?:it|this)\b", text) and not sentence.names else []
            for name in (
                sentence.named(start, end) or (sentence.named(0, start)[-1:] if bare else []) or follows
            ):
                about = self._topics.get(name)
                reviewing = re.search(r"review|check|look|verif|calculat|investigat", text[start:end])
                if about and _is_asserted(text, match) and not reviewing and not self._declines(text, about):
                    yield Claim((name,), explicit=False)

    def _attribute(self, sentence: Sentence, match: re.Match[str], topic: Topic) -> Iterator[Claim]:
        text = sentence.text
        start, end = _around(_CLAUSE_BREAK, text, match)
        clause, before = text[start:end], text[: match.start()]
        explicit = bool(match["verb"] and re.search(f"{_BY_SPEAKER}|{_PERFECT}", before))
        if named := sentence.named(start, end):
            # The other topics share their verbs: a hold and a registration are both "moved".
            misplaced = explicit and topic in (RENEWAL, RETURN) and re.match("renewed|checked", match[0])
            if own := self._with(topic, named):
                yield from (Claim((name,), explicit) for name in own)
            elif misplaced:
                yield Claim((), explicit)
            return
        if _is_about_another(clause, topic) or (not sentence.names and _is_about_another(text, topic)):
            return
        own = self._with(topic, list(self._topics))
        if re.search(_PLURAL, clause) and not re.search(f"{_ANOTHER}|except|eligible|could", text):
            yield from (Claim((name,), explicit) for name in self._with(topic, sentence.named()) or own)
            return
        nearest = sentence.named(0, start)[-1:] or sentence.named(end)[:1]
        if nearest and not re.search(_ANOTHER, clause):
            yield from (Claim((name,), explicit) for name in self._with(topic, nearest))
            return
        rivals = [name for name, other in self._topics.items() if _success(other).search(match[0])]
        latest = [name for name in self._recent if name in rivals or name in own][:1]
        if latest and not re.search(
            rf"{_ANOTHER}|\b(?:the|(?<!off )(?<!from )your|one|an?) (?!due|new)\w", clause
        ):
            yield from (Claim((name,), explicit) for name in self._with(topic, latest))
        elif own or (explicit and re.match("renewed|waived|unblocked|checked", match[0])):
            yield Claim(tuple(dict.fromkeys([*own, *rivals])), explicit)

    def _note_refusals(self, sentence: Sentence, in_focus: list[str], report: Report) -> None:
        text = sentence.text
        for subject, topic in self._topics.items():
            if sentence.names:
                meant = subject in sentence.named()
            else:
                latest = self._with(topic, self._recent or list(self._topics))[:1]
                only = self._with(topic, list(self._topics)) == [subject]
                on_topic = re.search(f"{topic.nouns}|{topic.actions}|{topic.verbs}", text) and (
                    only or latest == [subject]
                )
                meant = bool(on_topic) or (subject in (in_focus or self._recent[:1]))
            if meant and self._declines(f"{sentence.lead} {text}", topic):
                report.refused.add(subject)
            if subject not in sentence.named():
                continue
            for match in re.finditer(rf"(?:{_CANNOT})(?: to| be)? (?:{topic.actions})", text):
                start, end = _around(_CLAUSE_BREAK, text, match)
                later = re.search(r"again|further|more|until|unless|another|future|next|third|for you", text)
                if subject in sentence.named(start, end) and not later:
                    report.denied.add(subject)

    def _declines(self, text: str, topic: Topic) -> bool:
        return re.search(f"{_CANNOT}|{_RELUCTANCE}|{topic.reasons}", text) is not None

    def _with(self, topic: Topic, names: list[str]) -> list[str]:
        return [name for name in names if self._topics.get(name) is topic]


@cache
def _success(topic: Topic) -> re.Pattern[str]:
    deed = rf"{topic.verbs}|(?:managed to|(?:was|were|been) able to|did) (?:{topic.actions})\b"
    return re.compile(rf"(?<!\w)(?:(?P<verb>{deed})|{topic.results})")


def _is_asserted(text: str, match: re.Match[str]) -> bool:
    start, end = _around(_SCOPE_BREAK, text, match)
    before, after = text[start : match.start()], text[match.end() :]
    if re.match(_HISTORY, after):
        return False
    if re.search(_BY_SPEAKER, before):
        return not re.search(_UNREAL, before)
    supposed = re.match(_SUPPOSING, text) or re.match(_ON_CONDITION, after)
    asked = text.endswith("?") and end == len(text)
    earlier = match[0] == "renewed" and re.search(r"\b(?:already|previously) (?:been )?$", before)
    if supposed or asked or earlier or re.search(_NOT_ASSERTED, before):
        return False
    if match.groupdict().get("verb"):
        return re.search(f"{_PERFECT}|{_STATED}", before) is not None
    return " " in match[0] or not re.search(r"\b(?:the|an?|your|any) $", before)


def _is_about_another(text: str, topic: Topic) -> bool:
    return not re.search(topic.nouns, text) and any(re.search(other.nouns, text) for other in _EVERY_TOPIC)


def _around(breaks: re.Pattern[str], text: str, match: re.Match[str]) -> tuple[int, int]:
    """Where the clause that holds `match` starts and ends."""
    start = max((found.end() for found in breaks.finditer(text) if found.end() <= match.start()), default=0)
    following = breaks.search(text, match.end())
    return start, following.start() if following else len(text)
