"""The results as a Markdown table."""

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
