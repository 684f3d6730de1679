"""One short form for the many ways to word a question. The table's wordings go through it too.

    Would you typically find it inside a kitchen?    in kitchen
    Is it used for cutting?  Does it cut?            to cut
    Is it something you can ride?  Is it ridden?     rided

The marks `in`, `have`, `of`, `for`, `to` and `-ed` keep a word's role, so that "Is it used on wood?" is not
"Is it wood?", and "Can you cut it?" is not "Does it cut?".
"""

import functools
import re

from treegym_twenty_questions import words

_AUXILIARY = "is|are|was|were|does|do|did|can|could|would|will|might|must|should|has|have"
_ADVERBS = (
    "usually|typically|commonly|normally|often|mainly|mostly|primarily|generally|also|perhaps|maybe|ever"
    "|relatively|fairly|quite|very|really|actually|easily|comfortably|frequently|predominantly|largely|likely"
    "|sometimes|traditionally|specifically|especially|widely|regularly|physically|rather|pretty|still|always"
    "|entirely|completely|partly|partially|potentially|possibly|probably|currently|directly|originally|best"
)
_PEOPLE = "you|youd|i|we|(?:most |many )?people|humans|someone|(?:a|one|the average|an average) person"
_LEAD = re.compile(
    r"^(?:(?:ok|okay|so|then|well|hm+|um|ah|aha|oh|alright|now|and|but|next|first|great|finally|question|q?\d+"
    r"|(?:can|could|would|will|do) you (?:please )?(?:tell me|say|confirm|know|think|agree)"
    r"|(?:i|id|im) (?:would )?(?:(?:like|want|need) to (?:know|ask)|wonder|wondering|assume|guess|think)"
    r"|tell me|is it (?:true|correct|the case|safe to say|fair to say)|does (?:that|this) mean"
    r"|my (?:\w+ )?question is|if|whether|that(?= it)|,) )+"
)
_TAG = re.compile(
    r"(?: ,)? (?:right|correct|then|or not|yes (?:or )?no|please|by any chance|at all|in (?:any|some) way"
    r"|in general|most of the time|(?:isnt|doesnt|cant) it)$"
)
# Applied in order, to words with one space between them.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(is|are|does|do)nt\b", r"\1"),
        (r"^cant\b", "can"),
        (r"\b(?:man|human) made\b", "manmade"),
        (r"\b(?:cannot|cant|doesnt|dont|unable to)\b", "can not"),
        (r"\b(?:isnt|arent|non|never|neither)\b", "not"),
        (r"\bnor\b", "and not"),
        (r"\b(?:without|lacks?|lacking|(?:has|have|with) no)\b", "not have"),
        (rf"\b(?:{_ADVERBS}|either|both|exactly|at least partly|a lot of|lots of|plenty of) ", ""),
        (rf" (?:{_ADVERBS})$", ""),
        (r"\b(?:they|he|she|its body)\b", "it"),
        (
            r"\b(?:its|the) (?:main |primary )?(?:purpose|function|job|use|colou?r|shape|habitat)\b(?! of)",
            "it",
        ),
        (
            r"^(?:would|do|can|could) (?:you|i|people) (?:consider|call|classify|describe) it(?: as| to be)?",
            "is it",
        ),
        (r"^(?:is|are) there (.+?)(?: (?:in|inside|on) it| inside| there)?$", r"have \1"),
        (
            r"^(?:it (can|does|could)|(?:does|do|did|can|could|would|will|might|must) (?:it|this|that))\b",
            "to",
        ),
        (r"^it (?=\w+s\b)(?!is\b|was\b)", "to "),
        (r"\b(?:that|which)(?:s| is| are| was)\b", "that be"),
        (rf"\b(?:that|which) (?!(?:be|{_PEOPLE})\b)(?:can |could |does |will )?", "that to "),
        (r"\bgo in(?:side|to)?(?: of)? it$|\bgo inside$", "enter it"),
        (r"^(is it|to)( \w+)? inside$", r"\1\2 indoors"),
        (r"\bwhere (.+)", r"that \1 there"),
        (rf"\b({_PEOPLE}) (?:\w+ )?(?:go|come|visit)(?: there| it)? to (\w+.*?)(?: there)?$", r"\1 \2 there"),
        (rf"\b(?:{_PEOPLE}) (?:\w+ )?(?:go|come|visit)(?: there| it)? for (.+?)(?: there)?$", r"for \1"),
        (rf"^(?!.*\b(?:{_PEOPLE})\b)(.* \w+ \w+) (?:there|inside)$", r"\1"),
        (
            rf"\b(?:{_PEOPLE}) (?:can )?(?:put|keep|store) (?:\w+ )?(?<!it )(?<!one )in(?:side)? it",
            "to store",
        ),
        (
            rf"\b(?:{_PEOPLE}) (?:use|need)(?! (?:it|to|this|one|in|on|at|for|when|daily|every\w*)\b) ",
            "have ",
        ),
        (r"\b(?:able to|capable of|known to|ability to)\b", "to"),
        (r"\b(?:spends?|lives?) (?:most|much|all|part|some) of its (?:life|time)\b", "live"),
        (
            r"\b(?:belongs? to|(?:part|member) of) (?:the |a )?(\w+) (?:family|section|group|category)",
            r"be \1",
        ),
        (r"\b(?:type|kind|sort|form|piece|item|article|species|member|variety|example|breed)s? of\b", ""),
        (
            r"\b(?:related to|associated with|connected (?:to|with)|to do with|involves?|suitable for)\b",
            "for",
        ),
        (r"\b(?:known|famous) for (?:its|having)\b", "have"),
        (r"\b(?:known|famous) for being\b", "be"),
        (r"\b(?:covered|equipped|filled|fitted) (?:in|with|by)\b|\b(?:has|have)(?: it)? got\b", "have"),
        (r"\b(?:powered|driven|propelled|fuell?ed) by\b|\bto (?:not )?(?:runs?|rely|relies) on\b", "have"),
        (r"\b(?:out of|up of|consists? of)\b", "of"),
        (r"\b(?:made|built|constructed|prepared) (?:with|using|from)\b", "of"),
        (r"\bto (not )?(?:uses?|needs?|requires?)\b(?! to\b)", r"\1have"),
        (r"\b(?:needs?|has|have) to be\b", "be"),
        (r" in (?:colou?r|shape|size|taste|flavou?r|texture|appearance)\b| (?:shaped|colou?red|sized)\b", ""),
        (
            r" to (?:the touch|work|function|operate|run)(?: it)?$"
            r"| before (?:eating|(?:you|being) eat\w*)\b.*",
            "",
        ),
        (r"\b(?:for|in|to) (?!building$|living room)(\w*[aeiouy]\w*)(?<!th)(?<!cloth)ing\b", r"to \1"),
        (r"\bby (\w+)ing\b", r"\1ed"),
        (
            rf"(?<!\bto )(?<!\bby )(?<!\bfor )(?<!\bthan )(?<!\bof )(?<!keep )(?<!keeps )\b(?:{_PEOPLE})"
            rf" (?:(?:{_AUXILIARY})(?<!have) |(?:have|need|expect) to )*(?!(?:or|and|in|on|at|from)\b)(\w+)",
            r"\1ed",
        ),
    )
]
_SKIPPED = words.split(
    """is are was were does do did can could would will might must should be being been it its this them their
    a an the some any your my ones something thing things stuff item items product one common typical average
    ordinary regular standard normal considered classified regarded described categorized found finded located
    situated kept keeped seen seeed used useed made designed meant intended built served stored placed puted
    expected owned haveed when while as"""
)
# Verbs that add nothing before a mark: "to live in water" is "in water".
_LIGHT_VERBS = words.split("live go travel move operate run work belong come stay exist occur drive")
_LINKING_VERBS = ("be", "look", "feel", "taste", "appear", "seem")
_MARKS = {
    **dict.fromkeys(words.split("in there on at inside within into onto during through along across"), "in"),
    **dict.fromkeys(words.split("have has having contain contains with include includes possess"), "have"),
    **dict.fromkeys(("of", "from"), "of"),
    **{word: word for word in ("for", "to", "by", "that", "and", "or", "not")},
}
_SAME = {
    **dict.fromkeys(("me", "us", "people", "humans", "someone"), "you"),
    **{"worn": "weared", "eaten": "eated", "consumed": "eated", "ridden": "rided", "driven": "drived"},
    **{"held": "holded", "blown": "blowed", "struck": "striked", "shaken": "shaked", "sat": "sited"},
    **{"slept": "sleeped", "bought": "buyed", "drunk": "drinked", "grown": "growed", "hung": "hanged"},
    **{"feet": "foot", "teeth": "tooth", "leaves": "leaf", "color": "colour", "flavor": "flavour"},
    **{"clothes": "clothing", "gray": "grey", "woods": "forest", "goods": "cargo", "sing": "sings"},
}
BOUNDARIES = frozenset(_MARKS.values())


