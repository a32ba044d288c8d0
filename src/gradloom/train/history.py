"""What `fit` returns."""

from gradloom.train.curves import chart_svg


class History(dict[str, list[float]]):
    """One value an epoch for each measure. In a notebook it shows itself as charts."""

    def _repr_html_(self) -> str | None:
        charts = [
            chart_svg("epoch", {key: list(enumerate(self[key], start=1)) for key in keys})
            for keys in self._pairs()
        ]
        return f"<div>{' '.join(charts)}</div>" if any(charts) else None

    def _pairs(self) -> list[list[str]]:
        """Each measure's name, with that of its validation where there is one."""
        pairs: dict[str, list[str]] = {}
        for key in self:
            measure = key.removeprefix("val_")
            pairs.setdefault(measure if measure in self else key, []).append(key)
        return list(pairs.values())
