"""Interactive pieces for notebooks."""

from workbench.views.widgets.live import LiveCurves

__all__ = ["LiveCurves"]
