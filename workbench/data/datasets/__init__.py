"""Named data sets, each as `(train, test)`.

Both are `FederatedData` where the data has natural clients, and otherwise `(x, y)`. `digits` and
`synthetic` work offline. The others look in the folder named by `WORKBENCH_DATA`, then in the
user's cache, and then download.
"""

from workbench.data.datasets.heart import heart_disease
from workbench.data.datasets.images import fashion_mnist, mnist, mnist_writers
from workbench.data.datasets.offline import digits, synthetic
from workbench.data.datasets.plays import shakespeare

__all__ = [
    "digits",
    "fashion_mnist",
    "heart_disease",
    "mnist",
    "mnist_writers",
    "shakespeare",
    "synthetic",
]
