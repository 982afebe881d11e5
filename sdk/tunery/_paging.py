"""Lists that fetch their pages as they are read."""

from __future__ import annotations

from typing import Any, Callable, Generic, Iterator, TypedDict, TypeVar

from tunery._http import Http, Route

T = TypeVar("T")

PAGE_SIZE = 1000


class Paging(TypedDict, total=False):
    #: The id of the item to go on after.
    after: str | None
    #: The most items in all.
    limit: int | None


class Pager(Generic[T]):
    """Every item of a list. Each iteration asks the service afresh."""

    def __init__(
        self,
        http: Http,
        kind: Callable[[Any], T],
        route: Route,
        /,
        after: str | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> None:
        self._http, self._kind, self._route = http, kind, route
        self._after, self._limit, self._filters = after, limit, filters

    def __iter__(self) -> Iterator[T]:
        return self._items(self._limit)

    def first(self) -> T | None:
        return next(self._items(1), None)

    def _items(self, left: int | None) -> Iterator[T]:
        after = self._after
        while left is None or left > 0:
            query = {**self._filters, "after": after, "limit": min(left or PAGE_SIZE, PAGE_SIZE)}
            page = self._http.call(self._route, query=query)
            items = page["data"][:left]
            yield from map(self._kind, items)
            if not (page["has_more"] and items):
                return
            after, left = page["last_id"], None if left is None else left - len(items)
