"""Draws the README's picture from the table "Beside peers" in docs/performance.md.

.venv/bin/python benchmarks/draw_peers.py [picture]

It needs Matplotlib, from the `notebooks` extra.
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TITLE = "jax-runner's speed beside its peers, on two CPU cores"
CAPTION = "SmolLM2-135M in bfloat16. Above 1, jax-runner is faster. Lines show the range of three rounds."
TIMES = "\N{MULTIPLICATION SIGN}"
RATIO = re.compile(rf"([\d.]+){TIMES} \(([\d.]+) to ([\d.]+)\)")
FASTER, SLOWER = "#2a6fbb", "#d9822b"


def read_table() -> list[list[str]]:
    """Returns the cells of the header and of each row."""
    section = (DOCS / "performance.md").read_text().partition("## Beside peers\n")[2].partition("\n#")[0]
    rows = [line.replace("`", "") for line in section.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def draw_bar(axes: plt.Axes, row: int, cell: str) -> None:
    """Draws a cell's ratio and its range."""
    if not cell:
        axes.text(0.05, row, "not run", va="center", color="grey")
        return
    [(label, lowest, highest)] = RATIO.findall(cell)
    ratio = float(label)
    axes.barh(row, ratio, height=0.6, color=FASTER if ratio >= 1 else SLOWER)
    axes.hlines(row, float(lowest), float(highest), color="black")
    axes.text(max(float(highest), 1) + 0.08, row, f"{label}{TIMES}", va="center")


def main(picture: str | Path = DOCS / "peers.svg") -> None:
    (_, _, *peers), *rows = read_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers"})  # text stays text, and ids repeat
    figure, panels = plt.subplots(1, len(peers), figsize=(8, 2.7), sharex=True, sharey=True, layout="constrained")
    for column, (axes, peer) in enumerate(zip(panels, peers, strict=True), start=2):
        for row, cells in enumerate(rows):
            draw_bar(axes, row, cells[column])
        axes.axvline(1, color="grey", linestyle="--", linewidth=1)
        axes.set_title(f"Against {peer}", fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.18)
    panels[0].set_yticks(range(len(rows)), [cells[0] for cells in rows])
    panels[0].invert_yaxis()
    figure.suptitle(TITLE, fontweight="bold")
    figure.supxlabel(CAPTION, fontsize=9)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
