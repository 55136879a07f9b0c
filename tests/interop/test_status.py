"""The status page, in headless Chromium."""

import json
import os
import re
import shlex
import signal
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from events import Accounts, field
from harness import DEADLINE_S, Lake, rig

pytestmark = pytest.mark.heavy

MARKUP = "<img src=x onerror=alert(1)>&amp;"
TOKEN = "sesame"
HTTP = {"listen": "127.0.0.1:0", "token": TOKEN}
LAPTOP = {"width": 1280, "height": 700}
TROUBLES = [
    "1 table is stale",
    "page_stopped has stopped",
    "is resyncing",
    "page_cleaned has an expired consumer",
    "page_pulled has a consumer that is about to expire",
    "page_lettered has dead letters",
]
# The texts that reach past the side of the screen, or of the box that holds them.
CUT_OFF = """() => [...document.querySelectorAll("td, li, code, svg text")].filter((node) => {
  const box = node.getBoundingClientRect();
  const frame = node.closest("svg, #tables, section, .alert").getBoundingClientRect();
  const overflows = node instanceof HTMLElement && node.scrollWidth > node.clientWidth;
  return overflows || box.left < frame.left - 1 || box.right > Math.min(frame.right, innerWidth) + 1;
}).map((node) => node.textContent)"""

expect.set_options(timeout=DEADLINE_S * 1000)


class Dated(Accounts):
    """A source table whose changes were made `age_s` before they are sent."""

    def __init__(self, name, keys=100, age_s=0):
        super().__init__(name, keys)
        self.age_s = age_s

    def envelope(self, op, before=None, after=None):
        event = json.loads(super().envelope(op, before, after))
        event["payload"]["source"]["ts_ms"] = int((time.time() - self.age_s) * 1000)
        return json.dumps(event)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=rig("program", "chromium"), args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Whatever a test does, the page may ask only its own server, and may raise no error and no dialog."""
    page = browser.new_page(viewport=LAPTOP, http_credentials={"username": "anyone", "password": TOKEN})
    asked = []
    faults = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda line: "ERR_CONNECTION" in line.text or faults.append(line.text))
    yield page
    page.close()
    assert faults == []
    assert [url for url in asked if not url.startswith(asked[0])] == []


@pytest.fixture(scope="module")
def troubled(kafka, tmp_path_factory):
    """A lake with a table in each kind of trouble, and markup wherever a user's text can go.

    Its daemon runs. No heartbeats come, so the tests that share it have five minutes before every table is stale.
    """
    lake = Lake(tmp_path_factory.mktemp("troubled"), kafka.address)
    lake.warehouse = str(lake.folder / MARKUP)
    stale = Dated("page.stale", age_s=101 * 24 * 3600)
    stopped = Dated("page.stopped")
    lettered = Dated("page.lettered")
    pulled = Dated("page.pulled")
    cleaned = Dated("page.cleaned")
    reloaded = Dated("page.reloaded_under_a_name_that_is_far_too_long_for_one_line_of_a_phone")
    sources = [stale, stopped, lettered, pulled, cleaned, reloaded]
    kafka.create("page.empty", *(source.name for source in sources))
    marked = {"id": 1, "region": MARKUP, "version": 1}
    for source in sources:
        kafka.send(source.upsert(marked))
    lake.configure(
        {"topic": "page.empty"},
        {"topic": stale.name},
        {"topic": stopped.name, "on_bad_record": "stop", "partition_by": "region"},
        {"topic": lettered.name},
        {"topic": pulled.name, "wait_for_consumers": "1h"},
        {"topic": cleaned.name, "wait_for_consumers": "1s"},
        {"topic": reloaded.name},
        http=HTTP,
    )
    try:
        daemon = lake.start()
        for source in sources:
            daemon.wait_for_rows(lake.table(source.name), [marked])
        for source in pulled, cleaned:
            lake.table(source.name).do("pull", "--consumer", MARKUP)
        lake.table(reloaded.name).do("resync", "--snapshot", "none")
        for source in stopped, lettered:
            kafka.send([source.keyed(marked, source.envelope(MARKUP, after=marked))])
        kafka.send([lettered.record(0, None, "{"), lettered.record(0, None, "{")])
        pulled.fields.append(field("note", "string"))
        updated = marked | {"version": 2}
        kafka.send([*pulled.upsert(updated | {"note": "new"}), *cleaned.upsert(updated)])
        daemon.wait_for_rows(lake.table(cleaned.name), [updated])
        daemon.wait_for("a consumer to expire", lambda: clean_past_consumer(lake.table(cleaned.name)))
        yield lake
    finally:
        lake.close()


def clean_past_consumer(table):
    """Returns whether the table's consumer has expired."""
    table.do("compact")
    table.do("clean", "--retain", "0s")
    return table.listing("consumers list")[0]["state"] == "expired"


