"""The status page in Chromium, on a `hotseat up` whose models take turns. It needs no cluster.

The tests that must hold a request still, or need a cluster's states, have a real gateway and staged replicas.
"""

import asyncio
import json
import os
import re
import signal

import pytest
from aiohttp import web
from anyio.from_thread import start_blocking_portal
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from e2e.programs import program
from tests.asking import ask_about, rerank
from tests.engine.vision_models import picture, save_vision
from tests.models import write_tiny_model
from tests.operator.gateway.fleet import running
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder, write_reranker
from tests.processes import run, serving, wait_for

MARKUP = "<img src=x onerror=document.title='run'>"
GPU = "gke-production-a100-pool-7f3c9d21-x4kq-0"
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


@pytest.mark.parametrize("length", [65_530, 6_000_000], ids=["for the gateway", "for the browser"])
def test_a_key_that_is_too_long_leads_back_to_the_form(page, length):
    wait_for(page.find("#key").is_displayed, 60)
    page.browser.execute_script("document.getElementById('key').value = 'k'.repeat(arguments[0])", length)
    page.find("#sign-in button").click()
    page.shows("long", "#key-note")
    page.sign_in("all")
    page.shows("cpu-0")


def test_it_tells_of_a_cordon_and_of_a_gateway_that_has_gone(page, up):
    page.sign_in("all")
    page.shows("1 / 1", "#totals")
    run("hotseat", "cordon", "cpu-0", "--url", up.url, HOTSEAT_API_KEY="all")
    page.shows("cordoned", ".gpu")
    page.find("#filter").send_keys("broken")
    assert page.each("#models td:first-child") == ["red/broken"]
    up.process.send_signal(signal.SIGINT)
    page.shows("no answer", "#link")


class Stage:
    """A gateway that follows the objects which a test puts, before replicas that say what it tells them."""

    def __init__(self, portal):
        self.warning = None
        self.asked, self._portal, self._lines = [], portal, asyncio.Queue()

    async def answer(self, request):
        self.asked.append(await request.json())
        response = web.StreamResponse()
        await response.prepare(request)
        while line := await self._lines.get():
            await response.write(line.encode())
        return response

    def say(self, text, finish=None):
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
        events = [
            {"choices": [choice]},
            *([{"choices": [], "usage": {"completion_tokens": 256}}] if finish else []),
        ]
        line = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * bool(
            finish
        )
        for each in (
            f"{line}:mark {json.dumps({'tokens': [1], 'last': bool(finish)})}\n\n",
            *[None] * bool(finish),
        ):
            self._portal.call(self._lines.put, each)

    def model(self, name, state="Awake", *, ready=True, reason="Ready", message="", **status):
        """Without a `state`, it has no replica."""
        replica = {"pod": f"{name}-0", "gpus": [GPU], "state": state, "hasServed": state != "Loading"}
        replica |= {"url": f"{self.fleet.replicas_url}/default/{name}", "grantBytes": 2**33}
        condition = {"type": "Ready", "status": str(ready), "reason": reason, "message": message}
        status |= {"replicas": [replica] if state else [], "conditions": [condition]}
        self._portal.call(self.fleet.put, "ModelDeployment", manifest(name) | {"status": status})

    def gpu(self, bookings, **status):
        self._portal.call(lambda: self.fleet.gpu(GPU, bookings, **status))


@pytest.fixture
def stage(browser):
    with start_blocking_portal() as portal:
        stage = Stage(portal)
        with portal.wrap_async_context_manager(
            running(answer=stage.answer, warning=lambda: stage.warning)
        ) as stage.fleet:
            stage.model("chat")
            browser.get(stage.fleet.url)
            stage.page = Page(browser)
            stage.page.shows("chat", "#models")
            yield stage
            browser.get("about:blank")
            stage.say("", "stop")
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def test_a_double_click_on_send_asks_once_and_is_answered(stage):
    page = stage.page
    page.find("#prompt").send_keys("Hello")
    ActionChains(page.browser).click(page.find("#send")).pause(0.1).click().perform()
    stage.say("Hi", "stop")
    page.shows("tokens in", "#timing")
    assert (len(stage.asked), page.each("#answer"), page.each("#ending")) == (1, ["Hi"], [""])


def test_it_says_that_a_request_waits_for_its_turn_only_while_that_is_so(stage):
    stage.model("chat", "Loading")
    stage.page.send("default/chat", "Hello")
    stage.page.shows("Waiting for the model to start", "#timing")
    stage.model("chat", "Asleep")
    stage.page.shows("Waiting for its turn", "#timing")
    stage.model("chat", "Awake")
    stage.page.shows("working on the prompt", "#timing")


