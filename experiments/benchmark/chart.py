"""Draw the README's table of speeds as its chart."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    rows = re.findall(r"^\| (.*?) \|.*\| ([\d.]+)x \|$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    names, ratios = [name.replace("`", "") for name, _ in rows], [float(ratio) for _, ratio in rows]
    ax = (figure := Figure((8.5, 0.8 + 0.27 * len(rows)), layout="constrained")).subplots()
    ax.bar_label(ax.barh(names, ratios), fmt="%gx", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="times sooner than the peer", xlim=(0, 1.1 * max(ratios)), yinverted=True)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "figures" / "speed.png", dpi=90)
