"""The metrics, the alert rules and the dashboard's queries, in a real Prometheus."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode

import pytest
import yaml

from events import Accounts, Topic
from harness import HTTP, RIG, Daemon, free_address, rig

pytestmark = pytest.mark.heavy

ROOT = RIG.parents[1]


def test_each_rule_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run([rig("program", "promtool"), "test", "rules", cases], check=True)


def start_prometheus(lake, target):
    """With the manual's config. Returns a function from a query to its values, by table."""
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/guides/operations.md").read_text(), re.S)[1])
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    file, address = lake.folder / "prometheus.yml", free_address()
    file.write_text(json.dumps(config))
    shutil.copy(ROOT / "config/alerts.yml", lake.folder)
    command = [rig("program", "prometheus"), f"--config.file={file}", f"--web.listen-address={address}"]
    lake.daemons.append(Daemon([*command, f"--storage.tsdb.path={lake.folder}/tsdb"], {}, lake.folder / "prom.log"))

    def query(text):
        try:
            answer = json.load(HTTP.open(f"http://{address}/api/v1/query?{urlencode({'query': text})}"))
        except URLError:
            return {}
        return {found["metric"].get("table"): float(found["value"][1]) for found in answer["data"]["result"]}

    return query


def test_prometheus_scrapes_alerts_and_answers_the_dashboard(kafka, lake):
    good, lenient, strict = sources = [Accounts(f"watched.{name}") for name in ("good", "lenient", "strict")]
    # The events of all three are years old, and only the connector of `good` sends heartbeats.
    heartbeats = Topic("__debezium-heartbeat.alive", [])
    kafka.create(heartbeats.name, *(source.name for source in sources))
    kafka.send(lenient.changes(1))
    for source in lenient, strict:
        kafka.send([source.record(0, None, "bad"), source.record(0, None, "worse")])
    source_that_is_down = f"postgresql://reader@{free_address()}/shop"
    lake.configure(
        {"topic": strict.name, "on_bad_record": "stop"},
        {"topic_pattern": r"watched\.good", "connector": "alive", "source": source_that_is_down},
        {"topic": lenient.name, "wait_for_consumers": "1h"},
        http={"listen": "127.0.0.1:0"},
    )
    daemon = lake.start()
    query = start_prometheus(lake, daemon.url().removeprefix("http://"))
    records = good.changes(500)
    kafka.send(records)

    def wait_for(text, expected):
        daemon.wait_for(f"{text} to be {expected}", lambda: query(text) == expected)

    wait_for("varved_records_total", {"watched_good": len(records), "watched_lenient": 3, "watched_strict": 0})
    wait_for("varved_lag_offsets", {"watched_good": 0, "watched_lenient": 0, "watched_strict": 2})
    wait_for('ALERTS{alertname="VarvedDeadLetters", alertstate="firing"}', {"watched_lenient": 1})
    wait_for("sum by (table) (varved_dead_letters_by_reason)", {"watched_lenient": 2})

    lake.table(lenient.name).do("pull", "--consumer", 'the "nightly" job')
    kafka.send(lenient.changes(1))
    wait_for('ALERTS{alertname="VarvedConsumerExpiring"}', {"watched_lenient": 1})

    def stale_after_a_heartbeat():
        kafka.send([heartbeats.record(0, None, json.dumps({"ts_ms": int(time.time() * 1000)}))])
        return query('ALERTS{alertname="VarvedTableStale"}')

    wait_for('ALERTS{alertname="VarvedTableStale"}', {"watched_good": 1, "watched_lenient": 1})
    daemon.wait_for("heartbeats to end an alert", lambda: stale_after_a_heartbeat() == {"watched_lenient": 1}, 1)
    wait_for('ALERTS{alertname="VarvedSourceFailing"}', {"watched_good": 1})
    others = 'ALERTS{alertname!~"Varved(DeadLetters|ConsumerExpiring|TableStale|SourceFailing)"}'
    wait_for(others, {"watched_strict": 1})

    for panel in json.loads((ROOT / "config/grafana-dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            text = re.sub(r"\$(job|table)", ".*", target["expr"]).replace("$__rate_interval", "1m")
            # No source answers here, so no table is ever proved equal. Another gauge stands in for that one.
            text = text.replace("varved_audit_proved_equal_timestamp_seconds", "varved_audit_failing")
            daemon.wait_for(f"an answer for {panel['title']}", lambda text=text: query(text))
