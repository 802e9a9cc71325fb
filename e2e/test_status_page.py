"""The status page in Chromium, on a `hotseat up` whose models take turns. It needs no cluster."""

import json
import os
import signal

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from e2e.programs import program
from tests.asking import ask_about, rerank
from tests.engine.vision_models import picture, save_vision
from tests.models import write_tiny_model
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder, write_reranker
from tests.processes import run, serving, wait_for

MARKUP = "<img src=x onerror=document.title='run'>"
FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking no-proxy-server
disable-component-update disable-sync disable-dev-shm-usage window-size=1280,900"""


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    tiny = str(write_tiny_model(folder / "tiny", inner=16384))
    models = [
        manifest("ours", "red", model=tiny, sharing={"maxWait": "30s"}),
        manifest("theirs", "blue", model=tiny, sharing={"maxWait": "30s"}),
        manifest("broken", "red", model=f"pvc://claim/{MARKUP}"),
    ]
    arguments = ["up", "-f", write(folder, *models), "--device=cpu:20Mi"]
    with serving(folder, "hotseat", *arguments, HOTSEAT_API_KEY="all\nréd namespaces=red") as up:
        up.wait_until(lambda: "Ready: " in up.log.read_text())
        yield up


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [*FLAGS.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression="each.innerText"):
        """Read in one go, since the page redraws itself."""
        script = f"return [...document.querySelectorAll(arguments[0])].map((each) => {expression})"
        return self.browser.execute_script(script, selector)

    def shows(self, words, selector="body"):
        return wait_for(lambda: words in "".join(self.each(selector)), 60)

    def sign_in(self, key):
        wait_for(self.find("#key").is_displayed, 60)
        self.find("#key").send_keys(key + "\n")

    def choose(self, model):
        Select(self.find("#model")).select_by_value(model)

    def send(self, model, message):
        self.choose(model)
        self.find("#prompt").clear()
        self.find("#prompt").send_keys(message)
        self.find("#send").click()

    def shares(self):
        """Of the bar, as they are drawn."""
        drawn = "[each.title.split(' ')[0], each.offsetWidth / each.parentNode.offsetWidth]"
        return dict(self.each(".booking", drawn))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, up):
    browser.get(up.url)
    yield Page(browser)
    browser.execute_script("sessionStorage.clear()")
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def test_it_tries_each_task_and_users_text_stays_text(browser, tmp_path):
    write_embedder(tmp_path / "embedder")
    write_reranker(tmp_path / "reranker")
    save_vision("qwen3-vl", tmp_path / "vision", tie_word_embeddings=False)
    picture().save(tmp_path / "picture.png")
    models = [manifest(name, model=str(tmp_path / name)) for name in ("embedder", "reranker", "vision")]
    with serving(tmp_path, "hotseat", "up", "-f", write(tmp_path, *models), "--device=cpu:20Mi") as up:
        up.wait_until(lambda: "Ready: " in up.log.read_text())
        browser.get(up.url)
        page = Page(browser)
        page.shows("vision images", "#models")

        page.send("default/embedder", f"{MARKUP}\nanother\n\n{MARKUP}")
        page.shows("32 dimensions", "#timing")
        assert page.each(".result b + span") == [MARKUP, "another", MARKUP]
        assert [cosine == "1.000" for cosine in page.each(".result b")] == [True, False, True]

        documents = [MARKUP, "one", "and two"]
        page.choose("default/reranker")
        page.find("#documents").send_keys("\n".join(documents))
        page.send("default/reranker", "Which?")
        page.shows("The best first", "#timing")
        scores = dict(zip(documents, rerank(up.api, "Which?", documents, model="reranker"), strict=True))
        assert page.each(".result b + span") == sorted(documents, key=scores.get, reverse=True)
        assert not page.find("#image").is_displayed()

        page.choose("default/vision")
        page.find("#image").send_keys(str(tmp_path / "picture.png"))
        page.send("default/vision", "Look.")
        page.shows("tokens in", "#timing")
        seen = page.find("#answer").get_attribute("textContent")
        right, wrong = (ask_about(up.api, [picture(seed=n)], model="vision", tokens=16).text for n in (0, 1))
        assert (seen.startswith(right[:-1]), seen.startswith(wrong[:-1])) == (True, False)
        assert (page.each("img"), browser.title) == ([], "Hotseat")
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def test_it_shows_nothing_without_a_key_and_keeps_one_until_told_to_forget(page):
    page.sign_in("wrong")
    page.shows("That key was refused")
    assert "cpu-0" not in page.browser.page_source
    page.sign_in("all")
    page.shows("cpu-0")
    page.browser.refresh()
    page.shows("blue/theirs")
    page.find("#forget").click()
    page.shows("needs a key")
    assert "cpu-0" not in page.browser.page_source


def test_a_message_takes_the_gpu_and_the_bar_and_the_timeline_follow(page, up):
    page.sign_in("all")
    page.shows("cpu-0")
    for model in ("red/ours", "blue/theirs"):
        page.send(model, "Hello")
        page.shows("tokens in", "#timing")
        assert page.find("#answer").get_attribute("textContent")
        wait_for(lambda model=model: page.shares().get(model, 0) > 0.6, 60)
    (gpu,) = json.loads(up.http("/status", Authorization="Bearer all")[1])["gpus"]
    page.shows(f"turn {gpu['transitions']} ")
    wait_for(lambda: all(page.each(".lane", "each.querySelector('.serving')?.title")), 60)
    assert (len(page.each(".lane")), bool(page.each(".lane .waiting"))) == (2, True)
    fetched = page.browser.execute_script(
        "return performance.getEntriesByType('resource').map((e) => e.name)"
    )
    assert {url.removeprefix(up.url) for url in fetched} == {"/status", "/activity", "/v1/chat/completions"}


def test_a_queue_shows_while_the_holder_keeps_the_gpu(page, up):
    page.sign_in("all")
    page.shows("cpu-0")
    up.http("/v1/completions", {"model": "theirs", "prompt": "a"}, Authorization="Bearer all")
    workers = up.workers
    for worker in workers:
        worker.suspend()
    try:
        page.send("red/ours", "Hello")
        page.shows("1 waiting", "#models")
    finally:
        for worker in workers:
            worker.resume()
    page.shows("tokens in", "#timing")


def test_text_from_a_manifest_or_a_model_stays_text(page):
    page.sign_in("all")
    page.shows(MARKUP, "#models")
    page.send("red/broken", "Hello")
    page.shows(MARKUP, "#timing")
    # A real model says the markup, since its request gets a grammar on the way.
    page.browser.execute_script(
        """const [plain, choice] = [fetch, arguments[0]];
        const guided = (body) => body && JSON.stringify({...JSON.parse(body), guided_choice: [choice]});
        window.fetch = (path, options) => plain(path, {...options, body: guided(options.body)})""",
        MARKUP,
    )
    page.send("red/ours", MARKUP)
    page.shows(MARKUP, "#answer")
    assert (page.each("img"), page.browser.title) == ([], "Hotseat")


def test_a_limited_key_sees_and_may_do_only_its_own(page, up):
    page.sign_in("réd")
    page.shows("red/ours")
    assert page.each("#model option") == ["red/broken", "red/ours"]
    assert (set(page.shares()), "theirs" in page.browser.page_source) == ({"red/ours", "(others)"}, False)
    refused = run("hotseat", "cordon", "cpu-0", "--url", up.url, HOTSEAT_API_KEY="réd")
    assert (refused.returncode, "not limited to namespaces" in refused.stderr) == (1, True)


def test_it_tells_of_a_cordon_and_of_a_gateway_that_has_gone(page, up):
    page.sign_in("all")
    page.shows("1 / 1", "#totals")
    run("hotseat", "cordon", "cpu-0", "--url", up.url, HOTSEAT_API_KEY="all")
    page.shows("cordoned", ".gpu")
    page.find("#filter").send_keys("broken")
    assert page.each("#models td:first-child") == ["red/broken"]
    up.process.send_signal(signal.SIGINT)
    page.shows("no answer", "#link")
