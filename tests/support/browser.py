"""Drives the page in Firefox. With MOEBIUS_SCREENSHOTS set to a folder, each test leaves a picture there."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pytest
from serving import wait_until

BROWSER = Path(__file__).parents[2] / ".env" / "browser"
ENTER, TAB, CONTROL, ESCAPE = "\ue007", "\ue004", "\ue009", "\ue00c"  # as WebDriver spells them

# Runs before the page's own script.
WATCH = """() => {
  const now = Date.now;
  window.skippedMs = 0;
  Date.now = () => now() + skippedMs;
  window.errors = [];
  addEventListener("error", ({ message }) => errors.push(message));
  addEventListener("unhandledrejection", ({ reason }) => errors.push(String(reason)));
}"""


@contextlib.contextmanager
def firefox(home: Path) -> Iterator[Any]:
    webdriver = pytest.importorskip("selenium.webdriver")
    if not BROWSER.exists():
        pytest.skip("needs Firefox, which `scripts/test --full` installs")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(BROWSER / "bin" / "FirefoxApp" / "firefox")
    options.add_argument("--headless")
    options.enable_bidi = True  # for viewports narrower than a window can be
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)  # so that Firefox calls nobody
    env = {
        "HOME": str(home),
        "LD_LIBRARY_PATH": str(BROWSER / "lib"),
        "FONTCONFIG_PATH": str(BROWSER / "etc" / "fonts"),
    }
    service = webdriver.FirefoxService(str(BROWSER / "bin" / "geckodriver"), env=env)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        with webdriver.Firefox(options, service) as driver:
            driver.script.pin(WATCH)
            yield driver


class Page:
    """A tab. Leaving its `with` fails if the page's script has thrown."""

    def __init__(self, driver: Any, name: str) -> None:
        self.driver = driver
        self.name = name

    def __enter__(self) -> Self:
        self._first_tab = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        self.resize(1280, 1080)
        return self

    def __exit__(self, *_: object) -> None:
        if folder := os.environ.get("MOEBIUS_SCREENSHOTS"):
            self.run("scrollTo(0, 0)")
            self.driver.save_full_page_screenshot(f"{folder}/{self.name.replace('/', '_')}.png")
        errors = self.run("return window.errors")
        self.driver.close()
        self.driver.switch_to.window(self._first_tab)
        assert not errors

    def __getitem__(self, selector: str) -> Any:
        return self.driver.find_element("css selector", selector)

    def open(self, url: str, state: str = "serving") -> None:
        self.driver.get(url)
        self.wait_for("#state", state)

    def run(self, script: str, *arguments: object) -> Any:
        return self.driver.execute_script(script, *arguments)

    def resize(self, width: int, height: int) -> None:
        viewport = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)

    def let_pass(self, seconds: float) -> None:
        """Moves the page's wall clock on, as a computer's sleep does."""
        self.run("window.skippedMs += arguments[0]", 1000 * seconds)

    def texts(self, selector: str) -> list[str]:
        """Of those that are shown. In one call, because the page redraws between two."""
        nodes = "[...document.querySelectorAll(arguments[0])].filter((node) => node.checkVisibility())"
        return list(self.run(f"return {nodes}.map((node) => node.textContent)", selector))

    def alerts(self) -> list[str]:
        return [text for text in self.texts("[role=alert], .problem") if text]

    def focused(self) -> str:
        return str(self.run("return document.activeElement.id"))

    def stored(self) -> list[str]:
        return sorted(self.run("return [...Object.values(sessionStorage), ...Object.values(localStorage)]"))

    def wait_for(self, selector: str, text: str = "") -> None:
        wait_until(lambda: any(text in found for found in self.texts(selector)), f"{selector} to show {text!r}")

    def wait_for_no_alert(self) -> None:
        wait_until(lambda: not self.alerts(), "the alerts to go")

    def click(self, selector: str) -> None:
        self.wait_for(f"{selector}:enabled")
        self[selector].click()

    def fill(self, selector: str, text: str) -> None:
        self.wait_for(selector)
        self[selector].clear()
        self[selector].send_keys(text)

    def press(self, key: str) -> None:
        self.driver.switch_to.active_element.send_keys(key)

    def send(self, prompt: str, outcome: str) -> None:
        """Sends a prompt, and waits for the note under its reply."""
        self.fill("#prompt", prompt)
        self.click("#send")
        self.wait_for(".turn:last-child .note", outcome)
