"""A round: the scripts of many seeds side by side, with one connector for each database and one daemon."""

import datetime as dt
import random
import re
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

from harness import json_lines, rig

from . import comparison, faults
from .connector import Connector
from .mysql import MysqlDatabase
from .postgres import PostgresDatabase
from .scripts import Script, Step

DATABASES = {"postgres": PostgresDatabase, "mysql": MysqlDatabase}
# About one commit, so that some steps share a commit and others do not.
STEP_S = 0.8
# The daemon reads a table's definition soon after the table's first commit.
LEARNING_S = 4
HEALING_DEADLINE_S = 90
SHOWN_LOG_LINES, SHOWN_CHARACTERS = 25, 400


def now():
    return dt.datetime.now(dt.UTC)


def spread(script, length):
    """Its steps with empty ones between, so that a short script lasts as long as the round."""
    rng, steps = random.Random(script.seed), deque(script.steps)
    while len(steps) < length:
        steps.insert(rng.randrange(len(steps)), Step([]))
    return steps


class Round:
    def __init__(self, seeds, lake, kafka):
        self.seeds, self.lake, self.kafka = seeds, lake, kafka
        self.scripts = [Script(seed) for seed in seeds]
        longest = max(len(script.steps) for script in self.scripts)
        self.faults = faults.plan(seeds[0], longest)
        length = longest + faults.MOST_STEPS_IN_A_FAULT * len(self.faults)
        self.steps_left = {script: spread(script, length) for script in self.scripts}
        self.databases, self.connectors, self.daemon = {}, [], None
        # For each script, what was done to its table and around it, as SQL.
        self.journals = defaultdict(list)

    def play(self):
        """Returns the problems of each script that has any."""
        self.start()
        problems = self.wait_until_equal(self.scripts, "first_layout")
        time.sleep(LEARNING_S)
        self.run_scripts()
        loaded = [script for script in self.scripts if script not in problems]
        problems = {script: [f"before any step, {line}" for line in lines] for script, lines in problems.items()}
        problems |= self.wait_until_equal(loaded, "last_layout")
        problems |= self.audit([script for script in loaded if script not in problems])
        # A table must also stay equal: a late repair or a repeated event could undo it.
        return problems | self.check([script for script in loaded if script not in problems], "last_layout")

    def start(self):
        rig("start", "connect")
        for service in sorted({script.dialect.service for script in self.scripts}, reverse=True):
            rig("start", service)
            # The servers may have seen this round before.
            self.databases[service] = DATABASES[service](f"{service}{self.seeds[0]}at{time.time_ns() // 10**6}")
        for script in self.scripts:
            self.execute(script, script.setup)
        for database in self.databases.values():
            self.connectors.append(Connector(database, self.kafka))
            self.connectors[-1].create()
        for connector in self.connectors:
            connector.wait_for_snapshot()
        self.configure()
        self.daemon = self.lake.start()

    def configure(self):
        """The first database is the `[source]`, and the tables of the other name their own."""
        groups, tables = defaultdict(list), []
        for script in self.scripts:
            groups[self.database(script), script.has_history].append(script.name)
        first = next(iter(self.databases.values()))
        for (database, has_history), names in groups.items():
            pattern = rf"{database.name}\.[^.]+\.({'|'.join(names)})_.*"
            table = {"topic_pattern": pattern, "name": "{1}", "commit_interval": "1s", "history": has_history}
            tables.append(table if database is first else table | {"source": database.reader_url})
        self.lake.configure(*tables, source={"url": first.reader_url})

    def database(self, script):
        return self.databases[script.dialect.service]

    def execute(self, script, step):
        if step.statements:
            self.journals[script].append(f"-- {now():%T.%f}")
        for statement in step.statements:
            self.journals[script].append(f"{statement};")
            try:
                self.database(script).execute(statement)
            except Exception as error:
                error.add_note(f"The script of seed {script.seed} is wrong: {statement}")
                raise

    def note(self, text):
        for script in self.scripts:
            self.journals[script].append(f"-- {now():%T.%f} {text}")

    def advance(self, holds=lambda _step: False):
        """Runs the next step of every script but its last, which comes after all faults."""
        end = time.monotonic() + STEP_S
        due = {script: steps[0] for script, steps in self.steps_left.items() if len(steps) > 1 and not holds(steps[0])}
        waiting = {self.database(script) for script, step in due.items() if step.needs_empty_log}
        for connector in self.connectors:
            if connector.exists and connector.database in waiting:
                connector.catch_up()
        for script in due:
            self.execute(script, self.steps_left[script].popleft())
        time.sleep(max(0, end - time.monotonic()))

    def run_scripts(self):
        done = 0
        while self.faults or any(len(steps) > 1 for steps in self.steps_left.values()):
            if fault := self.faults.pop(done, None):
                self.note(f"{fault.__name__} begins")
                fault(self)
                self.note(f"{fault.__name__} ends")
            self.advance()
            done += 1
        for script, steps in self.steps_left.items():
            self.execute(script, steps.popleft())

    def wait_until_equal(self, scripts, layout):
        """Returns the problems that are left at the deadline."""
        for connector in self.connectors:
            connector.catch_up()
        deadline = time.monotonic() + HEALING_DEADLINE_S
        while (problems := self.check(scripts, layout)) and time.monotonic() < deadline:
            scripts = list(problems)
            time.sleep(1)
        return problems

    def check(self, scripts, layout):
        assert self.daemon.process.poll() is None, f"the daemon exited with {self.daemon.process.returncode}"
        listing = self.lake.varved("status", "--config", self.lake.config, "--format", "jsonl", status=None)
        reports = {report["name"]: report for report in json_lines(listing.stdout.decode())}
        problems = {}
        for script in scripts:
            if script.name not in reports:
                problems[script] = ["there is no table"]
            elif found := [
                *self.status_problems(reports[script.name]),
                *self.compare(script, getattr(script, layout)),
            ]:
                problems[script] = found
        return problems

    def status_problems(self, report):
        table = self.lake.table(report["name"])
        if report["state"] != "running":
            yield f"the table is {report['state']}: {report['reason']}"
        if report["dead_letters"]:
            letters = table.listing("dead-letters list")
            yield f"{report['dead_letters']} dead letters: {sorted({letter['reason'] for letter in letters})[:3]}"
        if not report["topic"]:
            return
        # A repair can make a table equal while older events are still to come.
        stored = self.kafka.committed(self.lake.group, report["topic"])
        if stored != (ends := self.kafka.ends(report["topic"])):
            yield f"the table has read its topic to {stored}, and not to {ends}"

    def compare(self, script, layout):
        try:
            table = self.lake.table(script.name).read()
            history = self.lake.table(f"{script.name}_history").read("--meta") if script.has_history else None
        except AssertionError as failure:
            return [str(failure)]
        problems = comparison.against_source(layout, self.database(script).execute(layout.query), table)
        if problems or history is None:
            return problems
        was_rekeyed = any(re.match("ALTER .*(PRIMARY KEY|DROP CONSTRAINT)", line) for line in self.journals[script])
        return comparison.against_history(layout, table, history, was_rekeyed)

    def audit(self, scripts):
        """The tables equal their sources, so whatever the audit finds is a false alarm."""

        def run(script):
            return self.lake.table(script.name).do("audit", "--config", self.lake.config, status=None)

        # An audit mostly waits for a heartbeat.
        with ThreadPoolExecutor(8) as pool:
            audits = dict(zip(scripts, pool.map(run, scripts), strict=True))
        return {
            script: [f"the audit exited with {done.returncode}:\n{done.stdout.decode()[:1500]}{done.stderr[-1500:]}"]
            for script, done in audits.items()
            if done.returncode
        }

    def log_lines(self, script):
        about_it = re.compile(rf"\b{script.name}(_\w*)?\b")
        lines = [line for daemon in self.lake.daemons for line in daemon.log.splitlines() if about_it.search(line)]
        return [line for line in lines if " DEBUG " not in line]

    def describe(self, script, problems):
        history = ", with history" if script.has_history else ""
        details = [*self.journals[script], "", *self.log_lines(script)[-SHOWN_LOG_LINES:]]
        shown = [line[: 1500 if line.startswith("CREATE") else SHOWN_CHARACTERS] for line in details]
        return "\n".join([f"=== seed {script.seed}, on {script.dialect.service}{history}", *problems, "", *shown, ""])

    def close(self):
        for script, journal in self.journals.items():
            (self.lake.folder / f"{script.name}.sql").write_text("\n".join(journal) + "\n")
        for daemon in self.lake.daemons:
            daemon.kill()
        for connector in self.connectors:
            connector.close()
        for database in self.databases.values():
            database.session.close()
