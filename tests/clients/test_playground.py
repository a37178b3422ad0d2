"""The playground in headless Chromium. Set SCREENSHOTS to a folder to keep pictures of it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror=\"document.title='run'\"> it's true"


@pytest.fixture(params=["light", "dark"])
def page(granite, request):
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own background traffic goes nowhere.
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        page = browser.new_page(color_scheme=request.param, viewport={"width": 1400, "height": 800})
        urls, errors = [], []
        page.on("request", lambda sent: urls.append(sent.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(granite.root)
        expect(page.get_by_role("alert")).to_contain_text("API key is missing")
        page.keyboard.press("Tab")
        page.keyboard.type("s3cret")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_contain_text("granite")
        yield page
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png")
        assert errors == [] and all(url.startswith(granite.root) for url in urls)


def test_the_example_shows_a_conflict(page):
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Finished")
    wanted, rule, outcome = page.locator("#conflicts li").first.locator("dd").all_inner_texts()[1:4]
    assert (wanted, rule.split(":")[0], outcome.split(":")[0]) == ("2500", "maximum", "withdrawn")
    expect(page.locator("#steps .conflict").first).to_contain_text("2500")
    assert json.loads(page.get_by_label("Arguments").input_value()) == {"order": "A17", "amount": 40}


def test_a_forced_call_and_its_trace(page):
    page.get_by_label("on_conflict").select_option("force")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text("Finished: tool_calls")
    assert json.loads(page.get_by_label("Arguments").last.input_value())["amount"] <= 1000
    expect(page.locator("#prompt")).to_contain_text("<|start_of_role|>user<|end_of_role|>Refund")
    expect(page.locator("#overruled")).to_be_visible()
    expect(page.locator("#summary")).to_contain_text("tokens per step")
    assert all(page.locator(f"#steps .{kind}").count() for kind in ("sampled", "forced", "drafted"))


def test_a_failed_call_shows_its_conflict_and_the_schemas_notes(page):
    page.locator("#tools").fill(page.locator("#tools").input_value().replace('"parameters"', '"input_schema"'))
    page.get_by_label("Content").fill("Refund 12345678901234567890123 euros for order A17.")
    page.get_by_label("tool_choice").select_option("required")
    page.get_by_label("on_conflict").select_option("error")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("maximum")
    expect(page.locator("#conflicts dd").nth(1)).to_have_text("12345678901234567890123")
    expect(page.locator("#notes")).to_contain_text("'input_schema' was read as 'parameters'")


def test_a_tool_loop_by_keyboard(page):
    page.get_by_label("Content").fill("Refund 25 euros for order A17.")
    page.get_by_label("tool_choice").select_option("call refund")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_label("Result")).to_be_focused()
    page.keyboard.type("Done. The receipt number is 8841.")
    page.get_by_label("tool_choice").select_option("none")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_label("Content")).to_have_count(2)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    assert "8841" in page.get_by_label("Content").last.input_value()


def test_text_stays_text_and_copied_code_runs(page):
    page.get_by_label("Content").fill(MARKUP)
    page.get_by_label("max_tokens").fill("3")
    page.get_by_label("on_conflict").select_option("force")
    for name, runner in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
        page.get_by_role("button", name=f"Copy as {name}").click()
        code = page.get_by_label("The request as code").input_value()
        run = subprocess.run([*runner, code], capture_output=True, env=os.environ | {"TOOLJIG_API_KEY": "s3cret"})
        assert "s3cret" not in code and b"assistant" in run.stdout
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#prompt")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    page.locator("#tools").fill("[{")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
