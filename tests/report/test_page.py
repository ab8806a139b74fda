"""The report as its reader meets it, in a real browser."""

import time
from itertools import chain

import pytest

from deepagents_rl.records import Message, ToolCall, Verdict
from deepagents_rl.report.page import write_page
from deepagents_rl.report.watching import LiveReport, serving
from deepagents_rl.runs.events import Finished, Notice
from tests.report import runs
from tests.report.browser import find_chromium, load, open_browser

PHONE = {"width": 375, "height": 700}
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


def on_screen(locator):
    box, size = locator.bounding_box(), locator.page.viewport_size
    return 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] <= size["height"] - box["height"]


def curves(page, title):
    """The steps of each line that a chart draws."""
    return page.locator(f"figure:has(h3:text-is('{title}')) .chart").evaluate("node => node.data.map(line => line.x)")


def test_from_the_answer_to_why_one_episode_failed(page, tmp_path):
    load(page, write_page([runs.learning_run(tmp_path, steps=12)]).as_uri())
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

    page.set_viewport_size(PHONE)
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
    load(page, write_page([runs.write_run(tmp_path / "<i>run", episodes, events)]).as_uri())
    page.click("text=Show them")
    assert page.inner_text("#count") == "1 to 1 of 1"
    page.click("#rows button")
    page.wait_for_selector("#viewer[open]")
    assert page.text_content("#viewer").count(MARKUP) == 12
    for place in (".answer", ".notices", ".time", "#grid", ".legend >> nth=0"):
        assert MARKUP in page.text_content(place)
    assert page.locator("img, [href=x], svg a").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_page_runs_no_script_but_its_own(browser, tmp_path):
    path = write_page([runs.write_run(tmp_path, [])])
    path.write_bytes(path.read_bytes().replace(b"<main>", b"<main><script>window.ran = 1</script>"))
    with browser.new_context() as context:
        load(page := context.new_page(), path.as_uri())
        assert page.inner_text("h1") == "No held-out result yet"
        assert page.evaluate("window.ran") is None


def test_runs_are_overlaid_and_compared(page, tmp_path):
    a = runs.write_run(tmp_path / "a" / "run", runs.held_out(0, 2) + runs.held_out(5, 3))
    b = runs.write_lines(tmp_path / "b" / "run" / "episodes.jsonl", runs.held_out(None, 15)).parent
    page.set_viewport_size(PHONE)
    load(page, write_page([a, b]).as_uri())
    assert page.locator(".legend >> nth=0 >> .legendtext").all_text_contents() == ["a/run", "b/run"]
    assert page.inner_text(".ranking h1") == "b/run is better than a/run, by 60.0 points of tasks resolved"
    assert on_screen(page.locator(".ranking")) and "p < 0.001" in page.inner_text(".ranking")
    page.select_option("#run", label="b/run")
    assert page.inner_text("#count") == "1 to 20 of 20"


def test_a_clear_loss_is_on_a_phones_first_screen(page, tmp_path):
    episodes = runs.held_out(0, 2, split="test") + runs.held_out(5, 12, split="test")
    page.set_viewport_size(PHONE)
    load(page, write_page([runs.write_run(tmp_path, episodes + runs.held_out(0, 15) + runs.held_out(5, 3))]).as_uri())
    assert "a clear loss on the eval tasks" in page.inner_text("h1") and on_screen(page.locator("h1"))
    assert page.inner_text(".contrasts .worse >> nth=0") == "\N{MINUS SIGN}60.0 points"


def test_scores_under_other_rules_are_not_compared_or_joined_and_a_subset_says_so(page, tmp_path):
    shaped, task = {"reward.preset": "shaped", "env.max_turns": 8}, {"reward.preset": "task", "env.max_turns": 8}
    played = {0: shaped, 2: shaped, 4: task, 6: task | {"env.max_turns": 30}}
    parts = {step: {"clamp" if rules is shaped else "likeness": 0.0} for step, rules in played.items()}
    episodes = {step: runs.held_out(step, 3 * step, reward_parts=parts[step]) for step in played}
    subset = {"cannot be graded here": 57}
    events = [runs.evaluated(step, episodes[step], rules, left_out=subset) for step, rules in played.items()]
    load(page, write_page([runs.write_run(tmp_path, chain(*episodes.values()), events)]).as_uri())
    first_screen = page.inner_text(".answer")
    assert "Step 4 against step 0" in first_screen and "Rewards are not compared" in first_screen
    assert page.locator(".figure h3").all_inner_texts() == ["Tasks resolved"]
    assert "cannot be compared, as they were played under different rules: env.max_turns (8 -> 30)" in first_screen
    assert curves(page, "Held-out tasks resolved")[1:] == [[0, 2, 4], [6]]  # after the band of intervals
    assert curves(page, "Held-out reward") == [[0, 2], [4], [6]]
    note = "on 20 of 77 tasks (57 cannot be graded here)"
    assert note in page.inner_text("h1 + .caveats")
    assert [note in remark for remark in page.locator(".remark").all_inner_texts()] == [True] * 4
    page.locator(".chart >> nth=0 >> .point >> nth=1").hover(force=True)
    assert "57 cannot be graded here" in page.locator(".hoverlayer .legend").text_content()


