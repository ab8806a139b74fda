"""The report as its reader meets it, in a real browser."""

import pytest

from deepagents_rl.records import Message, ToolCall, Verdict
from deepagents_rl.report import write_report
from deepagents_rl.report.page import write_page
from deepagents_rl.report.watching import LiveReport, serving
from deepagents_rl.tracking.events import Finished, Notice
from tests.report import runs
from tests.report.browser import find_chromium, load, open_browser

MARKUP = '</script><!--<script><img src=x onerror="window.ran=1"><a href="x">&amp; {{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright", reason="the browser tests need the playwright package")
    if not find_chromium():
        pytest.skip("the browser tests need Chromium on PATH, or its path in CHROMIUM")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on any script error, blocked resource or request for more than the page."""
    with browser.new_context() as context:
        page, trouble, own = context.new_page(), [], ("file:", "data:", "http://127.0.0.1:")
        page.on("pageerror", trouble.append)
        page.on("console", lambda line: trouble.append(line.text) if line.type == "error" else None)
        page.on("request", lambda request: None if request.url.startswith(own) else trouble.append(request.url))
        yield page
    assert trouble == []


def test_from_the_answer_to_why_one_episode_failed(page, tmp_path):
    load(page, write_report(runs.learning_run(tmp_path, steps=12)).as_uri())
    assert page.inner_text("h1").startswith("Better than the baseline")
    assert page.locator(".chart .main-svg .trace").count() >= page.locator(".chart").count() >= 10
    assert "Writing turns" in page.inner_text(".time")
    assert page.locator("#grid .cell").count() == 16 * 5
    page.click("#grid-splits >> text=test")
    assert page.locator("#grid .cell").count() == 100 * 2
    page.locator("#grid .cell.resolved").first.click()
    assert page.inner_text(".why") == "The model resolved the task."
    page.keyboard.press("Escape")

    assert page.inner_text("#count") == "1 to 25 of 472"
    page.click("#next")
    assert page.inner_text("#count") == "26 to 50 of 472"
    page.select_option("[name=split]", "train")
    page.select_option("[name=step]", "3")
    assert page.inner_text("#count") == "1 to 16 of 16"
    page.select_option("[name=outcome]", "unresolved")
    page.locator("#rows button").first.click()
    page.wait_for_selector("#viewer[open]")
    assert page.inner_text(".why") == "Its patch did not pass the tests."
    assert page.inner_text(".diff .added") == "+    return price * count"
    assert page.inner_text(".diff .removed") == "-    return price + count"
    for words in ("test_shop.py::test_total", "likeness", "Call: edit_file", "Edited shop.py"):
        assert words in page.inner_text("#viewer")
    page.click("text=Group of 8")
    page.wait_for_selector(".group")
    boxes = [column.bounding_box() for column in page.locator(".group > div").all()]
    assert len({box["x"] for box in boxes}) == 8 and len({box["y"] for box in boxes}) == 1
    page.click("text=Close")

    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")


def test_text_from_a_run_stays_text(page, tmp_path):
    fields = {
        "patch": f"{runs.PATCH}+{MARKUP}\udce9",
        "reward_parts": {MARKUP: 0.1, "nan": float("nan")},
        "prompt": (Message(role="user", content=MARKUP),),
        "turns": (runs.turn(ToolCall(name=MARKUP, arguments={MARKUP: MARKUP}), MARKUP),),
        "verdict": Verdict.failed("x", MARKUP).replace(failed_tests=(MARKUP,), tampering=(MARKUP,)),
    }
    episodes = [runs.episode(MARKUP, None, error=MARKUP + "\udce9", step=0, split="eval")]
    episodes += [runs.episode(MARKUP, 0.1, step=1, split="train", **fields)]
    step = runs.step_event(1, episodes, {"reward/other": 0.0}, {MARKUP: 1.0})
    events = [step, Notice(step=1, message=MARKUP), Finished(step=1, status="failed", message=MARKUP)]
    load(page, write_report(runs.write_run(tmp_path / "<i>run", episodes, events)).as_uri())
    page.click("text=Show them")
    assert page.inner_text("#count") == "1 to 1 of 1"
    page.click("#rows button")
    page.wait_for_selector("#viewer[open]")
    assert page.text_content("#viewer").count(MARKUP) == 11
    for place in (".answer", ".notices", ".time", "#grid", ".legend >> nth=0"):
        assert MARKUP in page.text_content(place)
    assert page.locator("img, [href=x], svg a").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_page_runs_no_script_but_its_own(browser, tmp_path):
    path = write_report(runs.write_run(tmp_path, []))
    path.write_bytes(path.read_bytes().replace(b"<main>", b"<main><script>window.ran = 1</script>"))
    with browser.new_context() as context:
        load(page := context.new_page(), path.as_uri())
        assert page.inner_text("h1") == "No held-out result yet"
        assert page.evaluate("window.ran") is None


def test_runs_are_overlaid_and_compared(page, tmp_path):
    a = runs.write_run(tmp_path / "a" / "run", runs.held_out(0, 2) + runs.held_out(5, 3))
    b = runs.write_lines(tmp_path / "b" / "run" / "episodes.jsonl", runs.held_out(None, 15)).parent
    load(page, write_page([a, b]).as_uri())
    assert page.locator(".legend >> nth=0 >> .legendtext").all_text_contents() == ["a/run", "b/run"]
    assert "+60.0" in page.inner_text("#rivals")
    page.select_option("#run", label="b/run")
    assert page.inner_text("#count") == "1 to 20 of 20"


def test_a_watched_page_follows_the_run_and_keeps_its_filters(page, tmp_path):
    live = LiveReport([runs.write_run(tmp_path, runs.held_out(0, 2))], lambda: None)
    with serving(live) as address:
        load(page, address)
        page.select_option("[name=outcome]", "resolved")
        runs.write_run(tmp_path, runs.held_out(0, 2) + runs.held_out(5, 12))
        live.refresh()
        page.wait_for_selector("text=1 to 14 of 14")
        assert page.inner_text("h1").startswith("Better")
        page.close()
