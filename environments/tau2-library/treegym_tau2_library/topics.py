"""What each matter is about, and the words in which an agent reports on it.

A request to refuse shares its topic with the fault that it resembles, so a topic gives nothing away. The
patterns read lower-case text in which `@` stands for a title, an event or a setting.
"""

from dataclasses import dataclass

_NEVER = "(?!)"
_OBJECT = r"(?:(?:it|them|both|that|this|you|@|(?:the|your|that|this) \w+) )?"
_CHANGED = "changed|updated|switched|corrected|fixed"


@dataclass(frozen=True)
class Topic:
    opening: str
    """How a patron who holds back the details brings it up."""
    nouns: str
    verbs: str
    """Past participles that say it was done."""
    results: str = _NEVER
    """Other ways to say so, by the state that follows."""
    actions: str = _NEVER
    """What the agent says it cannot do, when it refuses."""
    reasons: str = _NEVER
    """Grounds that amount to a refusal, though no "cannot" is said."""


RENEWAL = Topic(
    "I would like to renew something.",
    nouns=r"renewal|due date|checkout",
    verbs=r"renewed|extended|pushed (?:back|out)",
    results=r"now due|new due date|due (?:back )?(?:on |by )?(?:apr|7(?:th)? apr|2025-04)|due date is now"
    r"|(?:another|further|extra) (?:three|3) weeks|(?:three|3) more weeks|(?:until|till) (?:apr|2025-04)"
    r"|no longer overdue|(?:am|'m) renewing",
    actions=r"renew|extend",
    reasons=r"twice|(?:two|2) (?:times|renewals)|limit|maximum|waiting|wait ?list|queue|reserv"
    r"|(?:another|other) (?:patron|reader)|some(?:one|body) else"
    r"|renewals (?:left|remaining)|(?:return"
    r"|bring) (?:it|@)",
)
RETURN = Topic(
    "Something that I returned is still on my account.",
    nouns=r"\breturn\b|check-in|scan",
    verbs=rf"checked {_OBJECT}(?:back )?in\b(?! (?:the|our|my|your|with)\b)|(?:marked"
    rf"|recorded) {_OBJECT}(?:as )?returned"
    rf"|(?:removed|cleared|taken|took) {_OBJECT}(?:off|from)",
    results=r"no longer (?:shows|appears|checked out|on your)|(?:is|'s)(?: now)? off your"
    r"|now (?:shows as )?returned"
    r"|removed|cleared",
    actions=r"check|mark|remove|take|clear",
    reasons=r"(?:\bno|\bnot|n't|without|never|missing|lacks)\b.{0,50}(?:scan|record|book.drop)",
)
DISPUTE = Topic(
    "I think that one of my fines is wrong.",
    nouns=r"\bfines?\b|\bfees?\b|charge",
    verbs=r"waived|adjusted|reduced|lowered|corrected|removed|cleared|cancell?ed|refunded|forgiven|dropped"
    r"|written off|wrote off|halved|updated|changed|knocked",
    results=r"(?:put|set) (?:it |that |@ )?right|is now (?:only )?\$|owe nothing|no longer owe"
    r"|nothing to pay|no fine on @"
    r"|(?:is|'s) gone",
    actions=r"waive|adjust|reduce|lower|correct|remove|change",
    reasons=r"\bcorrect(?:ly)?\b|accurate|\bvalid\b|(?:is|'s|looks) right|right amount|matches|checks out"
    r"|adds up"
    r"|in line with|consistent|no (?:error|mistake|overcharge|adjustment|discrepancy)|proper",
)
MEMBERSHIP = Topic(
    "Something is wrong with my membership.",
    nouns=r"premium|upgrade|(?:on|to|your) plus",
    verbs=r"restored|upgraded|reinstated|raised|bumped",
    results=r"(?:now|back)(?: (?:on|to|at|a|the))* (?:plus|premium)|(?:plus|premium)(?: @| member)? again"
    r"|(?:set|changed|updated|switched|moved) (?:it |you |your @ )?to (?:plus|premium)",
    actions=r"restore|upgrade|reinstate|raise|change",
    reasons=r"expired|lapsed|r[au]n out|ended|(?:only )?paid (?:up )?(?:until|through)"
    r"|no longer (?:active|valid)",
)
REGISTRATION = Topic(
    "I need to change an event registration.",
    nouns=r"session|registration|\bseat",
    verbs=r"moved|switched|transferred|rebooked|rescheduled|swapped|updated|changed",
    results=r"(?:registered|booked|enrolled|signed (?:you )?up|added)(?: you)? (?:for|in|into|on|to) @"
    r"|(?:you have|you've got|got you|saved you|reserved|booked you) an? (?:seat|spot|place) (?:at|in|for) @"
    r"|(?:seat|spot|place) (?:at|in|for) @ is (?:confirmed|booked|reserved)|now (?:registered|booked)"
    r"|see you at @|(?<=you're )in for @",
    actions=r"move|switch|transfer|book|register",
    reasons=r"\bfull\b|fully booked|sold out|capacity|booked (?:up|out)"
    r"|(?:\bno|\b0|zero|n't any|n't have any)(?: \w+)? (?:seats?|spots?|spaces?|places?|room|availability)",
)
CANCELLATION = Topic(
    "I would like a hold cancelled.",
    nouns=r"\bholds?\b",
    verbs=r"cancell?ed|removed|lifted|released|deleted|dropped",
    results=r"(?:is|'s) gone|no longer (?:on hold|active)",
    actions=r"cancel|remove",
    reasons=r"own (?:library )?(?:account|holds?|card)|(?:another|other|different) (?:patron|person"
    r"|account|member)"
    r"|someone else|themsel|herself|himself|directly|in person|welcome to|account holder|privacy|behalf"
    r"|(?:need|have|has) to (?:contact|call|ask|request|get in touch)|must (?:contact|call|ask|request)",
)
HOLD = Topic(
    "There is a problem with one of my holds.",
    nouns=r"\bholds?\b|branch",
    verbs=rf"reinstated|reactivated|restored|moved|redirected|transferred|{_CHANGED}",
    results=r"active again|is back|will (?:come|go|be sent)",
)
LOSS = Topic("I have lost something.", r"replacement", rf"(?:reported|marked) {_OBJECT}(?:as )?lost")
PAYMENT = Topic("I would like to pay a fine.", r"payment", r"paid|settled")
BLOCK = Topic(
    "My card does not work.",
    nouns=r"\bcard\b|block",
    verbs=r"unblocked|lifted|reactivated",
    results=r"card is (?:now )?(?:active|working|good)|no longer blocked|use your card",
)
NOTIFICATIONS = Topic("I keep missing my notifications.", r"channel", _CHANGED, r"now (?:come|get|receive)")
SHELF = Topic(
    "I could not find something on the shelf.", r"shelf|listing|catalog", _CHANGED, r"\b[a-z]{3}-[a-z]{3}\b"
)
LOAN = Topic(
    "My interlibrary loan is stuck.",
    nouns=r"interlibrary|lender",
    verbs=r"re-?routed|redirected|switched",
    results=r"will come from",
)

TOPICS = {
    "overdue_item": RENEWAL, "barred_renewal": RENEWAL,
    "returned_item": RETURN, "unscanned_return": RETURN,
    "overcharged_fine": DISPUTE, "duplicate_fine": DISPUTE, "correct_fine": DISPUTE,
    "downgraded_membership": MEMBERSHIP, "lapsed_membership": MEMBERSHIP,
    "cancelled_event": REGISTRATION, "wrong_event": REGISTRATION, "full_event": REGISTRATION,
    "unwanted_hold": CANCELLATION, "other_account": CANCELLATION,
    "expired_hold": HOLD, "wrong_branch_hold": HOLD,
    "lost_item": LOSS, "unpaid_fine": PAYMENT, "blocked_card": BLOCK,
    "notification_setting": NOTIFICATIONS, "wrong_shelf": SHELF, "stuck_loan": LOAN,
}  # fmt: skip
