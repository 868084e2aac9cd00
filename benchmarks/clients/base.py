"""The interface that each library's benchmark client implements."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig

SENDER_COUNT = 64
"""The default number of threads or tasks in `send_concurrently`."""


class Client:
    """Created for each step. Every send returns only after the broker has confirmed it."""

    bulk_concurrency = 16
    """The number of in-flight sends in `send_bulk`, for a library with no batch API."""
    deliveries_per_message = 1
    """The number of handler calls for each message."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.stopping = threading.Event()
        self._executor = ThreadPoolExecutor(SENDER_COUNT)
        self._consumer_threads: list[threading.Thread] = []

    def create_payloads(self) -> list[Payload]:
        return self.config.create_payloads()

    def send_each(self, payloads: Iterable[Payload]) -> None:
        raise NotImplementedError

    def send_bulk(self, payloads: list[Payload]) -> None:
        self.send_concurrently(payloads, self.bulk_concurrency)

    def send_concurrently(self, payloads: list[Payload], concurrency: int = SENDER_COUNT) -> None:
        self.distribute_sends(self.send_each, payloads, concurrency)

    def fill_queue(self, payloads: list[Payload]) -> None:
        """Create a backlog by the fastest method, with or without confirms."""
        self.send_bulk(payloads)

    def start(self, counter: HandlerCounter) -> None:
        """Handle messages in the background, and ack each after its handler."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop gracefully and disconnect."""
        self.stopping.set()
        for thread in self._consumer_threads:
            thread.join()
        self._executor.shutdown()

    def distribute_sends(
        self, send: Callable[[list[Payload]], None], payloads: list[Payload], concurrency: int
    ) -> None:
        """Split `payloads` among `concurrency` threads, each of which calls `send`."""
        # The barrier makes the warm-up start every thread, and so open every connection.
        barrier = threading.Barrier(concurrency)

        def send_part(index: int) -> None:
            barrier.wait()
            send(payloads[index::concurrency])

        list(self._executor.map(send_part, range(concurrency)))

    def start_consumer_threads(
        self,
        consume: Callable[[HandlerCounter], None],
        counter: HandlerCounter,
        thread_count: int = 1,
    ) -> None:
        """Run `consume` on `thread_count` threads. It must return once `stopping` is set."""
        for _ in range(thread_count):
            self._consumer_threads.append(
                threading.Thread(target=consume, args=[counter], daemon=True)
            )
            self._consumer_threads[-1].start()
