"""Reading ahead of the step, on a thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_END: Any = object()


def ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """`items`, with up to `depth` made in advance. An error is raised where its item was due."""
    pool = ThreadPoolExecutor(1, "hvdtrain-prefetch")
    try:
        pending = deque(pool.submit(next, items, _END) for _ in range(depth))
        while (item := pending.popleft().result()) is not _END:
            pending.append(pool.submit(next, items, _END))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
