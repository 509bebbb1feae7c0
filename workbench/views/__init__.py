"""Plots and widgets. Nothing else in the package imports this until a plot is asked for."""

from workbench.views.style import PALETTE, color, figure, legend, plain, show

__all__ = ["PALETTE", "color", "figure", "legend", "plain", "show"]
