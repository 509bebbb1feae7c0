"""One JupyterLab and one Chromium for all browser tests, both confined to this machine."""

import os
import shutil

import pytest
from jupyter_driver import Lab, serving

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def missing(reason):
    (pytest.fail if os.environ.get("WORKBENCH_FULL_TESTS") else pytest.skip)(reason)


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        missing("needs chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs playwright, from the dev extra")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_FLAGS, timeout=300_000
        )
        yield launched
        launched.close()


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture
def lab(browser, server, tmp_path):
    """A page of its own. Its last look is kept as page.png, and its kernel is shut down."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 1100}, permissions=["clipboard-read", "clipboard-write"]
    )
    opened = Lab(context.new_page(), server)
    try:
        yield opened
        opened.page.screenshot(path=tmp_path / "page.png")
    finally:
        context.close()
        server.close_sessions()
