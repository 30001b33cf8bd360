"""Ratios as bars, against their marks, in SVG."""

import math
from dataclasses import dataclass
from html import escape

WIDTH, TOP, STEP = 800, 62, 26
PEER_X, LEFT, RIGHT = 222, 325, 690
TICK = 0.5
# It paints its own background, as a page's theme need not be the one that the browser prefers.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.paper { fill: #fff } .faint { fill: #59636e } .grid { stroke: #d1d9e0 }
.met { fill: #54aeff } .short { fill: #f0883e }
.must { stroke: #1f2328; stroke-width: 3 } .goal { stroke: #1f2328; stroke-width: 1.5; fill: none }
@media (prefers-color-scheme: dark) {
text { fill: #f0f6fc } .paper { fill: #0d1117 } .faint { fill: #9198a1 } .grid { stroke: #3d444d }
.met { fill: #1f6feb } .short { fill: #bd561d } .must, .goal { stroke: #f0f6fc }
}
"""


@dataclass(frozen=True)
class Bar:
    title: str
    peer: str
    ratio: float
    must_reach: float
    goal: float


def text(x, y, words, kind="", anchor="start"):
    place = f'x="{x:.1f}" y="{y + 4.5}" text-anchor="{anchor}"'
    return f'<text class="{kind}" {place}>{escape(words)}</text>'


def box(kind, x, y, width):
    return f'<rect class="{kind}" x="{x}" y="{y - 7}" width="{width:.1f}" height="14"/>'


def upright(kind, x, top, bottom):
    return f'<path class="{kind}" d="M{x:.1f} {top}V{bottom}"/>'


def must_mark(x, y):
    return upright("must", x, y - 10, y + 10)


def goal_mark(x, y):
    return f'<circle class="goal" cx="{x:.1f}" cy="{y}" r="4"/>'


def legend(y):
    yield text(16, y, "Speed, as a multiple of the peer's")
    yield from (box("met", LEFT, y, 18), text(LEFT + 24, y, "reached"))
    yield from (box("short", LEFT + 100, y, 18), text(LEFT + 124, y, "short"))
    yield from (must_mark(LEFT + 190, y), text(LEFT + 200, y, "must reach"))
    yield from (goal_mark(LEFT + 300, y), text(LEFT + 310, y, "goal"))


def draw(bars):
    largest = max(max(bar.ratio, bar.goal) for bar in bars)
    tick = TICK * math.ceil(largest / TICK / 8)
    ticks = math.ceil(largest / tick)
    scale = (RIGHT - LEFT) / (ticks * tick)
    bottom = TOP + STEP * len(bars) - STEP // 2
    height = bottom + 34
    parts = [f'<rect class="paper" width="{WIDTH}" height="{height}" rx="6"/>', *legend(24)]
    for ratio in (number * tick for number in range(ticks + 1)):
        x = LEFT + ratio * scale
        parts.append(upright("grid", x, TOP - STEP // 2, bottom))
        parts.append(text(x, bottom + 14, f"{ratio:g}", "faint", "middle"))
    for number, bar in enumerate(bars):
        y, met = TOP + number * STEP, bar.ratio >= bar.must_reach
        parts += [
            text(16, y, bar.title),
            text(PEER_X, y, bar.peer, "faint"),
            box("met" if met else "short", LEFT, y, bar.ratio * scale),
            must_mark(LEFT + bar.must_reach * scale, y),
            goal_mark(LEFT + bar.goal * scale, y),
            text(RIGHT + 18, y, f"{bar.ratio:.2f}{'' if met else ' short'}"),
        ]
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])
