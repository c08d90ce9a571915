"""The playground and /docs in headless Chromium, and the OpenAPI document."""

import dataclasses
import json
import os
import subprocess
import sys

import httpx
import jsonschema
import openapi_spec_validator
import pytest
from playwright.sync_api import expect, sync_playwright

from scorer_service.fits.lookup import Fits
from scorer_service.judging.answers import Answer
from scorer_service.quality.examples import Example
from scorer_service.quality.metrics import measure
from scorer_service.quality.report import Report, to_html
from scorer_service.quality.thresholds import Aim, Outcome
from tests.bodies import EXAMPLES, TICKET
from tests.fits.samples import for_type, leaning
from tests.programs import program
from tests.servers import KEY, altered, running

CLIPBOARD = ["clipboard-read", "clipboard-write"]
ODD = """<img src=x onerror="document.title='run'"> it's $(echo hi) `id` \\ "é" 🙂"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, real):
    page, problems = browser.new_page(base_url=real.url, permissions=CLIPBOARD), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    page.on("request", lambda r: r.url.startswith((real.url, "data:")) or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def fitted(model, shared_scripted):
    fits = Fits([leaning(), for_type()])
    with running(altered(model, engine=shared_scripted.engine, fits=fits)) as service:
        yield service


@pytest.fixture
def fitted_page(browser, fitted, scripted):
    """On a server with scripted scores, the classifier `team` and a temperature for choices."""
    with browser.new_page(base_url=fitted.url) as page:
        yield page


def ask(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#status")).not_to_contain_text("Asking…", timeout=60_000)


def test_the_example_works_once_the_key_is_right(page, real):
    page.goto("/")
    ask(page, "wrong")
    expect(page.locator("#status")).to_contain_text("does not accept this API key")
    ask(page)
    expect(page.locator("#status")).to_contain_text(" ms · ")
    team, refund, mood = real.http.post("/v1/systemone", json=TICKET).json()["answers"].values()
    shares = [*team["probabilities"].values(), refund["noul"], 1 - refund["noul"]]
    bars = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
    assert bars == pytest.approx([*shares, *mood["probabilities"].values()], abs=1e-4)
    expect(page.locator(".answer p").first).to_contain_text(f"confidence {team['confidence']:.2f}")
    page.get_by_label("Text to ask about").fill("Something else")
    expect(page.locator("meter")).to_have_count(0)


def test_text_stays_text_in_the_page_and_in_each_snippet(page, real):
    page.goto("/")
    page.get_by_label("Text to ask about").fill(ODD)
    for _ in range(3):
        page.get_by_role("button", name="Remove").first.click()
    page.get_by_role("button", name="Add a choice").click()
    names = [ODD, "2", "__proto__", "1"]
    page.locator(".instructions").fill(ODD)
    page.locator(".lines").fill("\n".join(names))
    ask(page)
    assert page.locator(".bar span").all_text_contents() == names
    assert page.locator("img").count() == 0

    question = {"type": "choice", "instructions": ODD, "criteria": dict.fromkeys(names)}
    body = {"model": "default", "state": ODD, "questions": {"q1": question}}
    expected = real.http.post("/v1/systemone", json=body).json()["answers"]["q1"]["confidence"]
    program("grpcurl")
    for language, runner in (("curl", "bash"), ("Python", sys.executable), ("grpcurl", "bash")):
        page.get_by_role("button", name=f"Copy as {language}").click()
        code = page.locator("#snippet").text_content()
        assert KEY not in code
        env = os.environ | {"SCORER_API_KEY": KEY}
        answers = json.loads(subprocess.check_output([runner, "-c", code], env=env))["answers"]
        answer = answers[0]["choice"] if language == "grpcurl" else answers["q1"]
        assert answer["confidence"] == pytest.approx(expected, abs=1e-4)


def test_a_scan_marks_its_span_in_a_text_a_list_and_an_object(fitted_page, scripted, tokenizer):
    page, calm = fitted_page, "🎂 The weather was mild that week. "
    scripted.engine.scores = lambda p: [-0.01 if "img" in tokenizer.decode(p.token_ids) else -9, -2]
    page.goto("/")
    for place in (2, 0):
        page.get_by_role("button", name="Remove").nth(place).click()
    page.get_by_label("Scan").check()
    text, chat = f"{calm * 30}\n{ODD}\n{calm * 30}", [calm] * 20 + [ODD] + [calm] * 20
    for state, value in ((chat, chat), ({"n": 1, "a.b": {"c": text}}, text), (text, text)):
        page.get_by_label("Send it as").select_option("text" if state is text else "json")
        page.get_by_label("Text to ask about").fill(text if state is text else json.dumps(state))
        expect(page.locator("mark")).to_have_count(0)
        with page.expect_response("**/v1/classify") as sent:
            ask(page)
        span = sent.value.json()["answers"]["q1"]["span"]
        marked, part = page.locator("mark").text_content(), value[slice(*span)]
        assert (list(map(json.loads, marked.splitlines())) if value is chat else marked) == part
        assert (ODD in part, page.locator("img").count()) == (True, 0)
        expect(page.locator("mark")).to_be_in_viewport()
    program("grpcurl")
    for language, runner in (("curl", "bash"), ("Python", sys.executable), ("grpcurl", "bash")):
        page.get_by_role("button", name=f"Copy as {language}").click()
        command = [runner, "-c", page.locator("#snippet").text_content()]
        printed = subprocess.check_output(command, env=os.environ | {"SCORER_API_KEY": KEY})
        found = json.loads(printed)["answers"][0 if language == "grpcurl" else "q1"]["span"]
        assert found in (span, {"start": span[0], "stop": span[1]})
    page.reload()
    expect(page.get_by_label("Scan")).to_be_checked()


def test_mistakes_are_named_in_the_pages_own_terms(page):
    page.goto("/")
    options, levels = page.locator(".lines").all()
    levels.fill("\n".join("abcdefghijk"))
    ask(page)
    problems = page.locator(".question .problem")
    expect(problems).to_have_text(["", "", "A scale can have at most 10 levels."])
    expect(problems.last).to_be_in_viewport()
    options.fill("a\nb\na")
    ask(page)
    expect(problems).to_have_text(["The option “a” is listed twice.", "", ""])


def test_what_was_typed_outlasts_a_reload_and_back_but_the_key_does_not(page):
    page.goto("/")
    page.get_by_label("API key").fill(KEY)
    page.get_by_role("button", name="Remove").first.click()
    page.get_by_label("Send it as").select_option("json")
    page.locator(".instructions").first.fill("Mine?")
    for leave in (page.reload, lambda: (page.goto("/health"), page.go_back())):
        leave()
        expect(page.locator(".instructions")).to_have_count(2)
        expect(page.locator(".instructions").first).to_have_value("Mine?")
        expect(page.get_by_label("Send it as")).to_have_value("json")
    expect(page.get_by_label("API key")).to_have_value("")
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_a_json_state_is_answered_as_the_api_answers_it(page, real):
    page.goto("/")
    page.get_by_label("Send it as").select_option("json")
    ask(page)
    expect(page.locator("#state-problem")).to_contain_text("cannot be sent as JSON")
    state = '{"z":true,\n  "2": "it\'s late", "n": 12345678901234567890}'
    page.get_by_label("Text to ask about").fill(state)
    ask(page)
    response = real.http.post("/v1/systemone", json=TICKET | {"state": json.loads(state)})
    expected = pytest.approx(response.json()["answers"]["refund"]["noul"], abs=1e-4)
    assert page.locator("meter").nth(3).evaluate("meter => meter.value") == expected
    for language, runner in (("curl", "bash"), ("Python", sys.executable), ("grpcurl", "bash")):
        page.get_by_role("button", name=f"Copy as {language}").click()
        command = [runner, "-c", page.locator("#snippet").text_content()]
        answers = json.loads(
            subprocess.check_output(command, env=os.environ | {"SCORER_API_KEY": KEY})
        )["answers"]
        assert (
            answers[1]["yes_no"]["yes"] if language == "grpcurl" else answers["q2"]["noul"]
        ) == expected


def test_a_stopped_server_a_proxys_page_and_a_new_model_are_named(page):
    page.goto("/")
    page.route("**/v1/systemone", lambda route: route.abort())
    ask(page)
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    page.route("**/v1/systemone", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"))
    ask(page)
    expect(page.locator("#status")).to_contain_text("502: a proxy")
    page.unroute_all()
    page.route("**/health", lambda route: route.fulfill(json={"model": "restarted"}))
    ask(page)
    expect(page.locator("#model")).to_have_text("restarted")


def test_long_questions_and_levels_are_shown_whole(page):
    page.goto("/")
    page.locator(".instructions").last.fill("How upset is the customer, all told? " * 8)
    page.locator(".lines").last.fill("calm " * 20 + "\n" + "furious" * 20)
    ask(page)
    overflows = "a => a.some(e => e.scrollHeight + e.scrollWidth > e.clientHeight + e.clientWidth)"
    assert page.locator(".bar").count() == 7
    assert not page.locator(".instructions, .bar, .bar span").evaluate_all(overflows)


def test_a_served_classifier_is_tried_by_name_and_shows_its_question(fitted_page):
    page = fitted_page
    page.goto("/")
    page.get_by_role("button", name="Add a classifier").click()
    page.locator(".name").fill("teem")
    ask(page)
    expect(page.locator(".problem").last).to_contain_text("No classifier 'teem'")
    expect(page.locator("datalist option")).to_have_attribute("value", "team")
    page.locator(".name").fill("team@7")
    expect(page.locator(".asks").last).to_have_text("The live version, 1, asks: Which team?")
    page.locator(".name").fill("team")
    expect(page.locator(".asks").last).to_have_text("Which team?")
    ask(page)
    expect(page.locator(".answer p").last).to_have_text(
        "z · confidence 0.80 · version 1 · needs review"
    )


def test_only_the_fitted_answers_are_marked(fitted_page):
    page = fitted_page
    page.goto("/")
    page.get_by_role("button", name="Add a choice").click()
    page.locator(".instructions").last.fill("Which team?")
    page.locator(".lines").last.fill("z: Is z\na: Is a")
    ask(page)
    marks = [text.split(" · ")[2:] for text in page.locator(".answer p").all_text_contents()]
    assert marks == [["fitted temperature"], [], [], ["fitted by team@1"]]


def test_copy_confirms_in_sight_and_makes_the_checks_of_ask(page):
    page.set_viewport_size({"width": 800, "height": 400})
    page.goto("/")
    copy = page.get_by_role("button", name="Copy as curl").click
    copy()
    expect(page.get_by_text("Copied.")).to_be_in_viewport(ratio=0.9)
    copied = page.evaluate("navigator.clipboard.readText()")
    for field, typed, problem in (
        (".lines", "\n".join("abcdefghijk"), "A scale can have at most 10 levels."),
        (".lines", " \n", "List the levels, one a line."),
        (".instructions", "", "Write the question."),
    ):
        page.locator(field).last.fill(typed)
        copy()
        expect(page.get_by_text(problem)).to_be_in_viewport()
        expect(page.get_by_text("Copied.")).to_have_count(0)
    assert page.evaluate("navigator.clipboard.readText()") == copied


def test_a_colon_parts_a_name_from_its_description_even_if_one_is_missing(fitted_page):
    page = fitted_page
    page.goto("/")
    page.locator(".lines").first.fill("billing: \nsales :  New: or old\n10:30\nhttp://a.test")
    with page.expect_request("**/v1/systemone") as sent:
        ask(page)
    criteria = {"billing": None, "sales": "New: or old", "10:30": None, "http://a.test": None}
    assert sent.value.post_data_json["questions"]["q1"]["criteria"] == criteria
    page.locator(".lines").first.fill("billing\n: text")
    ask(page)
    expect(page.locator(".question .problem").first).to_contain_text("“: text” needs a name")


def test_arabic_runs_right_to_left(fitted_page):
    page = fitted_page
    page.goto("/")
    fields = [page.locator(selector).first for selector in ("#state", ".instructions", ".lines")]
    for field in fields:
        field.fill("نعم!\nربح")
    ask(page)
    for element in (*fields, page.locator(".bar span").first):
        expect(element).to_have_css("direction", "rtl")
    expect(page.locator(".instructions").last).to_have_css("direction", "ltr")


def test_a_proxy_is_named_whatever_it_answers(page):
    page.goto("/")
    said = "no healthy upstream"
    envoy = {"message": said, "detail": {"error_type": "proxy_error", "message": said}}
    for reply, words in (
        ({"status": 503, "json": envoy}, f"a proxy, not the scorer, answered “{said}”"),
        ({"status": 401, "json": {"detail": "Who?"}}, "“Who?”. It wants a sign-in of its own"),
        ({"status": 413, "body": "<h1>Too large"}, "The text is larger than it allows"),
        ({"status": 200, "json": {"signed_in": False}}, "you may have to sign in"),
        ({"status": 302, "headers": {"Location": "/sign-in"}}, "you may have to sign in"),
    ):
        page.route("**/v1/systemone", lambda route, _, reply=reply: route.fulfill(**reply))
        ask(page)
        expect(page.locator("#status")).to_contain_text(words)


def test_a_frozen_server_is_told_from_a_slow_one_and_may_still_answer(fitted_page, scripted):
    page, status = fitted_page, fitted_page.locator("#status")
    page.clock.install()
    page.goto("/")
    scripted.engine.open.clear()
    page.get_by_label("API key").fill(KEY)
    page.get_by_role("button", name="Ask").click()
    page.clock.run_for(2000)
    expect(status).to_contain_text("The server is working on it")
    page.route("**/health", lambda route: None)
    page.clock.run_for(8000)
    expect(status).to_contain_text("It may be frozen")
    scripted.engine.open.set()
    expect(status).to_contain_text(" ms · ")


def authorise(page):
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".auth-container input").fill(KEY)
    page.locator(".auth-container button.authorize").click()
    page.get_by_role("button", name="Close").click()


def test_the_docs_page_sends_a_request_and_says_when_there_is_no_classifier(page):
    page.goto("/docs")
    authorise(page)
    page.get_by_text("The System One format").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"noul"', timeout=60_000)
    page.get_by_text("Classifiers by name").click()
    expect(page.get_by_text("This server has no classifiers yet")).to_be_visible()


@pytest.mark.parametrize("opened_first", [False, True])
def test_the_docs_example_names_a_served_classifier(fitted_page, opened_first):
    page = fitted_page
    page.goto("/docs")
    if not opened_first:
        authorise(page)
    page.get_by_text("Classifiers by name").click()
    if opened_first:
        page.locator("textarea").fill('{"state": "Mine", "classifiers": ["YOUR_CLASSIFIER"]}')
        authorise(page)
    expect(page.locator("textarea")).to_contain_text('"team"')
    assert ("Mine" in page.locator("textarea").input_value()) == opened_first
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"needs_review"')


def test_a_long_url_does_not_widen_the_eval_report(page):
    url = "https://example.test/" + "a" * 300
    question = dataclasses.replace(leaning(names=(url, "b")).question, instructions=url)
    metrics = measure([Outcome(Example(1, "q", url, question, 1), Answer((0.9, 0.1), 1))], Aim())
    report = Report(model=url, questions={url: metrics}, left_out_as_training_rows=0, notes=[url])
    page.set_content(to_html(report))
    for width, measured in ((375, "html"), (800, "html, table")):
        page.set_viewport_size({"width": width, "height": 600})
        widths = page.locator(measured).evaluate_all("all => all.map(one => one.scrollWidth)")
        assert max(widths) <= width


def test_openapi_is_valid_and_describes_what_is_sent_and_answered(scripted):
    document = httpx.get(scripted.url + "/openapi.json").json()
    openapi_spec_validator.validate(document)
    for path, full in EXAMPLES.items():
        operation = document["paths"][path]["post"]
        sent, answered = (
            part["content"]["application/json"]
            for part in (operation["requestBody"], operation["responses"]["200"])
        )
        assert all(kind in json.dumps(sent["example"]) for kind in ('"choice"', '"score"'))
        for body in (full, sent["example"]):
            response = scripted.http.post(path, json=body).raise_for_status().json()
            jsonschema.validate(body, document | sent["schema"])
            jsonschema.validate(response, document | answered["schema"])
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(full | {"questions": 1}, document | sent["schema"])
