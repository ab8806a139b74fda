"""A real headless browser that stays off the network."""

import os
import shutil
from contextlib import contextmanager

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next((path for name in names if name and (path := shutil.which(name))), None)


@contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    if not (path := find_chromium()):
        raise SystemExit("No Chromium was found. Install it, or set CHROMIUM to its path.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


def load(page, address):
    """Open a report, and wait until its charts are drawn."""
    page.set_default_timeout(120_000)
    page.goto(address)
    page.wait_for_selector("body[data-ready]", state="attached")
