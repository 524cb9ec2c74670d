"""How often the model has seen each image."""

import torch
from torch import Tensor


class QueryCount:
    """The passes of each image of one search. Those of a branch count for its parent too."""

    def __init__(
        self, origin: Tensor, parent: "QueryCount | None" = None, rows: Tensor | None = None
    ) -> None:
        self._size, self._device = len(origin), origin.device
        self._parent, self._rows = parent, rows
        self._of_all = 0  # on the host, so that a pass of the whole batch costs no operation
        self._of_some: Tensor | None = None
        self._complete = True

    def add(self, rows: Tensor | None, passes: int = 1) -> None:
        """Count passes of these rows, which may repeat, or of all."""
        if rows is None:
            self._of_all += passes
        else:
            earlier = rows.new_zeros(self._size) if self._of_some is None else self._of_some
            self._of_some = earlier.index_add(0, rows, torch.full_like(rows, passes))
        if self._parent is not None:
            if self._rows is not None:
                rows = self._rows if rows is None else self._rows[rows]
            self._parent.add(rows, passes)

    def lose_track(self) -> None:
        """Note that the model is run out of sight."""
        self._complete = False
        if self._parent is not None:
            self._parent.lose_track()

    def per_image(self) -> Tensor | None:
        """The counts, or None if some passes were not seen."""
        if not self._complete:
            return None
        counts = torch.full((self._size,), self._of_all, device=self._device)
        return counts if self._of_some is None else counts + self._of_some
