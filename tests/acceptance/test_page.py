"""The page of `resay show --html`, in a real browser."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from resay.cli.servers.install import install
from resay.testing import default_script

MARKUP = '</pre><script>document.title = "ran"</script><img src=x><b id="mine">&amp; é 潮</b>'


@pytest.fixture
async def browser(tmp_path):
    prefix = await install("browser", "firefox", "geckodriver", "gtk3", "alsa-lib", "xorg-libxtst")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)  # so that it reaches none of its services
    env = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib"), "HOME": str(tmp_path)}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), env=env)
    with webdriver.Firefox(options, service) as driver:
        yield driver


async def test_a_miss_is_explained_and_prompts_stay_text(project, browser):
    project.provider.script = default_script
    for day in ("2026-05-04", "2026-05-05"):
        await project.run(f'say({MARKUP!r}), say("On {day}, " + {MARKUP!r} + "x" * 300)')
    assert (await project.resay("show", "--html", "run.html")).code == 0

    browser.get((project.folder / "run.html").as_uri())

    assert browser.title.startswith("resay: ")
    assert browser.find_elements(By.CSS_SELECTOR, "script, img, link, #mine") == []
    hit, miss = browser.find_elements(By.TAG_NAME, "details")
    assert [miss.find_element(By.TAG_NAME, tag).text for tag in ("del", "ins")] == ["04", "05"]
    assert r"--ignore-text '\d{4}-\d\d-\d\d'" in miss.text
    assert hit.text.count(MARKUP) == 1  # in its closed row
    hit.find_element(By.TAG_NAME, "summary").click()
    assert f"You said: {MARKUP}" in hit.text
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    browser.save_screenshot(project.folder / "run.png")