def test_stages_are_marked_and_kept_apart(page, tmp_path):
    run = runs.staged_run(tmp_path, [[0, 0.5]] * 2, [[1] * 4] * 3, [[0] * 4] * 3, stop="max_tokens")
    load(page, write_page([run]).as_uri())
    assert "stage 3 of 3" in page.inner_text(".about")
    cards = [" ".join(text.split()) for text in page.locator(".stages > div").all_inner_texts()]
    assert cards[1:] == [
        "Stage 2 steps 3 to 5 agent on planted.jsonl 12 of 12 episodes resolved, mean reward 1.000",
        "Stage 3 steps 6 to 8 agent on real.jsonl 0 of 12 episodes resolved, mean reward 0.000",
    ]
    assert curves(page, "Training reward") == [[1, 2], [3, 4, 5], [6, 7, 8]]
    assert page.locator(".chart >> nth=0 >> .shape-label-text").all_text_contents() == ["stage 1", "stage 2", "stage 3"]
    assert "stage 3" in page.inner_text(".finding h3") and "already solves" not in page.inner_text("main")
    page.click("#grid-splits >> text=train, stage 2")
    assert page.locator("#grid .cell").count() == page.locator("#grid .cell.resolved").count() == 3
    page.select_option("[name=stage]", "stage 1")
    assert page.inner_text("#count") == "1 to 4 of 4"
    page.click("text=Show them")
    assert page.input_value("[name=stage]") == "stage 3" and page.inner_text("#count") == "1 to 12 of 12"


def test_episodes_on_a_phone(page, tmp_path):
    names = [
        "django__django-11099",
        "scikit-learn__scikit-learn-25500",
        "owner__name.1a2b3c4d.func_pm_op_swap__x9y8z7w6",
    ]
    episodes = [runs.episode(name, float(step == 4), step=step, split="eval") for step in range(12) for name in names]
    cheat = Verdict.failed("x", "").replace(tampering=("it replaced a part of pytest",))
    episodes += [*runs.group(12, [1] * 7), runs.episode("train-12", step=12, split="train", sample=7, verdict=cheat)]
    page.set_viewport_size(PHONE)
    load(page, write_page([runs.write_run(tmp_path, episodes)]).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    for selector in ("#grid td:first-child", "#rows button"):
        assert set(names) <= set(page.locator(selector).all_inner_texts())
        assert page.locator(selector).evaluate_all("nodes => nodes.every(n => n.scrollWidth <= n.clientWidth)")

    page.locator("#rows button").first.click()
    assert page.inner_text(".why").startswith("Its patch was caught cheating")
    assert "replaced a part of pytest" in page.inner_text(".why") and not page.locator(".checkpoints").count()
    page.click("text=Group of 8")
    assert "Try 8" in page.inner_text(".chosen") and on_screen(page.locator(".chosen .why"))
    page.click("text=Close")

    page.locator("#grid .cell").first.click()
    page.click(".checkpoints >> text=step 4")
    page.wait_for_selector(".current:has-text('step 4')")
    assert page.inner_text("#viewer h3") == names[0] and page.inner_text(".why") == "The model resolved the task."
    assert page.locator(".checkpoints .cell").count() == 12


def test_a_watched_page_follows_the_run_and_keeps_the_readers_place(page, tmp_path):
    before = runs.held_out(0, 30, n=60)
    live = LiveReport([runs.write_run(tmp_path, before)], lambda: None)
    with serving(live) as address:
        load(page, address)
        page.select_option("[name=outcome]", "resolved")
        page.click("#next")
        page.fill("[name=task]", "eval")
        page.locator("#next").dispatch_event("click")  # which leaves the focus in the search box
        runs.write_run(tmp_path, before + runs.held_out(5, 55, n=60))
        live.refresh()
        page.wait_for_selector("text=26 to 50 of 85")
        assert page.inner_text("h1").startswith("Better")
        assert page.evaluate("document.activeElement.name") == "task" and on_screen(page.locator("[name=task]"))
        page.close()


def test_a_watched_page_says_live_only_while_it_is(browser, tmp_path):
    def shows(words):
        page.clock.fast_forward(2000)
        page.wait_for_selector(f"#live:text-is('{words}')")

    live = LiveReport([runs.write_run(tmp_path, runs.held_out(0, 2))], lambda: None)
    with browser.new_context() as context:
        (page := context.new_page()).clock.install()
        with serving(live) as address:
            load(page, address)
            shows("live")
            page.clock.set_system_time(time.time() + 3 * 3600)
            shows("no news for 3.0 h")
            page.locator("#rows button").first.click()
            (tmp_path / "run.json").write_text('{"format_version": 99}')
            shows("updating")
            live.refresh()
            shows("out of date")
            assert "format version 99" in page.inner_text("#stale")
            runs.write_run(tmp_path, runs.held_out(0, 2), [Finished(step=0)])
            live.refresh()
            shows("update waiting")
            page.keyboard.press("Escape")
            shows("up to date")
            assert page.is_hidden("#stale")
        shows("disconnected")
