"""Pictures fit for a paper. Each function returns a matplotlib figure."""

from advnoise.plot.charts import accuracy, curves, transfer
from advnoise.plot.images import noises, panels

__all__ = ["accuracy", "curves", "noises", "panels", "transfer"]
