"""The status page, in headless Chromium."""

import os
import signal
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from events import Accounts
from harness import DEADLINE_S, rig

MARKUP = "<img src=x onerror=alert(1)>&amp;"
TOKEN = "sesame"
HTTP = {"listen": "127.0.0.1:0", "token": TOKEN}

expect.set_options(timeout=DEADLINE_S * 1000)


@pytest.fixture
def page():
    """Whatever a test does, the page may ask only its own server, and may raise no error and no dialog."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=rig("program", "chromium"), args=["--disable-quic"])
        login = {"username": "anyone", "password": TOKEN}
        page = browser.new_page(viewport={"width": 1180, "height": 700}, http_credentials=login)
        asked, faults = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "ERR_CONNECTION" in line.text or faults.append(line.text))
        yield page
        browser.close()
    assert faults == []
    assert [url for url in asked if not url.startswith(asked[0])] == []


def row(page, name):
    return page.locator("#tables tr").filter(has=page.get_by_role("link", name=name, exact=True))


def test_the_page_draws_each_table(kafka, lake, page):
    orders, *others = sources = [Accounts(f"store.{name}", 20_000) for name in ("orders", "customers", "payments")]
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
    expect(row(page, "store_orders").locator("td").nth(3)).to_have_text("0")
    expect(row(page, "store_payments").locator("td").nth(3)).not_to_have_text("0")
    expect(row(page, "orders_by_region").locator("td").nth(5)).to_have_text("2")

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
        page.screenshot(path=picture, full_page=True)

    page.get_by_role("searchbox").fill("CUSTOM")
    expect(page.locator("#tables a")).to_have_text(["store_customers"])
    page.set_viewport_size({"width": 400, "height": 700})
    daemon.wait_for("the page to fit a phone", lambda: page.evaluate("document.documentElement.scrollWidth") <= 400)
    daemon.stop()
    expect(page.locator("#alerts")).to_contain_text("varved does not answer")


def test_names_and_reasons_stay_text(kafka, lake, accounts, page):
    lake.warehouse = str(lake.folder / MARKUP)
    table = {"topic": accounts.name, "on_bad_record": "stop", "partition_by": "region"}
    lake.configure(table, http=HTTP)
    row = {"id": 1, "region": MARKUP, "version": 1}
    kafka.send([*accounts.upsert(row), accounts.keyed(row, accounts.envelope(MARKUP, after=row))])
    daemon = lake.start()
    page.goto(daemon.url())
    for place in ".alert p", "#process", ".alert code", "#detail h2":
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.get_by_role("img", name="File slices")).to_contain_text("<img src")

    lake.configure(table | {MARKUP: 1}, http=HTTP)
    daemon.process.send_signal(signal.SIGHUP)
    expect(page.locator(".alert", has_text="reload was refused")).to_contain_text(MARKUP)
    page.goto(f"{daemon.url()}/#{MARKUP}")
    expect(page.locator("#detail")).to_have_text(f"{MARKUP}No such table.")
    assert page.locator("img").count() == 0


def test_the_page_shows_nothing_old_as_new(kafka, lake, page):
    kafka.create("page.first", "page.second")
    lake.configure({"topic": "page.first"}, {"topic": "page.second"}, http=HTTP)
    daemon = lake.start()
    page.goto(daemon.url())
    detail = page.locator("#detail")
    expect(detail).to_contain_text("from page.first")

    held = []
    page.route("**/api/tables/page_second", lambda route: held.append(route))
    page.get_by_role("link", name="page_second").click()
    expect(detail).to_have_text("page_secondLoading…")
    while not held:
        page.wait_for_timeout(50)
    held[0].abort("connectionfailed")
    expect(detail).to_contain_text("page_secondIts details could not be loaded")
    page.unroute_all()
    expect(detail).to_contain_text("from page.second")

    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#alerts")).to_contain_text("these figures are old")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#alerts")).not_to_contain_text("these figures are old")
