"""The peak memory of a tree of processes."""

import contextlib

import psutil


class PeakMemory:
    """In bytes. A page that several processes share counts once (the sum of their PSS, on Linux)."""

    def __init__(self, root: psutil.Process, with_root: bool = True) -> None:
        self.root, self.with_root, self.peak = root, with_root, 0
        self._highest_rss: dict[frozenset[int], int] = {}

    def sample(self) -> None:
        with contextlib.suppress(psutil.Error):
            tree = [*([self.root] if self.with_root else []), *self.root.children(recursive=True)]
            alive = [each for each in tree if each.status() != psutil.STATUS_ZOMBIE]
            members, rss = (
                frozenset(each.pid for each in alive),
                sum(each.memory_info().rss for each in alive),
            )
            # PSS takes a walk over every page, so it is read only when these processes hold more than ever.
            if rss > max(self.peak, self._highest_rss.get(members, 0)):
                self.peak = max(self.peak, sum(each.memory_full_info().pss for each in alive))
                self._highest_rss[members] = rss
