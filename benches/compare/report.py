"""The figures of a benchmark, as Markdown and as JSON."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from varved import MEMORY_MIB, Run


@dataclass
class Goal:
    work: str
    goal: str
    measured: str
    value: float
    met: bool


@dataclass
class Figure:
    work: str
    measured: str
    values: dict[str, float]


@dataclass
class Engine:
    name: str
    changes_per_second: float
    peak_mib: float


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}, {gib:.0f} GiB"


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


@dataclass
class Report:
    settings: dict[str, object]
    machine: str = field(default_factory=machine)
    goals: list[Goal] = field(default_factory=list)
    engines: list[Engine] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def record(self, run: Run) -> Run:
        """Every run of the daemon counts towards the goal for memory."""
        self.runs.append(run)
        return run

    def at_least(self, work: str, goal: float, ratio: float) -> None:
        self.goals.append(Goal(work, f"at least {goal:.3g}x", f"{ratio:.2f}x", ratio, ratio >= goal))

    def under(self, work: str, goal: str, limit_s: float, seconds: float) -> None:
        limit = f"under {goal}, {limit_s * 1000:,.0f} ms"
        self.goals.append(Goal(work, limit, f"{seconds * 1000:,.0f} ms", seconds, seconds < limit_s))

    def figure(self, work: str, template: str, **values: float) -> None:
        self.figures.append(Figure(work, template.format(**values), values))

    def speed(self, work: str, count: int, run: Run, unit: str = "changes") -> None:
        self.figure(
            work,
            f"{{per_second:,.0f}} {unit}/s: {{seconds:.2f}} s, {{cpu_seconds:.1f}} CPU s, {{peak_mib:.0f}} MiB, "
            "{commits} commits, {compactions} compactions",
            per_second=count / run.seconds,
            seconds=run.seconds,
            cpu_seconds=run.cpu_seconds,
            peak_mib=run.peak_mib,
            commits=len(run.commits),
            compactions=run.compactions,
        )

    def judge_memory(self) -> None:
        if self.runs:
            worst = max(self.runs, key=lambda run: run.peak_mib)
            work, measured = (
                f"Resident memory in all {len(self.runs)} runs",
                f"{worst.peak_mib:.0f} MiB ({worst.label})",
            )
            self.goals.append(
                Goal(work, f"within {MEMORY_MIB} MiB", measured, worst.peak_mib, worst.peak_mib <= MEMORY_MIB)
            )

    def markdown(self) -> str:
        goals = [[goal.work, goal.goal, goal.measured, "yes" if goal.met else "**no**"] for goal in self.goals]
        engines = [[e.name, f"{e.changes_per_second:,.0f}", f"{e.peak_mib:,.0f} MiB"] for e in self.engines]
        parts = [
            "{rows:,} rows, {changes:,} changes, seed {seed}, ".format(**self.settings) + f"on {self.machine}.",
            table(["Work", "Goal", "Measured", "Met"], goals),
            table(["Engine", "Changes/s", "Peak memory"], engines),
            table(["Work", "Measured"], [[figure.work, figure.measured] for figure in self.figures]),
            *self.notes,
            *(f"**{name} failed:** {why}" for name, why in self.failures.items()),
        ]
        return "\n\n".join(part for part in parts if part)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
