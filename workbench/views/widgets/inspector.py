"""The explorer's close views of a run: its clients' data, and one client in one round."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets

from workbench.experiments.run import Run
from workbench.views.style import Picture
from workbench.views.widgets import results
from workbench.views.widgets.background import Background


class Canvas(ipywidgets.Image):
    """A place for a figure. Unlike an `Output`, any thread can draw in it."""

    def __init__(self) -> None:
        super().__init__(layout={"max_width": "100%", "align_self": "flex-start"})
        self.draw(None)

    def draw(self, picture: Picture | None) -> None:
        self.value = picture._repr_png_() if picture else b""
        self.layout.display = None if picture else "none"


class View(ipywidgets.VBox):
    """A figure and a text about a run, computed in the background while the view is open."""

    def __init__(self, background: Background, *controls: Any) -> None:
        self.canvas, self.text = Canvas(), ipywidgets.HTML("No run yet.")
        super().__init__([ipywidgets.HBox(controls), self.canvas, self.text])
        self._background = background
        self._run: Run | None = None

    def show(self, run: Run | None) -> None:
        self._run = run
        if run:
            self.text.value = results.notice("Working …")
            self._background.submit("view", self._fill)

    def describe(self, run: Run) -> tuple[Picture, str]:
        raise NotImplementedError

    def _fill(self, cancelled: Callable[[], bool]) -> None:
        if cancelled() or self._run is None:
            return
        try:
            picture, self.text.value = self.describe(self._run)
            self.canvas.draw(picture)
        except Exception as error:  # Nothing above this thread could show it.
            self.canvas.draw(None)
            self.text.value = results.explained(error)


class DataView(View):
    def describe(self, run: Run) -> tuple[Picture, str]:
        assert run.experiment
        clients = run.experiment.data
        sizes = clients.sizes
        text = f"{len(sizes)} clients, with {sizes.min():,} to {sizes.max():,} examples each."
        return clients.plot(), html.escape(text)


class Inspector(View):
    """Replays the chosen client in the chosen round."""

    def __init__(self, background: Background) -> None:
        self.round = ipywidgets.IntSlider(1, 1, 1, description="round", continuous_update=False)
        self.client = ipywidgets.Dropdown(description="client")
        super().__init__(background, self.round, self.client)
        self.round.observe(lambda _: self.show(self._run), "value")
        self.client.observe(lambda _: super(Inspector, self).show(self._run), "value")

    def show(self, run: Run | None) -> None:
        self._run = None  # The controls are about to move by themselves.
        if run:
            self.round.max, chosen = run.rounds, self.client.value
            cohort = list(run.records[self.round.value - 1].clients["client"])
            self.client.options = [(str(client), client) for client in cohort]
            self.client.value = chosen if chosen in cohort else cohort[0]
        super().show(run)

    def describe(self, run: Run) -> tuple[Picture, str]:
        replay, table = run.replay(self.round.value, self.client.value), run.clients
        cohort = results.as_html(table[table["round"] == replay.round])
        parts = f"{results.themed(replay._repr_html_())}{cohort}"
        return replay.plot(), f'<div style="display: flex; flex-wrap: wrap">{parts}</div>'
