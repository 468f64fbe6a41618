"""Headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

_QUIET = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]


@contextmanager
def browser():
    driver = shutil.which("chromedriver")
    assert driver, "chromedriver is missing; run scripts/install dev"
    options = webdriver.ChromeOptions()
    flags = ["headless", "no-first-run", "no-proxy-server", "window-size=1440,1100"]
    flags += [f"disable-{name}" for name in _QUIET] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def texts(chromium, selector):
    """Read in one step, since the page may change between two."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return [" ".join(text.split()) for text in chromium.execute_script(script, selector)]
