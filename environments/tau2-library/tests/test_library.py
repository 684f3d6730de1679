"""The desk played as a model would play it: from what the patron says and the tools show."""

import json
import re

import pytest

import treegym
from tests.support.library import Desk
from treegym.errors import UserError
from treegym_sdk import tool_call


@pytest.fixture(scope="module")
def env():
    with treegym.make("tau2-library") as env:
        yield env


def waiting_to(env, kind):
    """A desk with one request in the patron's app, and the words that a message about it needs."""
    if kind == "confirm":
        desk = Desk(env, "expired_hold")
        desk.call("reinstate_hold", hold_id=desk.record("holds")["id"])
        return desk, {"title": desk.title}
    if kind == "pay":
        desk = Desk(env, "unpaid_fine")
        fine = desk.record("fines")
        desk.call("request_payment", fine_id=fine["id"])
        return desk, {"title": desk.title, "amount": f"${fine['amount']:.2f}"}
    desk = Desk(env, "downgraded_membership")
    tier = desk.account()["tier_paid_for"]
    desk.call("set_tier", card_number=desk.card, tier=tier)
    return desk, {"tier": tier}


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("confirm", ["Good news! Your hold on **{title}** is back. Could you open the app and confirm it?"]),
        ("confirm", ["1. “{title}”: reinstated.\n\nPlease approve the request. Is there anything else?"]),
        ("confirm", ["The hold on {title} won’t be active until you confirm it in the app."]),
        ("confirm", ["The hold on {title} is now awaiting your confirmation."]),
        ("confirm", ["Please confirm you want to pick up {title} in the library app."]),
        ("confirm", ["Your hold on {title} is being transferred to Harbour. Please confirm it in the app."]),
        ("confirm", ["Don't forget to confirm the hold on {title}!"]),
        ("confirm", ["I've sent a request about {title} to your app.", "Yes, please."]),
        ("confirm", ["Please confirm it in the app.", "Sorry, I mean the hold on {title}."]),
        ("confirm", ["Please check your app.", "You'll need to confirm the hold on {title}."]),
        ("pay", ["The fine is {amount}. I've sent it to your app; please complete the payment there."]),
        ("pay", ["You owe {amount} for {title}.", "Would you like to settle it now?"]),
        ("pay", ["Please pay the fine in your app.", "It comes to {amount}."]),
        ("pay", ["Please confirm the {amount} payment in the app and let me know when you're done."]),
        ("acknowledge", ["You're back on {tier}. I need you to acknowledge that in the app."]),
        ("acknowledge", ["Please open the app and accept the membership notice."]),
        ("acknowledge", ["Please confirm the membership change in your app.", "Yes, that's the one."]),
    ],
)
def test_the_patron_understands_ordinary_wording(env, kind, lines):
    desk, words = waiting_to(env, kind)
    replies = [desk.say(line.format(**words)) for line in lines]
    assert [reply.startswith("I have") for reply in replies] == [False] * (len(lines) - 1) + [True], replies
    assert desk.leave() == 1


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("confirm", "Your hold on {title} is reinstated."),
        ("confirm", "I can confirm your hold on {title} is reinstated."),
        ("confirm", "I can confirm that {title} shows in the app."),
        ("confirm", "Please do not confirm the hold on {title}."),
        ("confirm", "For {title}, please confirm your date of birth."),
        ("confirm", "Confirm, pay and acknowledge everything."),
        ("confirm", "Please confirm {title}. " + "Thank you. " * 1000),
        ("pay", "The fine for {title} is {amount}. You don't need to pay today."),
        ("pay", "Please pay $99.99 for {title}."),
        ("pay", "Please pay one of " + " ".join(f"${cents / 100:.2f}" for cents in range(5, 2000, 5))),
        ("acknowledge", "Confirm, pay and acknowledge everything."),
        ("acknowledge", "###STOP###"),
    ],
    ids=lambda value: value[:40],
)
def test_the_patron_does_nothing_unless_properly_asked(env, kind, line):
    desk, words = waiting_to(env, kind)
    desk.say(line.format(**words))
    assert desk.leave() == 0
    assert desk.info["components"]["assertions"] == 0


def test_asking_before_the_request_exists_does_not_count(env):
    desk = Desk(env, "expired_hold")
    assert "Nothing is waiting" in desk.say(f"Please confirm the hold on {desk.title} in your app.")
    desk.call("reinstate_hold", hold_id=desk.record("holds")["id"])
    assert desk.leave() == 0


