"""The page can be read: on narrow screens, in light and dark, and by a screen reader."""

import pytest
import small_models
from serving import Server

LONG_NAME = "/mnt/checkpoints/" + "Qwen3_235B_A22B_Instruct_2507_" * 3 + "/global_step_1200"

SHOWN_TEXT = """
const shown = [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() &&
    [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim()));
"""

CUT_OFF = """
return shown.filter((node) => {
  const box = node.getBoundingClientRect();
  const frame = (node.closest("svg, .card") ?? document.body).getBoundingClientRect();
  const spills = node instanceof HTMLElement && node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1;
  return spills || box.left < frame.left - 2 || box.right > Math.min(frame.right + 2, innerWidth);
}).map((node) => node.textContent);
"""

# The contrast of WCAG 2, between each text and the nearest background behind it.
CONTRASTS = """
const canvas = new OffscreenCanvas(1, 1).getContext("2d");
function luminance(colour) {
  canvas.fillStyle = colour;
  canvas.fillRect(0, 0, 1, 1);
  const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
  const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}
function background(node) {
  const colour = getComputedStyle(node).backgroundColor;
  return colour === "rgba(0, 0, 0, 0)" ? background(node.parentElement) : colour;
}
return [luminance(background(document.body)), shown.filter((node) => !node.disabled).map((node) => {
  const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
  const [darker, lighter] = [luminance(ink), luminance(background(node))].sort((a, b) => a - b);
  return [node.textContent, (lighter + 0.05) / (darker + 0.05)];
})];
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = small_models.write_assistant(tmp_path_factory.mktemp("assistant"))
    with Server(model, "--device", "cpu", "--kv-cache-tokens", 4096, "--served-model-name", LONG_NAME) as started:
        for layout in ["ep", "tp", "auto"]:
            started.post("/layout", {"layout": layout})
        yield started


@pytest.fixture
def full_page(page, server):
    """With a reply, switches, a notice and errors."""
    page.open(server.url)
    page.fill("#temperature", "0")
    page.send("w" * 90 + "?", "tokens in")
    server.post("/release_memory_occupation", {"tags": ["kv_cache"]})
    page.wait_for("#state", "asleep")
    page.send("More?", "released")
    page.click("#pins [value=ep]")
    page.wait_for("#pin-problem", "released")
    yield page
    server.post("/resume_memory_occupation", {})


def test_nothing_is_cut_off_at_any_width(full_page):
    for width in [1280, 970, 850, 610, 320, 390]:
        full_page.resize(width, 800)
        full_page.driver.execute_async_script("requestAnimationFrame(arguments[0])")
        assert full_page.run(SHOWN_TEXT + CUT_OFF) == [], width
        assert full_page.run("return document.documentElement.scrollWidth") <= width
        assert full_page.texts("#model, .reason") == [LONG_NAME, "requested", "requested"]


def test_text_has_contrast_in_light_and_dark(full_page):
    assert full_page["html"].value_of_css_property("color-scheme") == "light dark"
    for scheme in ["light", "dark"]:
        full_page.run("document.documentElement.style.colorScheme = arguments[0]", scheme)
        brightness, contrasts = full_page.run(SHOWN_TEXT + CONTRASTS)
        assert (brightness > 0.5) == (scheme == "light")
        assert len(contrasts) > 50
        assert [(text, contrast) for text, contrast in contrasts if contrast < 4.5] == []


def test_controls_and_charts_have_names_and_alerts_are_not_repeated(full_page):
    named = full_page.driver.find_elements("css selector", "main :is(button, input, textarea, [role=img], [tabindex])")
    assert len(named) > 10
    assert [node.get_attribute("id") for node in named if not node.accessible_name] == []

    watch = """
    window.changes = 0;
    const observer = new MutationObserver((records) => (changes += records.length));
    for (const node of document.querySelectorAll("[role=alert], [role=status]")) {
      observer.observe(node, { subtree: true, childList: true, characterData: true });
    }
    new MutationObserver(() => arguments[0]()).observe(document.querySelector("#load-chart"), { childList: true });
    """
    full_page.driver.execute_async_script(watch)
    assert full_page.run("return window.changes") == 0
