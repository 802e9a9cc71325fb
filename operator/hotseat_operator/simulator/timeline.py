"""Who had which GPU when: a stretch of a run as rows of spans, drawn in characters or as SVG."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass
from xml.etree import ElementTree

from hotseat_engine.contract import State
from hotseat_operator.simulator.replay import Change, Run


class Doing(enum.Enum):
    """What a replica is doing. Each value is the character and the colour that draw it."""

    SERVING = "█", "#2a7d4f"
    WAITING = "░", "#e0a030"
    LOADING = "▒", "#b5443c"
    IDLE = "─", "#c9d6cf"


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    doing: Doing


@dataclass(frozen=True)
class Timeline:
    start: float
    end: float
    # The rows are keyed by GPU and model. A replica that neither had nor wanted a turn has no row.
    rows: dict[tuple[str, str], list[Span]]


def busiest_start(run: Run, seconds: float) -> float:
    """The start of the stretch of this length in which most turns began."""
    turns = Counter(each.time // seconds for each in run.changes if _doing(each) == Doing.SERVING)
    return turns.most_common(1)[0][0] * seconds


def timeline(run: Run, start: float, seconds: float) -> Timeline:
    end = start + seconds
    changes: dict[tuple[str, str], list[Change]] = defaultdict(list)
    for change in run.changes:
        changes[change.gpu, change.model].append(change)
    rows = {}
    for key, own in sorted(changes.items()):
        ends = [*(change.time for change in own[1:]), end]
        spans = [
            Span(max(change.time, start), min(until, end), doing)
            for change, until in zip(own, ends, strict=True)
            if (doing := _doing(change)) and max(change.time, start) < min(until, end)
        ]
        if spans:
            rows[key] = spans
    return Timeline(start, end, rows)


def as_text(stretch: Timeline, width: int) -> str:
    labels = [f"{gpu} {model}"[:32] for gpu, model in stretch.rows]
    margin = max(map(len, labels), default=0) + 1
    columns = max(width - margin, 20)
    scale = columns / (stretch.end - stretch.start)
    left, right = _clock(stretch.start), _clock(stretch.end)
    drawn = [" " * margin + left + right.rjust(columns - len(left))]
    for label, spans in zip(labels, stretch.rows.values(), strict=True):
        cells: list[dict[Doing, float]] = [defaultdict(float) for _ in range(columns)]
        for span in spans:
            first, last = (span.start - stretch.start) * scale, (span.end - stretch.start) * scale
            for column in range(int(first), min(int(last) + 1, columns)):
                if (covered := min(last, column + 1) - max(first, column)) > 0:
                    cells[column][span.doing] += covered
        marks = (max(cell, key=cell.__getitem__).value[0] if cell else " " for cell in cells)
        drawn.append((label.ljust(margin) + "".join(marks)).rstrip())
    legend = "  ".join(f"{doing.value[0]} {doing.name.lower()}" for doing in Doing)
    return "\n".join([*drawn, " " * margin + legend])


def as_svg(stretch: Timeline) -> str:
    pitch, plot = 16, 900
    margin = 20 + 8 * max((len(gpu) + len(model) for gpu, model in stretch.rows), default=0)
    scale, bottom = plot / (stretch.end - stretch.start), pitch * (len(stretch.rows) + 2)
    frame = {"width": str(margin + plot + 60), "height": str(bottom + 2 * pitch)}
    svg = ElementTree.Element("svg", frame, xmlns="http://www.w3.org/2000/svg", style="font: 12px monospace")

    def add(tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
        element = ElementTree.SubElement(svg, tag, {name: str(value) for name, value in attributes.items()})
        element.text = text
        return element

    add("rect", fill="white", **frame)
    add("text", "simulated", x=4, y=pitch)
    for tick in range(7):
        x = margin + tick * plot / 6
        add("text", _clock(stretch.start + (x - margin) / scale), x=x, y=pitch)
        add("line", x1=x, x2=x, y1=pitch + 4, y2=bottom, stroke="#ddd")
    for row, ((gpu, model), spans) in enumerate(stretch.rows.items(), 2):
        add("text", f"{gpu} {model}", x=4, y=row * pitch + 6)
        for span in spans:
            x, length = margin + (span.start - stretch.start) * scale, (span.end - span.start) * scale
            bar = add("rect", x=f"{x:.1f}", y=row * pitch - 4, width=f"{length:.1f}", height=pitch - 4)
            bar.set("fill", span.doing.value[1])
            title = ElementTree.SubElement(bar, "title")
            title.text = f"{span.doing.name.lower()} {span.end - span.start:.2f}s"
    for place, doing in enumerate(Doing):
        add("rect", x=margin + 100 * place, y=bottom + 6, width=12, height=12, fill=doing.value[1])
        add("text", doing.name.lower(), x=margin + 100 * place + 16, y=bottom + pitch)
    return ElementTree.tostring(svg, encoding="unicode")


def _doing(change: Change) -> Doing | None:
    if change.state == State.AWAKE:
        return Doing.SERVING if change.busy else Doing.IDLE
    if change.state == State.LOADING:
        return Doing.LOADING
    return Doing.WAITING if change.busy else None


def _clock(seconds: float) -> str:
    return f"{round(seconds, 1):.10g}s"
