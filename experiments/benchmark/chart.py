"""Draw the README's table of speeds as its chart."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    pattern = r"^\| (.*?) \|.*\| ([\d.]+)x \|.*\| ([\d.]+)x \|$"
    names, first, later = zip(*re.findall(pattern, (ROOT / "README.md").read_text("utf-8"), re.MULTILINE), strict=True)
    ratios = {"first fit": list(map(float, first)), "later fit": list(map(float, later))}
    ax = (figure := Figure((8.5, 0.8 + 0.45 * len(names)), layout="constrained")).subplots()
    for bars in ax.grouped_bar(ratios, tick_labels=names, orientation="horizontal").bar_containers:
        ax.bar_label(bars, fmt="%gx", padding=3)
    ax.legend(frameon=False, loc="lower right")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="times sooner than the peer", xlim=(0, 1.1 * max(ratios["later fit"])), yinverted=True)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "figures" / "speed.png", dpi=90)