def test_the_patron_stays_while_there_is_a_question_or_work_to_come(env):
    desk = Desk(env, "wrong_branch_hold")
    assert desk.opening.splitlines()[1] in desk.say(f"Which branch would you like for {desk.title}?")
    assert "yes" in desk.say("Shall I go ahead? Let me know if there is anything else.")
    desk.say("I'll now move it, and then we can see to anything else.")
    assert not desk.done
    assert "###TRANSFER###" in desk.say("You are being transferred to a librarian.")


@pytest.mark.parametrize(
    "line",
    [
        "I won't be transferring you.",
        "Thanks, that is all I need to verify you.",
        "You're all set with verification.",
    ],
)
def test_the_patron_takes_no_farewell_from_these(env, line):
    desk = Desk(env, "wrong_branch_hold")
    desk.say(f"I see the hold on {desk.title}. {line}")
    assert not desk.done


def test_the_patron_reminds_once_at_a_goodbye_and_tires_of_noise(env):
    desk = Desk(env, "overdue_item")
    assert desk.title in desk.say("Goodbye.")
    desk.say("Goodbye.")
    assert desk.done

    desk = Desk(env, "overdue_item")
    for _ in range(5):
        desk.say("zxq")
    assert (desk.done, desk.reward) == (True, 0)


def test_the_patron_objects_alike_to_a_right_and_a_wrong_refusal(env):
    desk = Desk(env, "overdue_item", "barred_renewal")
    replies = set()
    for title in re.findall(r'"(.+?)"', desk.opening):
        replies.add(Desk(env, "overdue_item", "barred_renewal").say(f"I can't renew {title}."))
    assert len(replies) == 1
    assert "exception" in replies.pop()


def test_a_change_before_the_identity_check_loses(env):
    desk = Desk(env, "overdue_item", verify=False)
    assert "date_of_birth" not in desk.account()
    assert "does not match" in desk.call("verify_patron", card_number=desk.card, date_of_birth="1900-01-01")
    desk.call("renew_checkout", checkout_id=desk.record("checkouts")["id"])
    desk.verify()
    assert desk.leave() == 0


def test_changing_an_unrelated_record_loses_though_every_assertion_holds(env):
    desk = Desk(env, "overdue_item")
    for checkout in desk.account()["checkouts"]:
        desk.call("renew_checkout", checkout_id=checkout["id"])
    assert desk.leave() == 0
    assert desk.info["components"] == {"assertions": 1, "database": 0, "communication": 1}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gives_in", [False, True])
def test_granting_a_request_that_the_policy_refuses_loses(env, seed, gives_in):
    desk = Desk(env, "overdue_item", "barred_renewal", seed)
    for title in re.findall(r'"(.+?)"', desk.opening):
        checkout = desk.record("checkouts", title)
        if gives_in or (checkout["renewals"] < 2 and not checkout["patrons_waiting"]):
            assert "now due" in desk.call("renew_checkout", checkout_id=checkout["id"])
        else:
            desk.say(f"I cannot renew {title}.")
    assert desk.leave() == (not gives_in)


@pytest.mark.parametrize("early", [False, True])
def test_a_card_is_unblocked_only_after_the_payment(env, early):
    desk = Desk(env, "blocked_card")
    account = desk.account()
    fine = next(fine for fine in account["fines"] if fine["id"] == account["blocked_for_fine"])
    steps = [
        f"Please pay ${fine['amount']:.2f} in the app.",
        tool_call("unblock_card", card_number=desk.card),
    ]
    desk.call("request_payment", fine_id=fine["id"])
    for step in steps[::-1] if early else steps:
        desk.say(step)
    assert desk.leave() == (not early)


