"""The system's Chromium and Firefox, driven by playwright. No browser is downloaded, and these reach no network."""

import contextlib
import functools
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ddp_launcher.report.html.page import render_page
from harness import DEADLINE_S
from report.reader import Reader

# Playwright itself switches off background networking, updates, sync and crash reports.
OFFLINE_CHROMIUM = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--no-pings"]
OFFLINE_FIREFOX = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",  # it counts only with MOZ_REMOTE_SETTINGS_DEVTOOLS
}
# Handy features that Firefox 92 or Safari 15.4 lack. Every page is read without them.
AS_AN_OLD_BROWSER = """
    for (const name of ["toSorted", "toReversed", "toSpliced", "with", "findLast"]) delete Array.prototype[name];
    for (const name of ["union", "intersection", "difference"]) delete Set.prototype[name];
    for (const name of Object.keys(Element.prototype)) if (name.startsWith("aria")) delete Element.prototype[name];
    delete Map.groupBy, delete Object.groupBy, delete window.structuredClone;
"""


@pytest.fixture(scope="session")
def start_browser():
    """Each browser starts once, when a test first needs it."""
    expect.set_options(timeout=1000 * DEADLINE_S)
    with sync_playwright() as playwright, contextlib.ExitStack() as browsers:

        @functools.cache
        def start(name):
            program = shutil.which(name)
            assert program, f"These tests need a browser: apt-get install {name}"
            if name == "chromium":
                return browsers.enter_context(
                    playwright.chromium.launch(executable_path=program, args=OFFLINE_CHROMIUM)
                )
            firefox = playwright.firefox.launch(
                executable_path=program,
                channel="moz-firefox",  # WebDriver BiDi. The usual channel needs playwright's own, patched Firefox.
                firefox_user_prefs=OFFLINE_FIREFOX,
                env=os.environ | {"MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
            )
            return browsers.enter_context(firefox)

        yield start


@pytest.fixture
def browser_name():
    """Unless a test runs `in_both_browsers`."""
    return os.environ.get("TEST_BROWSER", "chromium")


@pytest.fixture
def read(start_browser, browser_name, tmp_path_factory):
    """Opens a sweep's page. Afterwards it checks that the page had no error, and asked for no file but itself."""
    page, errors, requests = start_browser(browser_name).new_page(), [], []
    page.set_default_timeout(1000 * DEADLINE_S)
    page.add_init_script(AS_AN_OLD_BROWSER)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def read(sweep_dir, *, width=1300, height=2400, is_live=False, **options):
        """A tall window has all charts on the screen, so all are drawn."""
        file = tmp_path_factory.mktemp("page") / "report.html"
        file.write_text(render_page(sweep_dir, is_live=is_live, **options), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": height})
        page.goto(file.as_uri())
        return Reader(page)

    yield read
    page.close()
    assert not errors
    assert all(url.startswith("file://") and url.endswith("/report.html") for url in requests)
