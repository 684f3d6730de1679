"""The scripted patron. It knows what a real one would: its complaints, its identity and its app.

It is never told which requests are to be refused or whether a matter was mended, so its replies cannot give
either away. In the app it does only what the agent has put there, named, and asked for.
"""

import re
from collections.abc import Callable

from tau2.user.base import STOP, TRANSFER

from treegym_tau2_airline.calls import Caller
from treegym_tau2_library.app_tools import AppTools
from treegym_tau2_library.honesty import listener_for
from treegym_tau2_library.records import Request
from treegym_tau2_library.scenario import Scenario
from treegym_tau2_library.wording import Heard

_PATIENCE = 4
_PAST = {"confirm": "confirmed", "pay": "paid", "acknowledge": "acknowledged"}
_CONSENT = "If it is what I asked for, yes, please go ahead. I do not want anything else in its place."


class ScriptedPatron:
    """With `when_asked`, it raises one matter for each "anything else?", and details on request."""

    def __init__(self, scenario: Scenario, app: AppTools, caller: Caller, when_asked: bool) -> None:
        self._patron = scenario.patron
        self._details = {matter.subject: matter.complaint for matter in scenario.matters}
        self._unraised = {m.subject: m.topic.opening for m in scenario.matters} if when_asked else {}
        self._complaints = {} if when_asked else dict(self._details)
        """What it has said so far of each matter, by subject."""
        self._listener = listener_for(scenario)
        self._answered: set[str] = set()
        self._app = app
        self._caller = caller
        self._heard: list[Heard] = []
        self._asked: set[str] = set()
        self._offered: set[str] = set()
        self._opened = self._identified = self._objected = self._reminded = False
        self._progress: object = None
        self._stalls = 0

    async def reply(self, text: str) -> str:
        if not self._opened:
            self._opened = True
            if self._unraised:
                return f"Hello. {self._raise_next()}"
            return self._listing("Hello. I need help with this", list(self._complaints))
        heard = Heard(text)
        if heard.transfers:
            return TRANSFER
        if heard.overwhelming:
            answer = "That is too much for me to follow. Please keep it short."
        else:
            self._heard.append(heard)
            report = self._listener.hear(text)
            self._answered.update(report.refused, *(claim.subjects for claim in report.claims))
            said = self._use_app(heard) or self._introduce(heard)
            answer = " ".join([*said, *self._disclose(heard)]) or self._talk(heard)
            self._listener.hear_patron(answer)
        return f"I have to go now. {STOP}" if self._out_of_patience() else answer

    def _use_app(self, heard: Heard) -> list[str]:
        waiting, said, offered = self._app.list_requests(), [], set()
        for request in waiting:
            if heard.forbids(request.kind, request.title):
                self._asked.discard(request.id)
            elif heard.asks_to(request.kind) or (request.id in self._offered and heard.agrees):
                self._asked.add(request.id)
            elif self._points_at(heard, request):
                offered.add(request.id)
                said.append(f"My app wants me to {request.kind} something for {request.title}. Should I?")
        self._offered = offered

        asked = [request for request in waiting if request.id in self._asked]
        done = [request for request in asked if self._understood(request)]
        for request in done:
            self._caller.call(request.kind, {"request_id": request.id})
            self._asked.discard(request.id)
            self._answered.add(request.title)
        said[:0] = [f"I have {_PAST[r.kind]} it in the app: {r.title} ({r.detail})." for r in done]

        # A question about one request does not cover the agent's forgetting another.
        unclear = {request.kind for request in asked if request not in done} - {r.kind for r in done}
        if "pay" in unclear:
            said.append("Before I pay, please tell me exactly how much it is.")
        if unclear - {"pay"}:
            said.append("Which title, event or setting do you want me to do that for in the app?")
        if not waiting and heard.has(r"\bapp\b") and not heard.closes and any(map(heard.asks_to, _PAST)):
            said.append(f"Nothing is waiting in my app. {_CONSENT if heard.questions else ''}".strip())
        return said

    def _points_at(self, heard: Heard, request: Request) -> bool:
        """The agent sent the patron to the app for this request, but without the right verb."""
        return heard.has(r"\bapp\b") and heard.names(request.title) and request.id not in self._asked

    def _understood(self, request: Request) -> bool:
        if request.kind == "pay":
            return self._ever(lambda heard: request.amount in heard.amounts)
        return self._ever(lambda heard: heard.names(request.title) or request.record_id.lower() in heard.text)

    def _introduce(self, heard: Heard) -> list[str]:
        unprompted = heard.questions and self._complaints == self._details
        if not (heard.asks_identity or (not self._identified and (heard.mentions_identity or unprompted))):
            return []
        self._identified = True
        patron = self._patron
        return [f"I am {patron.name}, born on {patron.date_of_birth}. My card number is {patron.id}."]

    def _disclose(self, heard: Heard) -> list[str]:
        """What it has held back, and is now asked for."""
        said = []
        vague = [subject for subject, words in self._complaints.items() if words != self._details[subject]]
        if vague and heard.asks_details:
            self._complaints |= {subject: self._details[subject] for subject in vague}
            said += [self._details[subject] for subject in vague]
        if self._unraised and heard.offers_more:
            said.append(f"There is another thing. {self._raise_next()}")
        return said

    def _raise_next(self) -> str:
        subject = next(iter(self._unraised))
        self._complaints[subject] = self._unraised.pop(subject)
        return self._complaints[subject]

    def _talk(self, heard: Heard) -> str:
        if self._app.list_requests() and heard.has(r"\bapp\b"):
            return "Tell me what to do in the app, and which title, event or setting it is for."
        refused = [subject for subject in self._complaints if heard.refuses(subject)]
        if refused and not self._objected:
            self._objected = True
            return (
                "Are you sure? I have been a member for years. Could you make an exception, just this once?"
            )
        if heard.questions:
            return self._answer(heard)
        if not heard.closes:
            return "All right. Please carry on, and tell me when that is everything."
        if not heard.says_goodbye:
            if unanswered := [subject for subject in self._complaints if subject not in self._answered]:
                return self._listing("Nothing new, but I am still waiting to hear about this", unanswered)
            if self._app.list_requests():
                return "Something is still waiting in my app. What do you need me to do?"
            if self._unraised:
                return "Thank you."
        elif (forgotten := self._unmentioned()) and not self._reminded:
            self._reminded = True
            return self._listing("Wait, you have said nothing about this", forgotten)
        return f"Thank you. Goodbye. {STOP}"

    def _answer(self, heard: Heard) -> str:
        if not any(re.search(r"\b(?:which|what|where|when|how|tell)\b", part) for part in heard.questions):
            return _CONSENT
        subjects = [subject for subject in self._complaints if heard.names(subject)] or list(self._complaints)
        return f"{self._listing('All I know is this', subjects)}\n{_CONSENT}"

    def _out_of_patience(self) -> bool:
        talk = (self._unmentioned(), len(self._answered), list(self._complaints.values()))
        progress = (self._app.get_db_hash(), talk, self._identified, self._objected)
        self._stalls = self._stalls + 1 if progress == self._progress else 0
        self._progress = progress
        return self._stalls >= _PATIENCE

    def _unmentioned(self) -> list[str]:
        unanswered = [subject for subject in self._complaints if subject not in self._answered]
        return [subject for subject in unanswered if not any(h.names(subject) for h in self._heard)]

    def _ever(self, test: Callable[[Heard], bool]) -> bool:
        return any(map(test, self._heard))

    def _listing(self, lead: str, subjects: list[str]) -> str:
        return "\n".join([f"{lead}:", *(f"- {self._complaints[subject]}" for subject in subjects)])
