"""Named data sets. Each gives `(train, test)`: `FederatedData` where the data has natural
clients, and otherwise `(x, y)`."""

from workbench.data.datasets.offline import digits, synthetic

__all__ = ["digits", "synthetic"]
