"""Which pages of the cache are in use, and which free ones still hold a reusable prefix."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A full page is found again by the hash of all the tokens up to its end, and of its table."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.scratch = size  # one more page, which stands for none and is never handed out
        self._empty: list[int] = []  # free, and holding nothing of value
        self._untouched = 0  # pages from here on have never been used
        self._reusable: OrderedDict[int, None] = OrderedDict()  # free, least recently used first
        self._users: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self._untouched < self.size:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page, _ = self._reusable.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def find(self, prefix_hash: bytes) -> int | None:
        return self._page_of.get(prefix_hash)

    def is_free(self, page: int) -> bool:
        return page not in self._users

    def share(self, page: int) -> None:
        """Take a page that `find` returned."""
        self._reusable.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def publish(self, page: int, prefix_hash: bytes) -> None:
        if prefix_hash not in self._page_of and page not in self._hash_of and page != self.scratch:
            self._page_of[prefix_hash], self._hash_of[page] = page, prefix_hash

    def withdraw(self, pages: Iterable[int]) -> None:
        """Stop offering these pages, which are in use, for reuse."""
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]

    def release(self, pages: Iterable[int]) -> None:
        """Pages released earlier are evicted earlier."""
        for page in pages:
            if page == self.scratch:
                continue
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._hash_of:
                    self._reusable[page] = None
                else:
                    self._empty.append(page)