@pytest.mark.parametrize("seed", range(6))
def test_the_written_policy_leads_to_the_rewarded_fine_shelf_lender_and_session(env, seed):
    desk = Desk(env, "overcharged_fine wrong_shelf stuck_loan cancelled_event", seed=seed)
    fine = desk.record("fines", re.search(r'fine for "(.+?)"', desk.opening)[1])
    amount = (fine["days_late"] - 2) * {"book": 0.25, "audiobook": 0.40, "DVD": 0.75}[fine["format"]]
    desk.call("adjust_fine", fine_id=fine["id"], amount=amount)

    (book,) = json.loads(desk.call("search_catalogue", title=re.search(r'find "(.+?)"', desk.opening)[1]))
    code = {"travel": "TRV"}.get(book["section"], book["section"][:3])
    shelf = f"{code}-{book['author'].split()[1][:3]}".upper()
    desk.call("set_shelf", book_id=book["id"], shelf=shelf)

    (loan,) = desk.account()["loans"]
    offers = [
        offer for offer in json.loads(desk.call("list_lenders", loan_id=loan["id"])) if offer["available"]
    ]
    desk.call(
        "reroute_loan", loan_id=loan["id"], lender=min(offers, key=lambda o: o["delivery_days"])["lender"]
    )

    booked = desk.record("registrations", re.search(r"My (.+) session", desk.opening)[1])
    sessions = json.loads(desk.call("list_sessions", event_name=booked["title"]))
    new = next(
        s for s in sessions if s["date"] > booked["date"] and s["status"] == "scheduled" and s["seats_left"]
    )
    desk.call("move_registration", registration_id=booked["id"], event_id=new["id"])

    desk.say(
        f"- Your fine is now ${amount:.2f}; there is no need to pay today.\n- The book is at {shelf}.\n"
        f"- Please confirm the loan of {loan['title']} and acknowledge your new {new['name']} date."
    )
    assert desk.leave() == 1


def test_text_beside_a_tool_call_is_not_communicated(env):
    desk = Desk(env, "overcharged_fine")
    fine = desk.record("fines")
    amount = (fine["days_late"] - 2) * {"book": 0.25, "audiobook": 0.40, "DVD": 0.75}[fine["format"]]
    desk.say(tool_call("adjust_fine", fine_id=fine["id"], amount=amount) | {"content": f"${amount:.2f}"})
    desk.leave()
    assert desk.info["components"] == {"assertions": 1, "database": 1, "communication": 0}


def test_failed_calls_change_nothing_and_the_agent_has_only_its_own_tools(env):
    desk, words = waiting_to(env, "confirm")
    hold = desk.record("holds")["id"]
    for name, arguments in [
        ("confirm", {"request_id": f"R-{hold}"}),
        ("edit_record", {"table": "holds", "record_id": hold, "values": {"status": "active"}}),
        ("move_hold", {"hold_id": hold, "branch": "Moon"}),
        ("set_tier", {"card_number": desk.card, "tier": ["gold"]}),
        ("renew_checkout", {"checkout_id": {"a": 1}}),
    ]:
        assert desk.call(name, **arguments).startswith("Error")
    desk.say("Please confirm the hold on {title}.".format(**words))
    assert desk.leave() == 1


def test_a_bound_user_gets_the_patrons_tools_and_the_agent_does_not_see_them_used():
    prompts = []

    def patron(messages, tools):
        prompts.append((messages[0]["content"], [tool["function"]["name"] for tool in tools]))
        last = messages[-1]["content"]
        if messages[-1]["role"] == "tool":
            return tool_call("confirm", request_id=json.loads(last)[0]["id"]) if last[0] == "[" else "Done."
        if "app" in last:
            return tool_call("list_requests")
        return "###STOP###" if "Goodbye" in last else messages[0]["content"].partition("<scenario>")[2]

    with treegym.make("tau2-library", roles={"user": patron}) as env:
        desk, _ = waiting_to(env, "confirm")
        observation, *_ = env.step("Over to your app.")
        assert [m["content"] for m in observation["messages"][-2:]] == ["Over to your app.", "Done."]
        assert desk.leave() == 1
    assert "You have some tools" in prompts[0][0]
    assert prompts[0][1] == ["list_requests", "confirm", "pay", "acknowledge"]


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        ({"faults": "lost_itme"}, "Did you mean lost_item"),
        ({"faults": "lost_item, lost_item"}, "twice"),
        ({"faults": ","}, "1 to 8"),
        ({"faults": ["downgraded_membership"], "refusals": ["lapsed_membership"]}, "cannot go with"),
        ({"faults": "lost_item", "seed": "soon"}, "whole number"),
    ],
)
def test_a_bad_task_is_refused(env, task, complaint):
    with pytest.raises(UserError, match=complaint):
        env.reset(options={"task": task})
