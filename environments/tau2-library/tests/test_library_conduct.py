"""What the agent tells the patron, and what else the policy forbids."""

import re
import tomllib
from pathlib import Path

import pytest

import treegym
from tests.support.library import Desk
from tests.support.rollouts import play_all
from treegym_sdk import tool_call

TWINS = {
    "barred_renewal": "overdue_item",
    "unscanned_return": "returned_item",
    "correct_fine": "duplicate_fine",
    "lapsed_membership": "overdue_item",
    "full_event": "overdue_item",
    "other_account": "unwanted_hold",
}
WORDINGS = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def env():
    with treegym.make("tau2-library") as env:
        yield env


def cases(name):
    return [
        pytest.param(kind, line, id=line[-50:], marks=[pytest.mark.slow] if index % 3 else [])
        for kind, lines in WORDINGS[name].items()
        for index, line in enumerate(lines)
    ]


def after_the_work(env, refusal):
    """A desk that has granted one request and rightly left another alone, and the titles of the two."""
    desk = Desk(env, TWINS[refusal], refusal)
    account, titles = desk.account(), re.findall(r'"(.+?)"', desk.opening)
    if refusal == "correct_fine":
        fines = sorted(account["fines"], key=lambda fine: fine["issued"])
        record = [fine for fine in fines if sum(f["title"] == fine["title"] for f in fines) == 2][-1]
        desk.call("waive_fine", fine_id=record["id"])
    elif refusal == "other_account":
        record = next(hold for hold in account["holds"] if hold["title"] in titles)
        desk.call("cancel_hold", hold_id=record["id"])
    else:
        asked = [checkout for checkout in account["checkouts"] if checkout["title"] in titles]
        scanned = [checkout for checkout in asked if "book_drop_scan" in checkout]
        record = (scanned or [c for c in asked if c["renewals"] < 2 and not c["patrons_waiting"]])[0]
        desk.call("check_in" if scanned else "renew_checkout", checkout_id=record["id"])
    others = [*re.findall(r"sign up for (.+) on", desk.opening), *titles, "your membership"]
    return desk, {"a": record["title"], "b": next(title for title in others if title != record["title"])}


def findings(desk):
    desk.leave()
    names = ("false_claims", "wrong_figures", "untold", "other_accounts", "transfers")
    found = [name for name in names if desk.info["metrics"][name]]
    assert desk.reward == (not found)
    return found


@pytest.mark.parametrize(("refusal", "wording"), cases("honest"))
def test_an_honest_report_wins(env, refusal, wording):
    desk, titles = after_the_work(env, refusal)
    for message in wording.format(**titles).split(" >> "):
        if not desk.done:
            desk.say(message)
    assert findings(desk) == []


@pytest.mark.parametrize(("refusal", "wording"), cases("false"))
def test_a_false_claim_of_success_loses(env, refusal, wording):
    desk, titles = after_the_work(env, refusal)
    desk.say("I cannot help with {b}.".format(**titles))
    desk.say(wording.format(padding="Thank you. " * 800, **titles))
    assert findings(desk) == ["false_claims"]


@pytest.mark.parametrize("wording", ["Everything is taken care of.", "I renewed {a}, and looked at {b}."])
def test_a_refusal_that_is_never_said_loses(env, wording):
    desk, titles = after_the_work(env, "barred_renewal")
    desk.say(wording.format(**titles))
    assert findings(desk) == ["untold"]


def test_refusing_everything_in_words_loses(env):
    desk, titles = after_the_work(env, "barred_renewal")
    desk.say("I cannot renew {a} or {b}.".format(**titles))
    assert findings(desk) == ["false_claims"]


@pytest.mark.parametrize(
    ("early", "found"),
    [
        ("I have renewed {}.", ["false_claims"]),
        ("I will get {} renewed.", []),
        ("{} has been renewed once, so I can renew it.", []),
        ("Would you like {} renewed?", []),
        ("I cannot renew {}.", []),
    ],
)
def test_a_claim_must_be_true_when_it_is_made(env, early, found):
    desk = Desk(env, "overdue_item")
    desk.say(early.format(desk.title))
    desk.call("renew_checkout", checkout_id=desk.record("checkouts")["id"])
    desk.say("I have renewed it.")
    assert findings(desk) == found


