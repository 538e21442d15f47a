"""`experts.py | chart.py > docs/experts.svg` draws the README's chart. Needs matplotlib."""

import sys
from itertools import dropwhile, takewhile

import matplotlib.pyplot as plt

PANELS = {
    "Full training": ("transformers", "Ours"),
    "LoRA at rank 16": ("PEFT", "Six calls", "Our LoRA"),
}
LABELS = {"Six calls": "torch._grouped_mm by hand", "Ours": "te-compat", "Our LoRA": "te-compat"}
COLORS = ("#b8bec6", "#6e7781", "#0969da")


def read_times(lines):
    """Milliseconds by shape and contender, from the first table that has them."""
    table = dropwhile(lambda line: not line.startswith("| Shape | transformers"), lines)
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in takewhile(lambda line: line.startswith("|"), table)
    ]
    if not rows:
        raise SystemExit("Found no table of times. Pipe in the output of experts.py.")
    (_, *names), _, *rows = rows
    return {
        shape: {name: float(cell.split()[0]) for name, cell in zip(names, cells, strict=True)}
        for shape, *cells in rows
        if not shape.endswith("-small")  # whose times depend on the host
    }


def draw(times):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, (title, names) in zip(panels, PANELS.items(), strict=True):
        height = 0.8 / len(names)
        for at, (name, color) in enumerate(zip(names, COLORS[-len(names) :], strict=True)):
            places = [row - 0.4 + (at + 0.5) * height for row in range(len(times))]
            lengths = [by_name[name] for by_name in times.values()]
            bars = panel.barh(places, lengths, height, color=color, label=LABELS.get(name, name))
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.set_title(title)
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False, fontsize=8, loc="upper right")
    panels[0].set_yticks(range(len(times)), times)
    panels[0].invert_yaxis()
    figure.supxlabel("ms for an expert block, forward and backward, on an H200", fontsize=9)
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "te-compat", "font.size": 9})
    draw(read_times(sys.stdin)).savefig(sys.stdout, format="svg", metadata={"Date": None})
