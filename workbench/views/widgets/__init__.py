"""Interactive pieces for notebooks."""

from workbench.views.widgets.laboratory import Explorer, explorer
from workbench.views.widgets.live import LiveCurves

__all__ = ["Explorer", "LiveCurves", "explorer"]
