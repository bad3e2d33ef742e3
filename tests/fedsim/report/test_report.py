"""report.html in a real browser, and its redacted copy."""

import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.data.records import Record
from fedsim.report.page import write_report
from fedsim.report.plots import pareto_front
from fedsim.scoring.marks import token_kinds
from fedsim.store.results import Results
from fedsim.workflow.reporting import report_on
from tests.experiments.running import require, results
from tests.grid import run_job
from tests.helpers import RECORDS, changed, write_records

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
SECRET = "zebediah quill keeps ferrets"
# No name resolves, so that the browser's own services stay off the network too.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("report")
    marked = [
        Record(each.text, "a", tuple(span._replace(type="</script><b>") for span in each.entities))
        for each in RECORDS
    ]
    rows = [
        {
            "text": f"{SECRET} number {count}",
            "doctor": "Dr Wetherby",
            "entities": [{"start": 0, "end": 14, "type": "name"}],
        }
        for count in range(6)
    ]
    (path / "wards.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    clients = {
        MARKUP: write_records(path / "marked.jsonl", marked),
        "ward": {"path": str(path / "wards.jsonl"), "partition": {"by": "doctor"}},
        "noisy": {"path": "builtin:legal", "defenses": ["dp_sgd"]},
    }
    job = {
        "rounds": 2,
        "evaluate_every": 1,
        "capture": {"rounds": [1, 2]},
        "attacks": DEFAULT_ATTACKS,
    }
    run_job(path / "run", clients=clients, **job, baseline=True)
    return path / "run"


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file. Any console error, dialog or other request fails the test."""
    page, trouble, opened = browser.new_page(), [], []
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on(
        "request",
        lambda asked: asked.url in opened or asked.url.startswith("data:") or trouble.append(asked.url),
    )

    def open_file(path):
        opened.append(path.as_uri())
        page.goto(opened[-1])
        return page

    yield open_file
    assert trouble == []


def test_the_filters_work_and_users_text_stays_text(folder, visit):
    page = visit(folder / "report.html")
    page.select_option("[name=client]", MARKUP)
    assert page.locator(".record").count() == 8
    page.select_option("[name=attack]", "untangle")
    page.select_option("[name=round]", "2")
    assert [text.split(" · ")[:3] for text in page.locator(".record header").all_inner_texts()] == [
        [MARKUP, "untangle", "round 2"]
    ] * 2
    assert page.locator(".record .entity").first.get_attribute("data-type")[2:] == "</script><b>"
    assert page.locator(".record .right").count() > 0
    assert page.locator("img:not(.plot), .record b").count() == 0
    assert page.evaluate("document.querySelector('img.plot').naturalWidth") > 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_answer_comes_first_and_never_says_safe(folder):
    html = (folder / "report.html").read_text()
    answer = html.partition('id="text"')[0]
    for words in (
        "can read private text",
        "chance",
        "trivial baseline",
        "Can it confirm that a record was used?",
        "The most exposed records",
        "1 local step",
        "released model",
        "undefended",
    ):
        assert words in answer
    assert "Epsilon" in html
    assert not re.search("safe", re.sub('base64,[^"]*', "", html), re.IGNORECASE)


def test_ten_thousand_records_come_a_page_at_a_time(folder, visit, tmp_path):
    found = Results.load(folder / "results.json")
    row = next(row for row in found.attacks if row.text and row.text.records)
    found.attacks = [changed(row, records=row.text.records[:1] * 100)] * 100
    write_report(tmp_path / "large.html", found)
    page = visit(tmp_path / "large.html")
    page.click("#next")
    assert (page.inner_text("#count"), page.locator(".record").count()) == ("21 to 40 of 10000", 20)


def test_the_redacted_copy_holds_the_scores_and_nothing_of_the_data(folder, visit):
    report_on(folder, redact=True)
    whole, copy = results(folder), results(folder / "redacted")
    assert [row["rougeL"] for row in copy["attacks"]] == [row["rougeL"] for row in whole["attacks"]]
    assert sorted(path.name for path in (folder / "redacted").iterdir()) == ["report.html", "results.json"]
    for word in ("zebediah", "ferrets", "Wetherby", "wards.jsonl", str(folder.parent)):
        assert word in (folder / "results.json").read_text()
        assert not any(word in path.read_text() for path in (folder / "redacted").iterdir())
    for kept, own in zip(copy["verdicts"], whole["verdicts"], strict=True):
        assert [(each["summary"], each["by_type"]) for each in kept["findings"].values()] == [
            (each["summary"], each["by_type"]) for each in own["findings"].values()
        ]
    page = visit(folder / "redacted/report.html")
    assert "can read private text" in page.inner_text("#answer")
    assert re.search(r"name\s+[1-9]\d* of \d+", page.inner_text("#types"))
    assert page.locator("img[alt^=Confirming]").count() == 1


def test_marks_lie_on_their_words(folder):
    row = next(
        row
        for row in results(folder)["attacks"]
        if row["client"].startswith("ward") and row["kind"] == "text"
    )
    for record in row["records"]:
        assert [record["truth"][start:end] for start, end, *_ in record["entities"]] == ["zebediah quill"]
        assert (record["marks"][0][0], record["marks"][-1][1]) == (0, len(record["recovered"]))


def test_tokens_are_right_misplaced_from_another_record_or_wrong():
    assert token_kinds([1, 2, 3, 4], [4, 1, 2, 8, 9], {1, 2, 3, 4, 8}) == [
        "misplaced",
        "right",
        "right",
        "other",
        "wrong",
    ]


def test_the_pareto_front_drops_what_another_point_beats():
    assert pareto_front([(90, 80), (85, 90), (70, 20), (70, 30), (10, 20), (5, 0)]) == [
        (90, 80),
        (70, 20),
        (5, 0),
    ]
