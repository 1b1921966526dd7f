"""A Chromium tab that has no network access."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest


@dataclass
class Tab:
    page: object
    blocked_requests: list = field(default_factory=list)
    """The URLs of the requests that were blocked."""
    errors: list = field(default_factory=list)


@contextmanager
def open_tab(allowed_prefix):
    """Open a tab that may load only URLs that start with `allowed_prefix`.

    The page's content security policy is disabled, because it would hide the requests that the page makes.
    """
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH, so the pages were NOT opened in a browser.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab = Tab(browser.new_page(viewport={"width": 1300, "height": 1000}, bypass_csp=True))

        def block_request(route):
            tab.blocked_requests.append(route.request.url)
            route.abort()

        tab.page.route(lambda url: not url.startswith(allowed_prefix), block_request)
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.set_default_timeout(120_000)
        yield tab
        browser.close()