@pytest.fixture
def shown(troubled, page):
    """The page of the troubled lake, once it has all of its alerts."""
    page.goto(troubled.daemons[0].url())
    expect(page.locator(".alert strong")).to_contain_text(TROUBLES)
    return page


def row(page, name):
    return page.locator("#tables tr").filter(has=page.get_by_role("link", name=name, exact=True))


def cell(page, name, label):
    return row(page, name).locator(f"td[data-label='{label}']")


def alert(page, title):
    return page.locator(".alert", has_text=title)


def wait_for_refresh(page):
    """Returns once the list has been drawn with other figures."""
    before = page.locator("#tables").text_content()
    expect(page.locator("#tables")).not_to_have_text(before)


def test_the_page_draws_each_table(kafka, lake, page):
    orders, *others = sources = [Dated(f"store.{name}", 20_000) for name in ("orders", "customers", "payments")]
    kafka.create(*(source.name for source in sources))
    lake.warehouse, picture = "lake", os.environ.get("VARVED_SCREENSHOT")
    lake.configure(
        {"topic": orders.name, "partition_by": "region", "compact_after_commits": 8, "file_group_size": "300KiB"},
        {"topic": others[0].name},
        {"topic": others[1].name, "on_bad_record": "stop"},
        {"name": "orders_by_region", "sql": "SELECT region, count(*) AS orders FROM store_orders GROUP BY region"},
        http=HTTP,
    )
    daemon = lake.start()
    page.goto(daemon.url())
    for turn in range(300 if picture else 12):
        for source, count in zip(sources, (600 + turn * 37 % 500, 150, 50), strict=True):
            kafka.send(source.changes(count))
        time.sleep(0.5)
    kafka.send([others[1].record(0, None, "{"), *others[1].changes(40)])

    expect(row(page, "store_payments").locator(".state")).to_have_text("stopped")
    expect(page.locator(".alert code")).to_contain_text("varved seek")
    expect(page.locator("#counts")).to_have_text("3 running, 1 stopped")
    expect(cell(page, "store_orders", "Offsets behind")).to_have_text("0")
    expect(cell(page, "store_payments", "Offsets behind")).not_to_have_text("0")
    expect(cell(page, "orders_by_region", "Rows")).to_have_text(re.compile(r"^~?2$"))
    expect(cell(page, "store_orders", "Complete to")).to_have_text(re.compile(r"^\d+ s ago$"))
    expect(cell(page, "orders_by_region", "Complete to")).to_have_text("–")

    page.get_by_role("link", name="store_orders").click()
    expect(page.locator("#detail h2")).to_contain_text("from store.orders")
    expect(page.locator("#throughput rect.write").first).to_be_attached()
    table, timeline = lake.table(orders.name), page.get_by_role("img", name="Timeline")
    expect(timeline.locator("rect.compaction:not(.pending)").first).to_be_visible()
    expect(timeline.locator("rect.write").last).to_contain_text(table.instants("deltacommit")[-1]["instant"])
    files, slices = table.listing("files"), page.get_by_role("img", name="File slices")
    expect(slices.locator("rect.write")).to_have_count(len(files))
    expect(slices).to_contain_text(f"region=eu {next(f for f in files if 'eu' in f['partition'])['file_id'][:8]}")
    if picture:
        table.do("pull", "--consumer", "billing")
        expect(page.locator("#detail")).to_contain_text("billing")
        page.locator("#detail").blur()
        page.screenshot(path=picture, full_page=True)

    page.get_by_role("searchbox").fill("CUSTOM")
    expect(page.locator("#tables a")).to_have_text(["store_customers"])
    daemon.stop()
    expect(page.locator("#alerts")).to_contain_text("varved does not answer")


def test_a_table_that_is_not_complete_does_not_look_healthy(shown):
    expect(cell(shown, "page_stale", "Lag")).to_have_text("0 s")
    expect(cell(shown, "page_stale", "State")).to_have_text("stale")
    expect(cell(shown, "page_stale", "Complete to")).to_have_text("101 d ago")
    expect(alert(shown, "is stale")).to_contain_text("page_stale")
    expect(cell(shown, "page_empty", "Complete to")).to_have_text("unknown")
    expect(shown.locator("#tables .resyncing")).to_have_text("resyncing")
    expect(alert(shown, "is resyncing")).to_contain_text("snapshot")


