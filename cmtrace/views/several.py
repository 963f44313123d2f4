"""Several views on one run."""

from contextlib import ExitStack

from cmtrace.model.batch import Batch, View


class Several(View):
    """Each gets every batch, in the order given, and must not change it."""

    def __init__(self, *views: View) -> None:
        self._unfinished = list(views)

    def add(self, batch: Batch) -> None:
        for view in self._unfinished:
            view.add(batch)

    def dump(self) -> None:
        for view in self._unfinished:
            view.dump()

    def finish(self) -> None:
        """If one fails, those after it are abandoned."""
        try:
            while self._unfinished:
                self._unfinished.pop(0).finish()
        finally:
            self.abandon()

    def abandon(self) -> None:
        with ExitStack() as stack:
            while self._unfinished:
                stack.callback(self._unfinished.pop().abandon)
