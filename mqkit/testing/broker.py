"""A broker for tests: private, in memory and on a virtual clock."""

import math
import os
import time
from typing import Unpack
lazy import asyncio

from mqkit._engine.consume.runner import ConsumerRunner
from mqkit.app import App, Workers
from mqkit.broker import Broker
from mqkit.clock import Duration, to_seconds
from mqkit.config import ConnectOptions, Settings
from mqkit.dead_letters import DeadLetter
from mqkit.destinations import Destination
from mqkit.errors import NotFound
from mqkit.message import Message
from mqkit.testing.clock import VirtualClock
from mqkit.testing.drain import ErrorRecorder, is_drained, iterate_due_times
from mqkit.testing.messages import decode_record
from mqkit.testing.recording_adapter import RecordingAdapter
lazy from mqkit.aio import Broker as AsyncBroker


class TestBroker(Broker):
    """A `Broker` that ignores the environment, so that it can never reach a real broker.

    `hostile` is a random seed for the worst delivery that the guarantees allow: messages are
    duplicated and reordered, and each one's first success is followed by a simulated crash before
    the ack. Only `drain` then delivers messages. `options` are those of `mqkit.connect`.
    """

    __test__ = False

    def __init__(self, *, hostile: int | None = None, **options: Unpack[ConnectOptions]) -> None:
        self.clock = VirtualClock()
        self._seed = hostile
        self._recorder = ErrorRecorder(hostile=hostile is not None)
        self._paused_workers: dict[App, Workers] = {}
        options["client_options"] = {"clock": self.clock}
        options["observers"] = [*options.get("observers", ()), self._recorder]
        super().__init__(Settings(f"memory://test-{os.urandom(8).hex()}", options, environ={}))
        self._adapter = self._handle.wrap_adapter(
            lambda adapter: RecordingAdapter(adapter, hostile)
        )

    @property
    def aio(self) -> AsyncBroker:
        """The same broker, for code that uses the async API."""
        return AsyncBroker(self)

    def sent[T](self, destination: Destination[T] | str) -> list[Message[T]]:
        """Return every message that was sent to `destination`, in order, handled or not."""
        bound = self._bind_destination(destination)
        names = {channel.name for channel in bound.channels}
        records = [record for channel, record in self._adapter.sent if channel.name in names]
        return [decode_record(record, bound.destination, blobs=bound.blobs) for record in records]

    def dead[T](
        self, destination: Destination[T] | str, group: str | None = None
    ) -> list[DeadLetter[T]]:
        """Return all the dead letters of a queue, or of a topic's `group`."""
        try:
            return self.dead_letters(destination, group).list(limit=None)
        except NotFound:
            return []

    def drain(
        self,
        app: App,
        *,
        advance: bool | Duration = True,
        allow_dead: bool = False,
        timeout: Duration = 30,
    ) -> None:
        """Run the handlers of `app` until it is idle, or for `timeout` real seconds (default 30).

        The clock skips to each retry and delay. `advance` limits that to a number of seconds, or
        forbids it if False. An exception that causes a dead letter is raised, unless `allow_dead`.
        """
        self._drain_app(app, advance, allow_dead, timeout, None)

    async def drain_async(
        self,
        app: App,
        *,
        advance: bool | Duration = True,
        allow_dead: bool = False,
        timeout: Duration = 30,
    ) -> None:
        """Like `drain`, with `async def` handlers on the caller's loop."""
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(self._drain_app, app, advance, allow_dead, timeout, loop)

    def _drain_app(
        self,
        app: App,
        advance: bool | Duration,
        allow_dead: bool,
        timeout: Duration,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        __tracebackhide__ = True
        recorder = self._recorder
        recorder.assertion_errors, recorder.dead_letter_errors = [], []
        max_advance = math.inf if advance is True else to_seconds(advance or 0, "advance")
        workers = self._paused_workers.pop(app, None) or Workers(app, self)
        runners = workers._start_runners(loop)
        try:
            for consumer in workers.consumers:
                consumer.resume()
            end_time = self.clock.time() + max_advance
            self._run_until_idle(runners, end_time, to_seconds(timeout, "timeout"))
        finally:
            # A retry in place is held by its consumer, which must then last until the next drain.
            if any(runner.in_flight.list_delayed() for runner in runners):
                self._paused_workers[app] = workers
                for consumer in workers.consumers:
                    consumer.pause()
            else:
                workers.stop(0)
        for error in recorder.assertion_errors + (
            [] if allow_dead else recorder.dead_letter_errors
        ):
            if self._seed is not None:
                error.add_note(f"mqkit's delivery was hostile, with seed {self._seed}")
            raise error

    def _run_until_idle(
        self, runners: list[ConsumerRunner], end_time: float, timeout: float
    ) -> None:
        """`end_time` is on the virtual clock, and `timeout` is in real seconds."""
        deadline = time.monotonic() + timeout
        for runner in runners:
            runner.wait_until_started()
        while not self._recorder.assertion_errors:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the app was still busy after {timeout:g} s; if it keeps scheduling work, "
                    "limit the drain with advance="
                )
            for runner in runners:
                runner.raise_failure()
            activity = self._count_activity()
            if not self._is_idle(runners):
                time.sleep(0.0005)
                continue
            due = min(
                (due for runner in runners for due in iterate_due_times(runner)), default=None
            )
            # One consumer may have sent to another while they were checked in turn.
            if not self._is_idle(runners) or self._count_activity() != activity:
                continue
            if self._adapter.deliver_withheld():
                continue
            if due is None or due > max(end_time, self.clock.time()):
                if end_time < math.inf:
                    self.clock.advance(max(end_time - self.clock.time(), 0))
                return
            self.clock.advance(max(due - self.clock.time(), 0) + 0.001)

    def _is_idle(self, runners: list[ConsumerRunner]) -> bool:
        return all(map(is_drained, runners)) and not self._has_unconfirmed_sends()

    def _count_activity(self) -> tuple[int, int]:
        return self._recorder.settle_count, len(self._adapter.sent)