def test_dead_letters_come_with_their_reasons(troubled, shown):
    expect(cell(shown, "page_lettered", "Dead letters")).to_have_text("3")
    notice = alert(shown, "has dead letters")
    expect(notice).to_contain_text("2 of them: invalid JSON")
    _, *arguments = shlex.split(notice.locator("code").text_content())
    assert b"invalid JSON" in troubled.varved(*arguments).stdout
    notice.get_by_role("link").click()
    expect(shown.locator("#detail li")).to_contain_text(["2 invalid JSON", "1 its `op` is none of"])


def test_the_details_have_consumers_and_schema_changes(troubled, shown):
    command = shlex.split(alert(shown, "expired consumer").locator("code").text_content())
    assert command == ["varved", "consumers", "reset", troubled.table("page.cleaned").location, MARKUP]
    row(shown, "page_pulled").get_by_role("link").click()
    expect(shown.locator("#detail td")).to_contain_text([MARKUP, "expiring", " s", "UTC"])
    expect(shown.locator("#detail li").first).to_contain_text("note")


def test_an_estimate_of_rows_is_marked(shown):
    expect(cell(shown, "page_pulled", "Logs")).to_have_text("1")
    expect(cell(shown, "page_pulled", "Rows")).to_have_text("~1")
    expect(cell(shown, "page_cleaned", "Logs")).to_have_text("0")
    expect(cell(shown, "page_cleaned", "Rows")).to_have_text("1")


def test_a_refresh_keeps_the_focus_as_tables_come_and_go(shown):
    link = row(shown, "page_pulled").get_by_role("link")
    link.focus()
    wait_for_refresh(shown)
    expect(link).to_be_focused()

    shown.route("**/api/tables", lambda route: route.fulfill(json=route.fetch().json()[1:]))
    expect(row(shown, "page_cleaned")).to_have_count(0)
    expect(link).to_be_focused()
    shown.unroute_all(behavior="wait")
    expect(row(shown, "page_cleaned")).to_have_count(1)
    expect(link).to_be_focused()


def test_the_details_open_in_sight(shown):
    link = row(shown, "page_stale").get_by_role("link")
    # The second time, the table is chosen already.
    for _ in range(2):
        link.press("Enter")
        expect(shown.locator("#detail")).to_be_focused()
        expect(shown.get_by_role("img", name="File slices")).to_be_in_viewport(ratio=1)
        expect(shown.locator("#detail h2")).to_be_in_viewport(ratio=1)
        shown.keyboard.press("Tab")
        shown.keyboard.press("Enter")
        expect(link).to_be_focused()
        expect(link).to_be_in_viewport()
        shown.evaluate("scrollTo(0, 0)")
    shown.reload()
    expect(shown.get_by_role("img", name="File slices")).to_be_in_viewport(ratio=1)


def test_no_figure_is_cut_off(shown):
    row(shown, "page_pulled").get_by_role("link").click()
    expect(shown.get_by_role("img", name="File slices")).to_be_visible()
    # 1100 px is the least width at which the columns stand side by side.
    for width in 390, 768, 1100, 1280:
        shown.set_viewport_size({"width": width, "height": 700})
        drawn_width = shown.locator("#throughput").evaluate("node => node.clientWidth")
        expect(shown.locator("#throughput svg")).to_have_attribute("width", str(drawn_width))
        assert shown.evaluate(CUT_OFF) == [], width
        assert shown.evaluate("document.documentElement.scrollWidth") <= width


def test_the_filter_hides_no_alert(shown):
    shown.get_by_role("searchbox").fill("empty")
    expect(shown.locator("#tables a")).to_have_text(["page_empty"])
    expect(shown.locator(".alert strong")).to_contain_text(TROUBLES)
    shown.get_by_role("searchbox").fill("running")
    expect(shown.locator("#tables a")).to_have_text(["page_cleaned", "page_empty", "page_lettered", "page_pulled"])


def test_many_alerts_are_folded_and_stay_unfolded(shown):
    copies = 12

    def with_more_stopped_tables(route):
        tables = route.fetch().json()
        stopped = next(table for table in tables if table["state"] == "stopped")
        route.fulfill(json=tables + [stopped | {"name": f"copy_{number}"} for number in range(copies)])

    shown.route("**/api/tables", with_more_stopped_tables)
    last = alert(shown, "copy_11 has stopped")
    expect(last).to_be_attached()
    expect(last).to_be_hidden()
    shown.get_by_text("more alert(s)").click()
    copies = 13
    expect(alert(shown, "copy_12 has stopped")).to_be_visible()
    shown.unroute_all(behavior="wait")


