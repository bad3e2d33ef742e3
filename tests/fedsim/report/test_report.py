"""report.html in a real browser, and its redacted copy."""

import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.data.records import Record
from fedsim.data.synthetic import generate
from fedsim.display.verdicts import verdict_lines
from fedsim.report import approval
from fedsim.report.page import write_report
from fedsim.report.plots import pareto_front
from fedsim.report.wording import attack_name, rounds
from fedsim.scoring.marks import token_kinds
from fedsim.store.attack_result import OBSERVERS
from fedsim.store.folder import RunFolder
from fedsim.store.results import Finding, ObserverVerdict, Results, Verdict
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
    notes = write_records(path / "notes.jsonl", generate("legal", "en").train[:80])
    clients = {
        MARKUP: write_records(path / "marked.jsonl", marked),
        "ward": {"path": str(path / "wards.jsonl"), "partition": {"by": "doctor"}},
        "noisy": {"path": notes, "defenses": ["dp_sgd"]},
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
    assert page.locator(".record").count() == 10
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
        "Anyone with the model",
        "undefended",
    ):
        assert words in answer
    assert "Epsilon" in html
    assert not re.search("safe", re.sub('base64,[^"]*', "", html), re.IGNORECASE)


def approved(answer, measured=None, ceiling=None, **fields):
    risk = measured and {"measured": measured, "interval": (measured / 2, measured + 4), "false_alarms": 2}
    return ObserverVerdict(
        verdict=answer,
        reasons=[],
        risk=risk and {**risk, "people": 100, "unused_people": 49},
        guarantee=ceiling and {"epsilon": 3, "delta": 1e-5, "unit": "person", "ceiling": ceiling},
        **fields,
    )


def with_answers(folder, *by_client):
    found = Results.load(folder / "results.json")
    found.verdicts = [
        Verdict(
            **answers[0].model_dump(by_alias=True),
            client=f"clinic {place}",
            observers=dict(zip(OBSERVERS, answers, strict=True)),
        )
        for place, answers in enumerate(by_client)
    ]
    return found


def test_page_one_prints_on_one_sheet_however_much_was_not_tested(folder, visit, tmp_path):
    found = Results.load(folder / "results.json")
    found.attacks += [changed(found.attacks[0], observer=name) for name in OBSERVERS]
    for verdict, client in zip(found.verdicts, found.clients, strict=True):
        client.no_guarantee = f"the defense of {client.name} can reach the records, and does not vouch for it"
        for name, each in verdict.observers.items():
            each.untested = [f"{name} {'was skipped for a long reason ' * 6}{n}" for n in range(3)]
    write_report(tmp_path / "long.html", found)
    page = visit(tmp_path / "long.html")
    page.emulate_media(media="print")
    # Inside margins of 12 mm, A4's width and US Letter's height.
    page.set_viewport_size({"width": 703, "height": 965})
    assert page.locator("#observers tbody tr").count() == 9
    assert page.evaluate("document.querySelector('#approval').getBoundingClientRect().bottom") < 965
    assert (
        page.evaluate("[...document.querySelectorAll('#approval .scroll')].map(e => e.scrollWidth)")
        == [703] * 2
    )
    assert "4 more, listed with the evidence" in page.inner_text("#untested")


def test_the_picture_puts_floor_ceiling_and_limit_on_one_scale(folder, visit, tmp_path):
    def places(page, selector):
        return page.locator(selector).evaluate_all(
            "all => all.map(e => e.getBBox().x / e.ownerSVGElement.clientWidth)"
        )

    proved = approved("within limit", 4, 8)
    write_report(tmp_path / "proved.html", with_answers(folder, [proved] * 3))
    page = visit(tmp_path / "proved.html")
    for selector, value in (("rect.proved", 2), ("line.ceiling", 8), ("line.limit", 10)):
        assert places(page, selector) == pytest.approx([value / 20] * 3, abs=0.005)
    assert "true rate of false alarms is up to 2.0%" in page.inner_text("#approval")
    write_report(tmp_path / "open.html", with_answers(folder, [approved("no leak found", 4), proved, proved]))
    page = visit(tmp_path / "open.html")
    assert places(page, "line.limit") == pytest.approx([0.1] * 3, abs=0.005)
    assert page.get_attribute("rect.unproved", "width") == "98.00%"


def test_many_clients_share_lines_that_show_the_worst_of_them(folder):
    lows, high = [[approved("within limit", 2, 3)] * 3] * 8, [approved("within limit", 5, 9)] * 3
    found = with_answers(folder, *lows, high, [approved("leaks", 90), *high[1:]])
    passing, leaking = approval.groups(found, apart=3)
    assert (passing.name[-19:], leaking.name) == ("clinic 5 and 3 more", "clinic 9")
    assert (passing.lines[0].risk.measured, passing.lines[0].guarantee.ceiling) == (5, 9)
    assert approval.headline(found) == (
        "The server can confirm who is in the data from 1 of 10 clients. What a fellow client or anyone with"
        " the model can learn from 10 of 10 clients is proved to be within the limit."
    )


def test_the_terminal_gives_a_lucky_count_as_the_report_does(folder):
    lucky = Finding(
        verdict="no leak found",
        summary="It confirms 5 of 100.",
        update="a",
        round=1,
        records={"exposed": 5, "of": 100},
    )
    found = with_answers(folder, [approved("no leak found", 5, findings={"membership": lucky})] * 3)
    lines = verdict_lines(found, RunFolder(folder))
    assert lines[1] == "  membership: no leak found. It confirms 5 of 100."
    assert "  released:   no leak found. Measured: 5 (2.5 to 9). No ceiling is proved." in lines


def test_an_audit_of_a_model_speaks_of_no_federation(folder, visit, tmp_path):
    found = with_answers(folder, [approved("leaks", 90)] * 3)
    row = next(row for row in found.attacks if row.membership)
    found = Results(verdicts=found.verdicts, attacks=[changed(row, observer="released", summed=True)])
    write_report(tmp_path / "model.html", found)
    shown = visit(tmp_path / "model.html").inner_text("#answer")
    assert shown.startswith("Anyone with the model can confirm who is in the data.")
    assert not re.search(r"\bserver|fellow|defenses", shown.partition("Which attacks ran")[0], re.IGNORECASE)
    assert [line.split()[0] for line in verdict_lines(found, RunFolder(tmp_path)) if "Measured" in line] == [
        "released:"
    ]


def test_rows_name_their_observer_and_their_rounds(folder):
    row = Results.load(folder / "results.json").attacks[0]
    summed = changed(row, observer="client", summed=True, round=30, pooled_rounds=list(range(1, 31)))
    assert (attack_name(summed), rounds(summed)) == (f"{row.attack}, as a fellow client", "rounds 1 to 30")
    assert (attack_name(row), rounds(row)) == (row.id, f"round {row.round}")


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
