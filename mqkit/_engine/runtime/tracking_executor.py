"""An executor that knows for whom each job runs, because cancelling a task leaves its thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class TrackingExecutor(ThreadPoolExecutor):
    def __init__(self, get_owner: Callable[[], object]) -> None:
        """`get_owner` is called in the context that submits a job."""
        super().__init__(thread_name_prefix="mqkit-executor")
        self._get_owner = get_owner
        self._owners: dict[Future[Any], object] = {}

    def submit[**P, R](self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future = super().submit(fn, *args, **kwargs)
        self._owners[future] = self._get_owner()
        future.add_done_callback(self._owners.pop)
        return future

    def has_job_for(self, owner: object) -> bool:
        return any(each is owner for each in list(self._owners.values()))
