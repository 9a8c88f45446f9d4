"""The results as a Markdown table, and as a chart."""

from dataclasses import dataclass

HEADER = (
    "| Row | nopad, ms | Fastest peer | Its ms | Speed-up | Of limit | Without torch |\n"
    "| --- | ---: | --- | ---: | ---: | ---: | ---: |"
)


@dataclass
class Result:
    name: str
    target: float
    peer: str | None
    seconds: dict[str, float]

    @property
    def ratio(self):
        return self.seconds[self.peer] / self.seconds["nopad"]

    def __str__(self):
        ours, limit, alone = map(self.seconds.get, ("nopad", "limit", "without torch"))
        if not self.peer:
            return f"| {self.name} | {ours * 1e3:.3g} | none installed | | | | |"
        cells = [
            self.name,
            f"{ours * 1e3:.3g}",
            self.peer,
            f"{self.seconds[self.peer] * 1e3:.4g}",
            f"{self.ratio:.2f}x",
            f"{limit / ours:.0%}" if limit else "",
            f"{alone / ours - 1:+.0%}" if alone else "",
        ]
        return f"| {' | '.join(cells)} |"


def draw(results, title, path):
    from matplotlib.figure import Figure

    results = [result for result in results if not result.peer.startswith("nopad")] or results
    height = -(-len(results) // 3)
    panels = [results[first : first + height] for first in range(0, len(results), height)]
    figure = Figure((4.2 * len(panels), 0.9 + 0.22 * height), dpi=110, layout="constrained")
    figure.suptitle(title)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        ratios = [result.ratio for result in panel]
        colours = ["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios]
        names = [result.name for result in panel]
        axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        for line, ratio in enumerate(ratios):
            axes.text(max(1, ratio), line, f" {ratio:.2f}x", va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.4, 2.5 * max(1, *ratios)), ylim=(height - 0.4, -0.6))
        ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100) if tick < 2.5 * max(1, *ratios)]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    with path.open("xb") as file:
        figure.savefig(file, format=path.suffix[1:])
