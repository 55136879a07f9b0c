"""Draws the speed and the memory of the engines as two bar charts in one SVG."""

from html import escape

from report import Engine

PANEL, NAMES, BAR, ROW, TOP = 400, 115, 200, 30, 44


def panel(left: int, title: str, unit: str, values: dict[str, float]) -> list[str]:
    parts = [f'<text x="{left + 16}" y="28" font-weight="bold">{title}</text>']
    for number, (name, value) in enumerate(values.items()):
        x, y, width = left + NAMES, TOP + number * ROW, max(1, round(BAR * value / max(values.values())))
        colour = "#0969da" if name == "varved" else "#8c959f"
        parts += [
            f'<text x="{x - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{x}" y="{y}" width="{width}" height="20" fill="{colour}"/>',
            f'<text x="{x + width + 6}" y="{y + 15}">{value:,.0f}{unit}</text>',
        ]
    return parts


def draw(engines: list[Engine]) -> str:
    width, height = 2 * PANEL, TOP + len(engines) * ROW + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
        ' role="img" font-family="sans-serif" font-size="13" fill="#1f2328">',
        "<title>Changes a second and peak memory of each engine</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        *panel(0, "Changes a second (more is better)", "", {e.name: e.changes_per_second for e in engines}),
        *panel(PANEL, "Peak memory (less is better)", " MiB", {e.name: e.peak_mib for e in engines}),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"
