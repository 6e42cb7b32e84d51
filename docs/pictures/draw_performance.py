"""Draw the first table of docs/design/performance.md: `python docs/pictures/draw_performance.py`.

It needs matplotlib, which `make bench` installs in `.venv-peers`.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
ROW = re.compile(r"^\| (?P<work>[^|]+) \| (?P<peer>[^|]+) \| (?:\*\*)?(?P<ratio>[\d.]+)×", re.MULTILINE)
BLUE = "#1f6feb"
GREY = "#57606a"


def main() -> None:
    page = (HERE.parent / "design" / "performance.md").read_text("utf-8")
    first_section = page.partition("\n## ")[0].replace("`", "")
    rows = sorted(ROW.finditer(first_section), key=lambda row: float(row["ratio"]))
    ratios = [float(row["ratio"]) for row in rows]

    figure = Figure(figsize=(9, 0.36 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["work"] for row in rows], ratios, color=BLUE, height=0.7)
    axes.bar_label(bars, [f" {row['ratio']}×  {row['peer']}" for row in rows])
    axes.axvline(1, color=GREY, linewidth=1, linestyle=":")
    axes.set_xticks([1], ["as fast"], color=GREY)
    axes.set(xlim=(0, 1.35 * max(ratios)), ylim=(-0.6, len(rows) - 0.4))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("How many times as fast Patchwell is", fontweight="bold")
    figure.savefig(HERE / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
