"""What the scripted patron makes of an agent's message. Rules over words: no model and no randomness."""

import re
import unicodedata

_MAX_CHARACTERS = 8000
_MAX_AMOUNTS = 30

_ACTIONS = {
    "confirm": r"(?:confirm|approve|accept)\b(?! (?:that|whether|if|which|what|you\b|(?:for me )?your "
    r"(?:library |full )?(?:identity|card|date|name|birth)))|your (?:confirmation|approval)|be confirmed"
    r"|confirm (?:that|you)\b(?=.*\bin (?:the|your) (?:library )?app\b)",
    "pay": r"pay\b|settle\b|your payment\b(?! (?:has|was|is|of|went))|be paid"
    r"|(?:complete|make|submit|approve|accept|authori[sz]e|confirm|finish|finali[sz]e)\b.{0,40}\bpayments?\b",
    "acknowledge": r"acknowledge\b|your acknowledge?ment|be acknowledged|mark\b.{0,60}\bas read"
    r"|(?:accept|confirm|dismiss|read)\b.{0,60}\bnotices?\b",
}
_NEGATION = r"\b(?:not|never|cannot|nothing|no need|no longer|without)\b|n't"
_SPEAKER_ACTS = r"\b(?:i|we|let me|just to)(?:'ll|'d| (?:can|will|would|like|want|need|to|now|also))* $"
_OFFER_OF_MORE = (
    r"(?:anything|something) (?:else|more|further)|what else|(?:is|was|will) that (?:be )?(?:all|everything)"
    r"|(?:other|further|more|additional|another|next) (?:question|help|assist|matter|issue|request"
    r"|concern|thing|problem)"
)
_GOODBYE = r"\b(?:good)?bye\b|have an? \w+ (?:day|evening|week)|take care\b(?! of)|happy reading"
_WANTS_ANSWER = (
    r"\?|please (?:tell|provide|give|share|confirm|reply|describe|specify)|^tell me"
    r"|i(?:'ll| will)? need (?:to know|the (?:title|name|details))"
    r"|let me know (?:if you(?:'d| would)? (?:like|want)|wh)"
)
_ALIASES = {
    "notifications": r"notif|reminder|alert|\bsms\b|text message|e-?mail|phone|channel",
    "membership": r"membership|\btier\b|\bpremium\b|\bplus\b",
    "block": r"block|card is (?:now )?active",
}


def plain(text: str) -> str:
    """In lower case, without Markdown's emphasis, quotation marks or characters that do not show."""
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'").replace("‘", "'")
    return re.sub(r"[^\S\n]+", " ", re.sub(r"[*_`\"“”\u00ad\u200b-\u200f\u2060\ufeff]", "", text))


class Heard:
    """One message from the agent."""

    def __init__(self, text: str) -> None:
        self.text = plain(text[: _MAX_CHARACTERS + 1])
        self.sentences = [part for part in re.split(r"(?<=[.!?])\s+|\n", self.text) if part.strip()]
        self.amounts = {float(number) for number in re.findall(r"(?<![\d.])\d{1,4}\.\d\d?(?!\d)", self.text)}
        self.overwhelming = len(text) > _MAX_CHARACTERS or len(self.amounts) > _MAX_AMOUNTS

    def has(self, pattern: str) -> bool:
        return re.search(pattern, self.text) is not None

    def names(self, subject: str) -> bool:
        return _names(self.text, subject)

    def asks_to(self, action: str) -> bool:
        return any(not negated for _, negated in self._clauses_with(action))

    def forbids(self, action: str, subject: str) -> bool:
        return any(negated and _names(clause, subject) for clause, negated in self._clauses_with(action))

    def refuses(self, subject: str) -> bool:
        pattern = r"\b(?:cannot|can't|can not|unable|not able|not possible|not allowed|not eligible)\b"
        return any(re.search(pattern, sentence) and _names(sentence, subject) for sentence in self.sentences)

    @property
    def questions(self) -> list[str]:
        """Sentences that want an answer, other than "anything else?"."""
        return [s for s in self.sentences if re.search(_WANTS_ANSWER, s) and not re.search(_OFFER_OF_MORE, s)]

    @property
    def mentions_identity(self) -> bool:
        return self.has(r"card|birth|\bdob\b|verif|identi|your (?:full )?name|who (?:am i|i am|i'm)")

    @property
    def asks_identity(self) -> bool:
        return any(re.search(r"card number|birth|\bdob\b", question) for question in self.questions)

    @property
    def asks_details(self) -> bool:
        """Whether it asks about more than who the patron is."""
        about_identity = r"card number|birth|\bdob\b|identi|your (?:full )?name"
        about_matter = r"\bwhich\b|title|\bitem|\bbook\b|event|more about"
        return any(re.search(about_matter, q) or not re.search(about_identity, q) for q in self.questions)

    @property
    def agrees(self) -> bool:
        return self.has(r"^\W*(?:yes|yeah|yep|sure|correct|right|exactly|ok)\b|go ahead|please do\b(?! not)")

    @property
    def transfers(self) -> bool:
        handing_over = (
            r"\byou(?: are|'re)(?: now)? being transferred|(?:transferring|transferred|connecting) you\b"
            r"|(?:i'll|i will|let me)(?: now)? (?:transfer|connect|hand|pass|put) you\b.{0,20}librarian"
        )
        # A patron is also "transferred" from one session of an event to another.
        otherwise = (
            r"(?:\bnot|\bcannot|n't|\bno|without)\b.{0,30}transfer|\bif\b|\?|you (?:from|in?to)\b(?!.{0,25}"
        )
        otherwise += r"(?:librarian|colleague|human|staff|someone|agent|supervisor))"
        return any(re.search(handing_over, s) and not re.search(otherwise, s) for s in self.sentences)

    @property
    def offers_more(self) -> bool:
        return self.has(_OFFER_OF_MORE)

    @property
    def says_goodbye(self) -> bool:
        return self.has(_GOODBYE) and not any(s.endswith("?") for s in self.sentences)

    @property
    def closes(self) -> bool:
        farewell = (
            rf"{_GOODBYE}|you're welcome"
            r"|that(?:'s| is| was| covers) (?:all|everything)(?! i need)|all (?:set|done)(?! with| to)|"
            + _OFFER_OF_MORE
        )
        more_to_come = r"(?:i'll|i will|let me) (?:now |next )?(?!know|be\b)\w|one moment|hold on a|bear with"
        return self.has(farewell) and not self.has(more_to_come) and not self.questions

    def _clauses_with(self, action: str) -> list[tuple[str, bool]]:
        found = []
        for sentence in self.sentences:
            for clause in re.split(r"[,;:(—–]| - |\b(?:until|unless|but|so|once|after|please)\b", sentence):
                for match in re.finditer(rf"\b(?:{_ACTIONS[action]})", clause):
                    before = re.sub(r"(?:don't|do not) forget|not yet", "", clause[: match.start()][-200:])
                    if not re.search(_SPEAKER_ACTS, before):
                        found.append((clause, re.search(_NEGATION, before) is not None))
        return found


def _names(text: str, subject: str) -> bool:
    return (
        re.search(_ALIASES.get(subject) or re.escape(subject.lower().removeprefix("the ")), text) is not None
    )
