"""Opens a page in headless Chromium, and holds it to no console error and no request."""

import shutil
from contextlib import contextmanager


@contextmanager
def opened(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, faults = browser.new_context(offline=True, viewport={"width": 1300, "height": 900}).new_page(), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda one: one.url.startswith(("file:", "data:", "blob:")) or faults.append(one.url))
        page.goto(path.absolute().as_uri())
        page.wait_for_function("() => [...document.querySelectorAll('.figure')].every(f => f.querySelector('svg'))")
        yield page
        assert not faults


def column(page, heading, table=0):
    table = page.locator("table").nth(table)
    number = table.locator("th").all_inner_texts().index(heading) + 1
    return table.locator(f"td:nth-child({number})").all_inner_texts()
