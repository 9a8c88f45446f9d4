"""Draw the table that `python -m benchmarks` printed, from any text that holds it."""

import argparse
from itertools import takewhile
from pathlib import Path

from nopad.tensors.text import read_text

_ROWS_PER_PANEL = 40
_TICKS = 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200


def read_table(text):
    """Each row's name, peer and speed-up, but for those that compare nopad with itself."""
    lines = takewhile(bool, "".join(text.partition("| Row |")[1:]).splitlines())
    names, *cells = [[cell.strip() for cell in line.split("|")] for line in lines] or [[]]
    rows = [dict(zip(names, row, strict=False)) for row in cells]
    return [
        (row["Row"], row["Fastest peer"], float(row["Speed-up"][:-1]))
        for row in rows
        if row.get("Speed-up", "").endswith("x") and not row["Fastest peer"].startswith("nopad")
    ]


def new_image(name):
    """The type of an argument that names a chart."""
    path = Path(name)
    if path.exists() or path.suffix not in (".svg", ".png") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"must name a new .svg or .png in a folder that exists, but is {path}"
        )
    return path


def draw(rows, where, path):
    from matplotlib.figure import Figure

    count = -(-len(rows) // _ROWS_PER_PANEL)
    height = -(-len(rows) // count)
    figure = Figure((5.6 * count, 0.9 + 0.22 * height), dpi=110, layout="constrained")
    figure.suptitle(f"nopad's speed-up over the fastest peer, on {where}")
    for number, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        names, peers, ratios = zip(*rows[number * height :][:height], strict=True)
        colours = ["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios]
        axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        for line, ratio in enumerate(ratios):
            axes.text(max(1, ratio), line, f" {ratio:.2f}x", va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        low, high = 0.8 * min(1, *ratios), 1.5 * max(1, *ratios) ** 1.2
        axes.set(xscale="log", xlim=(low, high), ylim=(height - 0.4, -0.6))
        ticks = [tick for tick in _TICKS if low < tick < high]
        axes.set_xticks(ticks, [f"{tick}" for tick in ticks])
        axes.minorticks_off()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        beside = axes.secondary_yaxis("right")
        beside.set_yticks(range(len(peers)), peers, fontsize=7, color="dimgrey")
        beside.tick_params(length=0)
        beside.spines["right"].set_visible(False)
    with path.open("xb") as file:
        figure.savefig(file, format=path.suffix[1:])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("table", type=Path, help="a run's saved output, or docs/performance.md")
    parser.add_argument("chart", type=new_image, help="a new .svg or .png")
    parser.add_argument("--where", default="2 CPU threads", help="the end of the title")
    args = parser.parse_args()
    if not (rows := read_table(read_text(args.table))):
        parser.error(f"{args.table} holds no table that `python -m benchmarks` printed")
    draw(rows, args.where, args.chart)


if __name__ == "__main__":
    main()