def test_a_table_with_a_source_shows_its_audits(shown):
    expect(shown.locator("#tables")).not_to_contain_text("Proved equal")
    day_ago_ms = int(time.time() - 24 * 3600) * 1000
    untried = {"differences": 0, "repaired_rows": 0, "rows_read": 0}
    audits = {
        "page_cleaned": untried | {"problem": MARKUP, "doubt": MARKUP},
        "page_empty": untried | {"problem": MARKUP},
        "page_pulled": {
            "proved_equal_ms": day_ago_ms,
            "interval_seconds": 3600,
            "differences": 2,
            "why_unrepaired": MARKUP,
            "repaired_rows": 4463,
            "last_repair": {"at_ms": day_ago_ms, "cause": MARKUP, "missing": 1, "extra": 2, "changed": 3},
            "stage": "reading",
            "rows_read": 1000,
        },
    }

    def audited(table):
        return table | {"audit": audits.get(table["name"])}

    shown.route("**/api/tables", lambda route: route.fulfill(json=[audited(table) for table in route.fetch().json()]))
    shown.route("**/api/tables/*", lambda route: route.fulfill(json=audited(route.fetch().json())))
    expect(cell(shown, "page_pulled", "Proved equal")).to_have_text("24 h ago")
    expect(cell(shown, "page_pulled", "Proved equal")).to_have_class("number warns")
    expect(cell(shown, "page_pulled", "State")).to_have_text("differs")
    expect(cell(shown, "page_cleaned", "Proved equal")).to_have_text("never")
    expect(cell(shown, "page_cleaned", "State")).to_have_text("healing")
    expect(cell(shown, "page_stale", "Proved equal")).to_have_text("–")
    expect(alert(shown, "The source of page_cleaned, page_empty cannot be asked")).to_contain_text(MARKUP)
    expect(shown.locator("#detail")).to_contain_text(f"in doubt until an audit ends, since {MARKUP}")

    alert(shown, "page_pulled differs from its source").get_by_role("link").click()
    facts = [
        "was proved equal",
        f"left 2 difference(s), since {MARKUP}",
        "1,000 row(s) so far",
        f"since {MARKUP}: 1 missing, 2 extra, 3 changed",
        "4,463 row(s) have been repaired",
    ]
    expect(shown.locator("#detail li")).to_contain_text(facts)
    assert shown.locator("img").count() == 0
    shown.set_viewport_size({"width": 1100, "height": 700})
    drawn_width = shown.locator("#throughput").evaluate("node => node.clientWidth")
    expect(shown.locator("#throughput svg")).to_have_attribute("width", str(drawn_width))
    assert shown.evaluate(CUT_OFF) == []
    shown.unroute_all(behavior="wait")


def test_names_and_reasons_stay_text(troubled, shown):
    notice = alert(shown, "page_stopped has stopped")
    notice.get_by_role("link").click()
    for place in notice.locator("p"), notice.locator("code"), shown.locator("#process"), shown.locator("#detail h2"):
        expect(place).to_contain_text(MARKUP)
    expect(shown.get_by_role("img", name="File slices")).to_contain_text("<img src")

    daemon = troubled.daemons[0]
    config = troubled.config.read_text()
    troubled.configure({"topic": "page.empty", MARKUP: 1}, http=HTTP)
    daemon.process.send_signal(signal.SIGHUP)
    expect(alert(shown, "reload was refused")).to_contain_text(MARKUP)
    troubled.config.write_text(config)
    shown.goto(f"{daemon.url()}/#{MARKUP}")
    expect(shown.locator("#detail")).to_have_text(f"{MARKUP}Back to the listNo such table.")
    assert shown.locator("img").count() == 0


def test_the_page_shows_nothing_old_as_new(troubled, page):
    daemon = troubled.daemons[0]
    page.goto(daemon.url())
    detail = page.locator("#detail")
    expect(detail).to_contain_text("from page.cleaned")

    held = []
    page.route("**/api/tables/page_stale", lambda route: held.append(route))
    row(page, "page_stale").get_by_role("link").click()
    expect(detail).to_have_text("page_staleBack to the listLoading…")
    while not held:
        page.wait_for_timeout(50)
    held[0].abort("connectionfailed")
    expect(detail).to_contain_text("Its details could not be loaded")
    page.unroute_all()
    expect(detail).to_contain_text("from page.stale")

    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#alerts")).to_contain_text("these figures are old")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#alerts")).not_to_contain_text("these figures are old")
