"""The live page in a browser, held against `isn status`."""

from tests.support.browser import texts
from tests.support.processes import eventually

PHONE = {"width": 375, "height": 740, "deviceScaleFactor": 1, "mobile": False}


def check_page(chromium, status):
    """Wait until the page has all the concerns of `status()` and no others, and return them.

    It must also fit a phone's width, and its script must have thrown nothing.
    """

    def agree():
        said[:] = [" ".join(concern["text"].split()) for concern in status()["attention"]]
        shown[:] = texts(chromium, "#attention li")
        return shown == said

    said, shown = [], []
    try:
        eventually(agree, 30)
    finally:
        assert shown == said
    check_fit(chromium)
    return shown


def check_fit(chromium):
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", PHONE)
    width = chromium.execute_script("return document.documentElement.scrollWidth")
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= PHONE["width"]
    assert [each for each in chromium.get_log("browser") if each["source"] != "network"] == []


def tile(chromium, name):
    """Return its words, and "bad", "warn" or nothing."""
    script = "const e = document.getElementById(arguments[0]); return [e.innerText, e.classList[1]]"
    words, level = chromium.execute_script(script, f"{name}-tile")
    return " ".join(words.split()), level or ""


def find(chromium, words, heading):
    """Search by keyboard, and return the text of what opens."""
    box = chromium.find_element("css selector", "#search input")
    box.clear()
    box.send_keys(f"{words}\n")
    eventually(lambda: "".join(texts(chromium, "#detail h2")).startswith(heading))
    return texts(chromium, "#detail")[0]