def test_focus_stays_on_send_and_comes_back_to_it_from_stop(stage):
    page, browser = stage.page, stage.page.browser
    page.find("#prompt").send_keys("Hello")
    page.find("#send").send_keys(Keys.ENTER)
    stage.say("Hi")
    page.shows("Hi", "#answer")
    assert browser.switch_to.active_element == page.find("#send")
    page.find("#stop").send_keys(Keys.ENTER)
    page.shows("Stopped", "#timing")
    assert browser.switch_to.active_element == page.find("#send")


def test_a_long_answer_scrolls_has_its_models_name_and_says_that_it_was_cut(stage):
    page, below = stage.page, "each.scrollHeight - each.clientHeight - each.scrollTop"
    stage.model("other")
    page.send("default/chat", "Hello")
    stage.say("line\n" * 100 + "middle")
    page.shows("middle", "#answer")
    assert page.each("#answer", f"[each.scrollTop > 0, {below} < 2]") == [[True, True]]
    page.each("#answer", "each.scrollTop = 0")
    stage.say("line\n" * 100, "length")
    page.shows("cut off at its limit of 256 tokens", "#ending")
    assert page.each("#answer", "each.scrollTop") == [0], "a reader who has scrolled up is left there"
    page.shows("other", "#models")
    page.choose("default/other")
    assert page.each("#speaker") == ["chat"]


def test_a_broken_model_is_never_chosen_for_the_user(stage):
    page, broken = stage.page, {"ready": False, "reason": "ModelNotFound"}
    stage.model("broken", None, **broken)
    page.browser.refresh()
    page.shows("ModelNotFound", "#models")
    assert page.each("#model", "each.value") == ["default/chat"]
    stage.model("chat", None, **broken)
    wait_for(lambda: page.each("#model", "each.value") == [""], 60)


def test_a_stale_page_gives_its_time_and_errors_go_when_their_cause_has(stage):
    page = stage.page
    page.browser.set_network_conditions(offline=True, latency=0, throughput=0)
    try:
        page.shows("how things stood at", "#warning")
        assert re.search(r"\d:\d\d:\d\d", page.find("#warning").text)
        page.send("default/chat", "Hello")
        page.shows("connection to the gateway failed", "#timing")
    finally:
        page.browser.delete_network_conditions()
    page.shows("live", "#link")
    assert page.each("#warning, #timing") == ["", ""]

    stage.model("chat", None, ready=False, reason="ModelNotFound", message="no such model")
    page.shows("ModelNotFound", "#models")
    page.send("default/chat", "Hello")
    page.shows("no such model", "#timing")
    stage.model("chat")
    wait_for(lambda: page.each("#timing") == [""], 60)


@pytest.mark.parametrize("width", [390, 1000])
def test_it_shows_each_cause_and_cuts_off_no_name(stage, width):
    page, name = stage.page, "qwen3-coder-30b-a3b-instruct-for-the-support-team"
    cause = "spec.args: --chat-template is neither a template nor a file: /" + "mounted/" * 12
    adapters = [
        {"name": "sql", "state": "Failed", "reason": "AdapterNotFound", "message": "it is not on the hub"}
    ]
    stage.model(name, reason="InvalidArguments", message=cause, rollout="Stuck", adapters=adapters)
    stage.model("rare", None, reason="Idle", message="a request starts a replica")
    stage.warning = "no operator leads"
    drained = {"type": "Pooled", "status": "False", "reason": "NodeDrained", "message": "its node is drained"}
    stage.gpu({f"default/{name}-0": 300, "default/chat-0": 600}, conditions=[drained])
    screen = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        page.browser.refresh()
        for words in (
            cause,
            "rollout stuck",
            "not on the hub",
            "Idle",
            "not in the pool",
            "node is drained",
            "no operator",
        ):
            page.shows(words)
        assert page.each("#totals b")[:2] == ["0 / 1", "3 / 3"]
        assert page.each("#models td:first-child")[0].startswith(name)
        cut = f"each.scrollWidth > each.clientWidth + 1 || each.getBoundingClientRect().right > {width}"
        shown = "html, main :not(.lane, .phase, select, option)"
        wait_for(lambda: not any(page.each(".booking", "each.getAnimations().length")), 60)
        assert list(filter(None, page.each(shown, f"({cut}) && each.outerHTML.slice(0, 200)"))) == []
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
