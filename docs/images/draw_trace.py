"""Draws some steps of a trace as an SVG: python docs/images/draw_trace.py TRACE FIRST_STEP > picture.svg"""

import json
import sys
from pathlib import Path

STEPS = 4
LEFT, WIDTH, TOP, ROW = 150, 730, 12, 26
COLOURS = ["#1f6fb2", "#c2571a", "#2e8555", "#8250b5"]


def lanes_of(events):
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {
        name: [event for event in events if event["ph"] == "X" and event["tid"] == lane]
        for lane, name in names.items()
    }


def step_of(span):
    number = span["args"]["number"]
    return number // 2 if span["name"] == "upload" else number  # A step uploads its batch, and its draws.


def text(x, y, words, anchor, colour="#24292f"):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def draw(lanes, first_step):
    forwards = [span for span in lanes["compute stream"] if span["name"] == "forward"]
    start, stop = forwards[first_step]["ts"], forwards[first_step + STEPS]["ts"]
    start -= (stop - start) // 40
    bottom = TOP + ROW * len(lanes)

    def x_of(moment):
        return LEFT + WIDTH * (min(max(moment, start), stop) - start) / (stop - start)

    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 24}" height="{bottom + 26}"'
    yield ' font-family="sans-serif" font-size="12">'
    yield f'<rect width="{LEFT + WIDTH + 24}" height="{bottom + 26}" fill="white"/>'
    for row, (lane, spans) in enumerate(lanes.items()):
        y = TOP + ROW * row
        yield f'<rect x="{LEFT}" y="{y}" width="{WIDTH}" height="20" fill="#f0f2f4"/>'
        yield text(LEFT - 8, y + 14, lane.replace("_", " "), "end")
        for span in spans:
            if span["ts"] + span["dur"] < start or span["ts"] >= stop:
                continue
            x, step = x_of(span["ts"]), step_of(span)
            width = max(2, x_of(span["ts"] + span["dur"]) - x - 1)  # The shortest still show.
            colour = COLOURS[step % len(COLOURS)]
            yield f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>'
            if width > 90:
                label = span["name"] if lane == "compute stream" else "waits for"
                yield text(x + width / 2, y + 14, f"{label} {step}", "middle", "white")
    for milliseconds in range(0, (stop - start) // 1000 + 1, 5):
        yield text(x_of(start + 1000 * milliseconds), bottom + 12, f"{milliseconds} ms", "middle")
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(lanes_of(json.loads(Path(sys.argv[1]).read_text())), int(sys.argv[2])), sep="\n")