@functools.lru_cache(maxsize=4096)
def plain(text: str, category: str = "") -> str:
    """The question's own words, with its commas, and with `it` for the secret."""
    pieces = (" ".join(words.split(piece)) for piece in re.split(r",(?!\d)", text.replace("/", " or ")))
    text = _TAG.sub("", _LEAD.sub("", " , ".join(filter(None, pieces))))
    kinds = "|".join(["secret", "answer", *words.KINDS, *map(re.escape, words.split(category)[-1:])])
    subject = (
        rf"(?:(?:the|this|your) (?:secret |mystery |musical )?(?:{kinds})|what)(?: in question| (?:that )?"
        r"(?:youre|you are|you) (?:thinking (?:of|about)|have in mind|chose|picked))?(?= )"
    )
    return re.sub(rf"^(?:((?:{_AUXILIARY}) )|(?!what)){subject}", r"\1it", text)


@functools.lru_cache(maxsize=4096)
def gist(text: str) -> tuple[str, ...]:
    """`text` is as `plain` returns it."""
    text = text.replace(",", "or" if " or " in text else "and")
    for pattern, replacement in _REWRITES:
        text = " ".join(pattern.sub(replacement, text).split())
    result: list[str] = []
    for word in text.split():
        if result[-1:] == ["to"] and word.removesuffix("s") in _LINKING_VERBS:
            result.pop()
        elif word not in _SKIPPED:
            token = _MARKS.get(word) or stem(_SAME.get(word, word))
            if result[-1:] in (["in"], ["of"]) and _LIGHT_STEMS.intersection(result[-2:-1]):
                del result[-3 if result[-3:-2] == ["to"] else -2 : -1]
            if result[-1:] == [token] or (result[-1:] == ["to"] and opens_phrase(token)):
                result.pop()
            result.append(token)
    return tuple(result)


def opens_phrase(token: str) -> bool:
    return token in BOUNDARIES or token.endswith("ed")


def stem(word: str) -> str:
    """One spelling for `carry` and `carries`, or for `cut` and the `cutt` of `cutting`. An -ed stays."""
    if word.endswith("ed") and len(word) > 4:
        return stem(re.sub("i$", "y", word[:-2])) + "ed"
    word = re.sub(r"(?<=\w\w)ies$", "y", word)
    word = re.sub(r"(?<=\w[^s])s$", "", word)
    word = re.sub(r"(?<=\w\w)e$", "", word)
    return re.sub(r"(\w)\1$", r"\1", word)


_LIGHT_STEMS = frozenset(form for verb in _LIGHT_VERBS for form in (stem(verb), stem(verb) + "ed"))
