"""Locks that are known by a name."""

import asyncio
import weakref


class Locks:
    """`locks[name]` is for whoever creates, changes or deletes what has that name. An unused one takes no memory."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def __getitem__(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())
