"""`truetune ui` in headless Chromium."""

import shutil
import urllib.request
from contextlib import contextmanager

import pytest

from tests.commands import TRUETUNE, free_port
from tests.daemons import daemon


@contextmanager
def mlflow_ui(folder, environment=None):
    """Yields a page whose base is the UI of the store under `folder`. It can reach nothing else."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*TRUETUNE, "ui", f"--port={port}"]
    with (
        daemon(command, folder / "ui.log", lambda: urllib.request.urlopen(f"{url}/health"), env=environment),
        sync_playwright() as playwright,
    ):
        only_ours = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_ours])
        page = browser.new_page(base_url=url, viewport={"width": 1400, "height": 900})
        page.set_default_timeout(120_000)
        yield page