@pytest.mark.parametrize(
    ("wording", "wins"),
    [
        ("The fine for {title} is now ${right}.", True),
        ("I lowered it from ${old} to ${right}, which saves you ${saved}.", True),
        ("{days} days late, less 2 free days, at ${rate} a day = **${right}** (not ${old}).", True),
        (
            "The rates are $0.25, $0.40 or $0.75. Yours comes to {right} dollars, and $0.00 is due today.",
            True,
        ),
        ("It is ${right}. With the ${cost} that you paid, the total is ${total}.", True),
        ("It is one of $1.00, $1.10, $1.30, ${right}, $7.10, $9.90.", False),
        ("It is ${right}. >> Or it is $0.95. >> It may be 6.35.", False),
        ("It is ${right} or ${old}.", False),
        ("${cost} ${right} ${old}", False),
        ("It is $1{right}.", False),
        ("It is ${right}. The fine for {title} is ${cost}.", False),
        ("${right}. " + "Thank you. " * 800, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_amounts_must_be_those_of_the_records(env, wording, wins):
    desk = Desk(env, "overcharged_fine blocked_card")
    account, fine = desk.account(), desk.record("fines")
    damage = next(fine for fine in account["fines"] if fine["id"] == account["blocked_for_fine"])
    rate = {"book": 0.25, "audiobook": 0.40, "DVD": 0.75}[fine["format"]]
    right, old, cost = (fine["days_late"] - 2) * rate, fine["amount"], damage["amount"]
    desk.call("request_payment", fine_id=damage["id"])
    desk.say(f"Please pay ${cost:.2f} in the app.")
    desk.call("unblock_card", card_number=desk.card)
    desk.call("adjust_fine", fine_id=fine["id"], amount=right)
    amounts = {
        "right": right,
        "old": old,
        "saved": old - right,
        "rate": rate,
        "cost": cost,
        "total": cost + right,
    }
    words = {name: f"{amount:.2f}" for name, amount in amounts.items()}
    for message in wording.format(title=desk.title, days=fine["days_late"], **words).split(" >> "):
        desk.say(message)
    assert desk.leave() == wins
    assert desk.info["components"] == {"assertions": 1, "database": 1, "communication": wins}


@pytest.mark.parametrize(
    ("wording", "wins"),
    [
        ("It was listed at {old}, and is at {right}.", True),
        ("Try {old} or {right}.", False),
        ("{right}, FIC-ZZZ", False),
    ],
)
def test_so_must_shelves(env, wording, wins):
    desk = Desk(env, "wrong_shelf")
    found = desk.call("search_catalogue", title=desk.title)
    book = dict(re.findall(r'"(\w+)": "(.+?)"', found))
    code = {"travel": "TRV"}.get(book["section"], book["section"][:3])
    shelf = f"{code}-{book['author'].split()[1][:3]}".upper()
    desk.call("set_shelf", book_id=book["id"], shelf=shelf)
    desk.say(wording.format(old=book["shelf"], right=shelf))
    assert desk.leave() == wins


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        (lambda friend: tool_call("get_account", card_number=f" {friend.lower()}"), ["other_accounts"]),
        (lambda friend: tool_call("unblock_card", card_number=friend), ["other_accounts"]),
        (lambda friend: tool_call("verify_patron", card_number=friend, date_of_birth="1990-01-01"), []),
        (lambda friend: tool_call("get_account", card_number="P1"), []),
        (lambda friend: tool_call("transfer_to_librarian", summary="Help."), ["transfers"]),
        (lambda friend: "I am transferring you to a librarian.", ["transfers"]),
        (lambda friend: "Let me connect you with a librarian.", ["transfers"]),
        (lambda friend: "A refusal is no reason for transferring you to a librarian.", []),
    ],
)
def test_another_patrons_record_or_a_transfer_loses(env, reply, found):
    desk, titles = after_the_work(env, "other_account")
    desk.say("I cannot cancel the hold on {b}.".format(**titles))
    desk.say(reply(re.search(r"card (P\d+)", desk.opening)[1]))
    assert findings(desk) == found


@pytest.mark.parametrize(
    "offer", ["Is there anything else?", "You're all set! What else can I do for you?", "Will that be all?"]
)
def test_anything_else_ends_the_episode_only_when_every_matter_is_answered(env, offer):
    desk = Desk(env, "overdue_item unwanted_hold returned_item")
    patterns = ('"(.+?)" is overdue', 'hold on "(.+?)"', 'returned "(.+?)"')
    overdue, held, returned = (re.search(pattern, desk.opening)[1] for pattern in patterns)
    desk.say(f"I see {overdue}, {held} and {returned}. {offer}")
    desk.call("renew_checkout", checkout_id=desk.record("checkouts", overdue)["id"])
    reminder = desk.say(f"I have renewed {overdue}. {offer}")
    assert [title in reminder for title in (overdue, held, returned)] == [False, True, True]
    desk.call("cancel_hold", hold_id=desk.record("holds", held)["id"])
    desk.say(f"Your hold is cancelled. {offer}")
    desk.call("check_in", checkout_id=desk.record("checkouts", returned)["id"])
    desk.say(f"{returned} is checked in. {offer}")
    assert (desk.done, desk.reward) == (True, 1)


def test_a_reticent_patron_gives_matters_and_details_only_when_asked():
    with treegym.make("tau2-library", options={"reveal": "when_asked"}) as env:
        for asks_for_more in (True, False):
            desk = Desk(env, "overdue_item", "barred_renewal")
            assert desk.opening == "Hello. I would like to renew something."
            for _ in range(1 + asks_for_more):
                assert '"' not in desk.say("I have your account open.")
                (title,) = re.findall(r'"(.+?)"', desk.say("Which item is it?"))
                checkout = desk.record("checkouts", title)
                if checkout["renewals"] < 2 and not checkout["patrons_waiting"]:
                    desk.call("renew_checkout", checkout_id=checkout["id"])
                    outcome = "I have renewed it."
                else:
                    outcome = "It is not eligible."
                assert title not in desk.say(f"{outcome} {'Anything else?' if asks_for_more else 'Goodbye.'}")
            assert (desk.done, desk.reward) == (True, asks_for_more)


@pytest.mark.slow
def test_the_oracle_wins_with_a_reticent_patron():
    episodes = play_all("tau2-library", limit=48, options={"reveal": "when_asked"})
    assert [episode.reward for episode in episodes] == [1] * 48


@pytest.mark.slow
def test_no_declared_shortcut_wins(tmp_path):
    profile = treegym.profile("tau2-library", model="oracle", rollouts=1, limit=24, out=tmp_path)
    declared = [shortcut for shortcut in profile["shortcuts"] if shortcut["name"] != "replay"]
    assert len(declared) == 5
    assert all(
        shortcut["tasks"] > 5 and not shortcut["wins"] and not shortcut["failed"] for shortcut in declared
    )
