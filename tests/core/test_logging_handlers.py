"""Logging handlers that send, with an adapter that logs as client libraries do."""

import logging
import logging.handlers
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mqkit

application_log = logging.getLogger("sending.application")
client_log = logging.getLogger("sending.client")


class SendingHandler(logging.Handler):
    def __init__(self, send):
        super().__init__()
        self.send, self.messages = send, []

    def emit(self, record):
        self.send(record.getMessage())
        self.messages.append(record.getMessage())


class LocklessHandler(SendingHandler):
    def createLock(self):
        self.lock = None

    def handle(self, record):
        if self.filter(record):
            self.emit(record)


@pytest.fixture
def add_handler(cleanup, caplog):
    caplog.set_level(logging.DEBUG, "sending")

    def add_root_handler(handler):
        logging.root.addHandler(handler)
        cleanup.callback(logging.root.removeHandler, handler)
        return handler

    return add_root_handler


@pytest.fixture
def errors(broker, proxy):
    """Exceptions for the next sends to raise. The adapter logs each request."""
    errors = []

    def send(adapter, *args):
        client_log.debug("request")
        if errors:
            raise errors.pop()
        return adapter.send(*args)

    broker._handle.wrap_adapter(
        lambda adapter: proxy(adapter, send=lambda *args: send(adapter, *args))
    )
    return errors


SEND_METHODS = {
    "send": lambda producer, text: producer.send(text),
    "send_batch": lambda producer, text: producer.send_batch([text]),
    "send_nowait": lambda producer, text: producer.send_nowait(text).result(),
}


@pytest.mark.usefixtures("errors")
@pytest.mark.parametrize("handler_class", [SendingHandler, LocklessHandler])
@pytest.mark.parametrize("method", SEND_METHODS)
def test_records_of_broker_io_reach_only_the_other_handlers(
    broker, add_handler, caplog, handler_class, method
):
    producer = broker.producer("q")
    handler = add_handler(handler_class(lambda text: SEND_METHODS[method](producer, text)))
    application_log.info("first")
    application_log.info("second")
    assert handler.messages == ["first", "second"]
    assert broker.stats("q").ready == 2
    assert caplog.messages.count("request") == 2


@pytest.mark.usefixtures("errors")
@pytest.mark.parametrize("method", SEND_METHODS)
def test_a_handler_may_get_its_first_record_from_the_sender_thread(broker, add_handler, method):
    producer = broker.producer("q")
    handler = add_handler(SendingHandler(lambda text: SEND_METHODS[method](producer, text)))
    producer.send_batch(["plain"])
    application_log.info("later")
    assert handler.messages == ["request", "later"]
    assert broker.stats("q").ready == 3


@pytest.mark.usefixtures("errors")
def test_a_sender_thread_that_already_waits_for_the_handlers_lock_continues(
    broker, add_handler, wait_until
):
    producer, is_locked = broker.producer("q"), threading.Event()

    def send(text):
        if text == "first":
            is_locked.set()
            wait_until(is_sender_in_handle)
            producer.send(text)

    def is_sender_in_handle():
        frames = sys._current_frames().values()
        return any(frame.f_code is logging.Handler.handle.__code__ for frame in frames)

    handler = add_handler(SendingHandler(send))
    with ThreadPoolExecutor(1) as executor:
        logged = executor.submit(application_log.info, "first")
        assert is_locked.wait(60)
        producer.send_nowait("plain", timeout=60)
        logged.result()
    assert handler.messages == ["request", "first"]
    assert broker.stats("q").ready == 2


def test_mqkits_own_warning_reaches_the_handler_without_blocking_the_send(
    broker, errors, add_handler, wait_until
):
    errors.append(mqkit.Unavailable("down"))
    handler = add_handler(SendingHandler(broker.producer("q").send))
    application_log.info("first")
    wait_until(lambda: len(handler.messages) == 2)
    assert handler.messages[0] == "first"
    assert handler.messages[1].startswith('cannot send to queue "q"')


@pytest.mark.usefixtures("errors")
def test_a_handler_behind_a_queue_listener_forms_no_loop(broker, add_handler):
    records, handler = queue.Queue(), SendingHandler(broker.producer("q").send)
    add_handler(logging.handlers.QueueHandler(records))
    with logging.handlers.QueueListener(records, handler):
        application_log.info("first")
        application_log.info("second")
        records.join()
    assert handler.messages == ["first", "second"]
