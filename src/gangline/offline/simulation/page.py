"""A report as one HTML page that needs no script and no other file."""

import html
from collections.abc import Sequence

from gangline.formats.documents import printable
from gangline.offline.simulation import figures
from gangline.offline.simulation.figures import Figure, span, whole
from gangline.offline.simulation.report import Report, Result

# Told apart also with the common kinds of colour blindness.
_COLOURS = ("#2f7ed8", "#e69f00", "#009e73", "#cc79a7", "#8a7fd6", "#d55e00", "#56b4e9", "#8c8c8c")
_NAME_LENGTH = 28

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --dim: #5d6877; --line: #dde2e9;
  --card: #fff; --page: #f4f6f9 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --dim: #9aa5b4; --line: #323b48;
  --card: #1b222c; --page: #12171e } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1180px; margin: 0 auto; padding: 32px 20px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 } h2 { font-size: 18px; margin: 32px 0 0 }
p, li { color: var(--dim); margin: 2px 0 12px }
.cards { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
figure, .sheet { margin: 0; padding: 12px 14px; background: var(--card);
  border: 1px solid var(--line); border-radius: 8px }
figcaption { font-weight: 600; font-size: 14px; margin-bottom: 6px }
svg { display: block; width: 100% } text { font-size: 11.5px; fill: var(--ink) }
text.dim { fill: var(--dim) } line { stroke: var(--line) }
line.mark { stroke: var(--dim); stroke-dasharray: 3 3 }
figure ul { margin: 4px 0 0; padding-left: 18px } figure li { margin: 0; font-size: 13px }
strong { color: var(--ink) }
polyline { fill: none; stroke: var(--ink); stroke-width: 1.3; stroke-linejoin: round }
.sheet { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: 5px 10px; text-align: right; font-variant-numeric: tabular-nums;
  white-space: nowrap }
tr + tr { border-top: 1px solid var(--line) } th:first-child { text-align: left; font-weight: 400 }
"""


def render(report: Report) -> str:
    names = [result.policy for result in report.results]
    overall, waits, racks = figures.overall(report), figures.waits(report), figures.racks(report)
    medians = figures.median_waits(report)
    shares = sorted(figures.shares(report), key=lambda f: min(v or 0 for v in f.values))
    recoveries = figures.recoveries(report)
    priorities, queues = figures.waits_by_priority(report), figures.waits_by_queue(report)
    compared = [*overall, *recoveries, *waits, *priorities]
    top = max(report.gpus, *(max(result.whole_run_waiting_gpus) for result in report.results))
    sections = [
        _section(
            "Policies",
            "Each replayed the same jobs. A figure on which all tie is nobody's best.",
            [_policy(result, i, compared) for i, result in enumerate(report.results)],
        ),
        _section(
            "Overall",
            "Utilisation counts only work that was kept. Fairness is how much of its fair share "
            "the worst-served queue had. A job's delay is its end, less its submit time and its "
            "run time. A job that is stopped loses the work since its last checkpoint.",
            [_bars(figure, names, float(figure.say is figures.percent)) for figure in overall],
        ),
        _section(
            "Over time",
            "The whole run. The area is GPUs in use, and the line is GPUs that queued jobs ask "
            "for. The dashed line marks the last submission.",
            [_timeline(report, result, i, top) for i, result in enumerate(report.results)],
            "cards wide",
        ),
        _section(
            "After a node fails",
            "The time from the failure until all of a job's pods run again.",
            _on_one_scale(recoveries, names),
        ),
        _section(
            "Wait by job size",
            "All the time that a job spent queued, also after an eviction, over "
            f"{figures.job_counts(report) or 'no jobs'}.",
            _on_one_scale(waits, names) + _on_one_scale(medians, names),
        ),
        _section("Wait by priority", "The highest comes first.", _on_one_scale(priorities, names)),
        _section("Wait by queue", "The longest comes first.", _on_one_scale(queues, names)),
        _section(
            "Racks spanned",
            "The mean for a job. Fewer racks keep its traffic off the spine.",
            _on_one_scale(racks, names),
        ),
        _section(
            "Fair share by queue",
            "How much of its fair share a queue had while it wanted it, worst served first.",
            [_bars(figure, names, 1.0) for figure in shares[: figures.MOST_SHOWN]],
        ),
        _table(names, [*compared, *queues, *medians, *racks], figures.pools(report)),
    ]
    notes = "".join(f"<li>{_text(note)}</li>" for note in figures.notes(report))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Gangline simulation</title><style>{_STYLE}</style></head><body>"
        f"<h1>Scheduling policies compared</h1><p>{_text(figures.headline(report))}.<br>"
        f"{_text(report.input)} {figures.failures(report)}</p>"
        f"{notes and f'<ul>{notes}</ul>'}{''.join(sections)}</body></html>\n"
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _section(title: str, about: str, cards: list[str], style: str = "cards") -> str:
    body = f'<h2>{title}</h2><p>{about}</p><div class="{style}">{"".join(cards)}</div>\n'
    return body if cards else ""


def _policy(result: Result, index: int, compared: list[Figure]) -> str:
    best = "".join(
        f"<li>{_text(figure.title)}: <strong>{figure.texts[index]}</strong>"
        f"{' (tied)' * (len(figure.best) > 1)}</li>"
        for figure in sorted(compared, key=lambda figure: len(figure.best))
        if index in figure.best
    )
    return (
        f'<figure style="border-top: 4px solid {_colour(index)}">'
        f"<figcaption>{_text(result.policy)}</figcaption>"
        f"<p>{_text(result.about[:1].upper() + result.about[1:])}.</p>"
        f"{best and f'<strong>Best at</strong><ul>{best}</ul>'}</figure>"
    )


def _card(title: str, width: int, height: int, shapes: Sequence[str]) -> str:
    return (
        f"<figure><figcaption>{_text(title)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{_text(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _on_one_scale(some: list[Figure], names: list[str]) -> list[str]:
    top = max((value or 0 for figure in some for value in figure.values), default=0)
    return [_bars(figure, names, top) for figure in some]


def _bars(figure: Figure, names: list[str], top: float = 0.0) -> str:
    top = top or max(value or 0 for value in figure.values) or 1
    shapes = []
    for i, (name, value, text) in enumerate(zip(names, figure.values, figure.texts, strict=True)):
        y, width = 30 * i, 250 * min((value or 0) / top, 1)
        short = name if len(name) <= _NAME_LENGTH else f"…{name[-_NAME_LENGTH:]}"
        shapes.append(
            f'<g><title>{_text(name)}: {text}</title><text class="dim" y="{y + 11}">{_text(short)}'
            f'</text><text x="250" y="{y + 11}" text-anchor="end" font-weight="600">{text}</text>'
            f'<rect y="{y + 16}" width="250" height="8" rx="2" fill="var(--line)" opacity=".5"/>'
            f'<rect y="{y + 16}" width="{width:.1f}" height="8" rx="2" fill="{_colour(i)}"/></g>'
        )
    return _card(figure.title, 250, 30 * len(names) - 4, shapes)


def _timeline(report: Report, result: Result, index: int, top: float) -> str:
    left, right, floor, height = 44, 516, 150, 140

    def y(gpus: float) -> float:
        return round(floor - height * gpus / top, 1)

    def points(values: list[float]) -> str:
        step = (right - left) / (len(values) - 1)
        return " ".join(f"{left + i * step:.1f},{y(value)}" for i, value in enumerate(values))

    shapes = []
    for gpus in (0, report.gpus, *([top] if top > 1.25 * report.gpus else [])):
        shapes.append(
            f'<line x1="{left}" x2="{right}" y1="{y(gpus)}" y2="{y(gpus)}"/><text class="dim" '
            f'x="{left - 6}" y="{y(gpus) + 4}" text-anchor="end">{whole(gpus)}</text>'
        )
    for part, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        shapes.append(
            f'<text class="dim" x="{left + part * (right - left)}" y="{floor + 16}" '
            f'text-anchor="{anchor}">{span(part * report.whole_run_seconds)}</text>'
        )
    area = f"{left},{floor} {points(result.whole_run_busy_gpus)} {right},{floor}"
    shapes.append(f'<polygon points="{area}" fill="{_colour(index)}" opacity=".55"/>')
    shapes.append(f'<polyline points="{points(result.whole_run_waiting_gpus)}"/>')
    if 0 < report.last_submit_seconds < report.whole_run_seconds:
        x = round(left + (right - left) * report.last_submit_seconds / report.whole_run_seconds, 1)
        shapes.append(f'<line class="mark" x1="{x}" x2="{x}" y1="{floor - height}" y2="{floor}"/>')
    title = f"{result.policy}: the last job ends after {span(result.makespan_seconds)}"
    return _card(title, 520, 170, shapes)


def _table(names: list[str], rows: list[Figure], unranked: list[Figure]) -> str:
    """The best in each row is bold."""
    head = "".join(f'<th scope="col">{_text(name)}</th>' for name in names)
    body = "".join(
        f'<tr><th scope="row">{_text(row.title)}</th>'
        f"{_cells(row, row.best if row in rows else [])}</tr>"
        for row in (*rows, *unranked)
    )
    table = f"<table><tr><th></th>{head}</tr>{body}</table>"
    return f'<h2>All figures</h2><p>The best in a row is bold.</p><div class="sheet">{table}</div>'


def _cells(figure: Figure, bold: list[int]) -> str:
    texts = (
        f"<strong>{text}</strong>" if i in bold else text for i, text in enumerate(figure.texts)
    )
    return "".join(f"<td>{text}</td>" for text in texts)
