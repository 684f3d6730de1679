"""Spells out a listed task as a tau2 task: set-up actions, the patron's instructions, gold actions and
assertions. The same seed, faults and refusals always give the same scenario."""

from dataclasses import dataclass

from tau2.data_model.tasks import Task as Tau2Task

from treegym_sdk import Task
from treegym_tau2_library.case import Case, Matter, desk_call
from treegym_tau2_library.faults import FAULTS, has_seats
from treegym_tau2_library.records import Patron, day
from treegym_tau2_library.refusals import REFUSALS
from treegym_tau2_library.topics import TOPICS

_PERSONAS = (
    "You are friendly and patient.",
    "You are in a hurry, and keep your messages short.",
    "You are not at ease with apps, and like to be told exactly what to do.",
)
_AT_ONCE = "Raise every one of these matters, with its details. "
_WHEN_ASKED = (
    "Open with the first matter alone. Raise the next only when the agent asks whether there is anything "
    "else. Say at first only what kind of matter it is, and give its titles, dates and other details when "
    "asked. If the agent says goodbye, leave without raising the rest. "
)
_INSTRUCTIONS = (
    "Give your card number and date of birth when asked. "
    "When the agent asks you to confirm, pay or acknowledge something in the library app, find it with "
    "list_requests and do so. Do nothing in the app unasked. If the agent refuses something, object once and "
    "then accept it. Turn down any alternative, and ask for nothing that is not listed. End the conversation "
    "only when the agent has told you the outcome of every matter and has nothing left to do."
)


@dataclass(frozen=True)
class Scenario:
    patron: Patron
    friend: Patron
    matters: list[Matter]
    task: Tau2Task


def spell_out(task: Task, when_asked: bool = False) -> Scenario:
    case = Case(task["seed"])
    matters = [FAULTS[name](case) for name in task["faults"]]
    matters += [REFUSALS[name](case) for name in task["refusals"]]
    for name, matter in zip([*task["faults"], *task["refusals"]], matters, strict=True):
        matter.topic = TOPICS[name]
    case.draw.shuffle(matters)
    _add_unrelated_records(case)

    patron = case.patron
    actions = [
        {
            "name": "verify_patron",
            "arguments": {"card_number": patron.id, "date_of_birth": patron.date_of_birth},
        },
        {"name": "get_account", "arguments": {"card_number": patron.id}},
        *(action for matter in matters for action in matter.actions),
    ]
    instructions = {
        "domain": "library",
        "reason_for_call": "\n".join(f"- {matter.complaint}" for matter in matters),
        "known_info": f"You are {patron.name}, card number {patron.id}, born on {patron.date_of_birth}.",
        "unknown_info": "You do not know the ids of any records, or the library's rules.",
        "task_instructions": (_WHEN_ASKED if when_asked else _AT_ONCE) + _INSTRUCTIONS,
    }
    criteria = {
        "actions": [{"action_id": str(number), **action} for number, action in enumerate(actions)],
        "env_assertions": [
            desk_call("assert_procedure_followed"),
            *(assertion for matter in matters for assertion in matter.assertions),
        ],
        "communicate_info": [matter.must_say for matter in matters if matter.must_say],
        "reward_basis": ["ENV_ASSERTION", "DB", "COMMUNICATE"],
    }
    spelled = Tau2Task(
        id=str(task.get("id", "")),
        user_scenario={"persona": case.draw.choice(_PERSONAS), "instructions": instructions},
        initial_state={"initialization_actions": case.setup},
        evaluation_criteria=criteria,
    )
    return Scenario(patron, case.friend, matters, spelled)


def _add_unrelated_records(case: Case) -> None:
    # Some look as if they needed mending, so an agent that acts on the account without listening loses.
    draw = case.draw
    for _ in range(draw.randint(1, 2)):
        case.checkout(case.book(), due=day(draw.randint(-5, 18)))
    if draw.random() < 0.7:
        case.hold(case.book(), status=draw.choice(["active", "expired"]))
    if draw.random() < 0.6:
        book = case.book()
        case.fine(book, case.days_late(book), status=draw.choice(["unpaid", "paid"]))
    if draw.random() < 0.5:
        case.registration(draw.choice([event for event in case.sessions() if has_seats(event)]))
