"""A bounded mapping that evicts its least recently used entry."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable


class LruCache[T]:
    """A thread-safe cache of at most `max_size` values."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        """Return the value for `key`, or None."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def __setitem__(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)

    def clear(self) -> None:
        """Remove every entry."""
        with self._lock:
            self._entries.clear()

    def get_or_create(self, key: Hashable, create_value: Callable[[], T]) -> T:
        """Return the value for `key`, which `create_value` supplies if there is none."""
        value = self.get(key)
        if value is None:
            value = self[key] = create_value()
        return value
