"""The report in headless Chromium. A console error, or a request for anything else, fails a test."""

import json
import shutil
import threading

import pytest

from tests.support.needs import need
from tests.support.profiles import coins_env, made_up, profile_of, quick_profile
from treegym.report import write_report
from treegym.report.server import ReportServer
from treegym.system.jsonl import Appender, write_json

pytestmark = pytest.mark.slow

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- \x1b[31m[red]"


@pytest.fixture(scope="module")
def browser():
    need(shutil.which("chromium"), "chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, errors, requests = browser.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    own = (page.url, f"{page.url}data.json")
    page.close()
    assert errors == []
    assert all(url.partition("?")[0] in own for url in requests)


def column(page, number):
    return page.locator(f"#tasks td:nth-child({number})").all_inner_texts()


def test_a_profile_sorts_filters_and_shows_best_beside_worst(page, tmp_path):
    quick_profile(coins_env(tmp_path), "frozenlake", out=tmp_path / "out", limit=6, rollouts=8)
    page.goto((tmp_path / "out" / "report.html").as_uri())
    page.wait_for_selector("svg[aria-label='Success in k tries'] polyline", state="attached")
    assert page.inner_text(".verdict h2") == "Train on it"
    assert "Replay of the policy's win on train-" in page.inner_text("#shortcuts")
    page.click("#tasks th >> text=Mean")
    assert column(page, 2) == ["never", "never", "mixed", "mixed", "always", "always"]
    page.click("#tasks th >> text=Mean")
    assert column(page, 1)[:2] == ["train-2", "train-5"]
    page.select_option("[aria-label='Kind of task']", "mixed")
    page.fill("input", "N-4")
    assert column(page, 1) == ["train-4"]

    page.click("#tasks tbody tr")
    best, worst = page.locator(".pane").all()
    assert all(
        text in best.inner_text() for text in ("Best rollout", "coin 1", 'look {"at": "train coin 4"}')
    )
    assert "Worst rollout" in worst.inner_text() and "coin 0" in worst.inner_text()
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]

    page.click("#environments >> text=frozenlake")
    assert page.inner_text(".verdict h2") == "Too easy"
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_markup_stays_text(page, tmp_path):
    call = {"function": {"name": MARKUP, "arguments": MARKUP}}
    reply = {"role": "assistant", "content": MARKUP, "reasoning_content": MARKUP, "tool_calls": [call]}
    fields = {"messages": [{"role": MARKUP, "content": MARKUP}, reply], "components": {MARKUP: 1.0}}
    failed = made_up(MARKUP, 1, None, failure=MARKUP, failure_detail=MARKUP)
    profile_of([[made_up(MARKUP, 0, 1.0, **fields), failed]], tmp_path, model=MARKUP)
    page.goto(write_report(tmp_path).as_uri())
    assert page.inner_text(".message.assistant > pre") == MARKUP.replace("\x1b", "\\x1b")
    assert page.evaluate("window.ran") is None and page.locator("main img, main script").count() == 0


def test_the_page_says_which_transcripts_it_left_out(page, tmp_path):
    profile_of([[0.0, 1.0]] * 2100, tmp_path)
    page.goto(write_report(tmp_path).as_uri())
    assert "leaves out 200: every rollout of 100 tasks" in page.inner_text("#left-out")
    page.click("text=Next")
    assert column(page, 1)[0] == "12"
    page.fill("input", "2099")
    page.click("#tasks tbody tr")
    assert "episodes.jsonl" in page.inner_text(".transcripts")


def test_a_profile_of_failures_alone(page, tmp_path):
    profile_of([[None, None]], tmp_path)
    page.goto(write_report(tmp_path).as_uri())
    assert page.inner_text(".verdict h2") == "Too many failures"


def test_a_training_page_follows_the_run(page, tmp_path):
    train = {"steps": 2, "warm_start": {"steps": 1}}
    config = {"model": {"name": "m"}, "envs": [{"name": "coins"}], "train": train}
    write_json(tmp_path / "run.json", {"format_version": 1, "kind": "train", "config": config})
    segments = [{"parent": -1, "tokens": 40, "trained": 0, "advantage": None, "text": MARKUP}]
    segments += [
        {"parent": 0, "tokens": 3, "trained": 3, "advantage": sign, "text": "Up"} for sign in (1, -1)
    ]
    with ReportServer(tmp_path) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(server.url)
        assert "no step yet" in page.inner_text("header")
        tree = {"format_version": 1, "step": 3, "raw_tokens": 86, "tree_tokens": 46, "segments": segments}
        write_json(tmp_path / "tree.json", tree)
        (tmp_path / "samples.jsonl").write_text(json.dumps(made_up(0, 0, 1.0).to_record()) + "\n")
        with Appender(tmp_path / "metrics.jsonl") as metrics:
            for step in (1, 2, 3):
                metrics.append(
                    {"step": step, "reward": step / 4, "loss": 0.0, "raw_tokens": 86, "tree_tokens": 46}
                )
        page.wait_for_selector("text=step 3 of 3")
        page.hover(".segment >> nth=0")
        assert "40 tokens" in page.inner_text(".tip") and "</script>" in page.inner_text(".tip")
        assert page.locator("svg[aria-label=Reward] circle").count() == page.locator(".segment").count() == 3
        assert "Reply 0" in page.inner_text(".pane")
        # No request may meet a closed server.
        page.evaluate("() => { window.fetch = () => new Promise(() => {}); }")
        server.shutdown()
