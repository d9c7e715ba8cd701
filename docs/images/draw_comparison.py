"""Draws the first table of the performance page: python docs/images/draw_comparison.py > picture.svg"""

import re
from pathlib import Path

ENGINES = {"Headrace": "#1f6fb2", "OpenVINO": "#8c959f", "vLLM": "#c2571a"}
LEFT, WIDTH, TOP, BAR = 70, 560, 34, 14
GROUP = BAR * (len(ENGINES) + 1)


def loads_of(page):
    """Each load's seconds, in the order of ENGINES."""
    rows = re.findall(r"^\| (\w+) \|[^|]*\| ([\d.]+) s \| ([\d.]+) s \| ([\d.]+) s \|", page, re.MULTILINE)
    return {load: [float(each) for each in seconds] for load, *seconds in rows}


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="#24292f">{words}</text>'


def draw(loads):
    speeds = {load: [min(times[1:]) / each for each in times] for load, times in loads.items()}
    scale = WIDTH / max(map(max, speeds.values()))
    size = f'width="{LEFT + WIDTH + 120}" height="{TOP + GROUP * len(loads)}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield text(LEFT, 18, "Speed, with the faster of OpenVINO and vLLM as 1")
    for group, (load, ratios) in enumerate(speeds.items()):
        top = TOP + GROUP * group
        yield text(LEFT - 8, top + 2 * BAR - 4, load, "end")
        for row, ((engine, colour), ratio) in enumerate(zip(ENGINES.items(), ratios, strict=True)):
            y, width = top + BAR * row, ratio * scale
            yield f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'
            yield text(LEFT + width + 6, y + BAR - 4, f"{ratio:.2f} {engine}")
    yield "</svg>"


if __name__ == "__main__":
    page = Path(__file__).parent.parent / "reference/performance.md"
    print(*draw(loads_of(page.read_text())), sep="\n")
