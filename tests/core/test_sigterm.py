"""SIGTERM with the default disposition, and with one that the application has set."""

import signal
import textwrap

import pytest

import mqkit

PREAMBLE = """
import asyncio, os, signal, sys, threading, time, mqkit

broker = mqkit.connect(sys.argv[1])
producer = broker.producer("q")
send = broker._handle.adapter.send

def send_after_sigterm(*args):
    while not mqkit._engine.runtime.signals.terminating:
        time.sleep(0.005)
    return send(*args)

def send_messages(producer=producer):
    broker._handle.adapter.send = send_after_sigterm
    for index in range(200):
        producer.send_nowait(index, timeout=60)

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(80)
"""

SCRIPTS = {
    "main thread": "send_messages(); terminate()",
    "end of script": "send_messages(); signal.raise_signal(signal.SIGTERM)",
    "other thread": """
        def run():
            send_messages()
            while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                time.sleep(0.005)
            terminate()

        (thread := threading.Thread(target=run)).start()
        thread.join()
    """,
    "asyncio": """
        import mqkit.aio

        async def main():
            send_messages(mqkit.aio.Broker(broker).producer("q"))
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(80)

        asyncio.run(main())
    """,
    "later sends block": """
        send_messages()
        os.kill(os.getpid(), signal.SIGTERM)
        producer.send_nowait("late")
        print("accepted", flush=True)
    """,
    "after handle_sigterm": """
        send_messages()
        with mqkit._engine.runtime.signals.handle_sigterm(lambda: os.write(2, b"callback")):
            signal.raise_signal(signal.SIGTERM)
        terminate()
    """,
}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/q.db"


@pytest.fixture
def run_script(python, url):
    return lambda script, query="": python(PREAMBLE + textwrap.dedent(script), url + query)


@pytest.mark.parametrize("name", SCRIPTS)
def test_sigterm_flushes_the_buffer_and_keeps_the_exit_status(run_script, broker, name):
    process = run_script(SCRIPTS[name])
    assert (process.returncode, process.stdout) == (-signal.SIGTERM, ""), process.stderr
    assert process.stderr == ("callback" if name == "after handle_sigterm" else "")
    assert broker.stats("q") == mqkit.Stats(200, 0, 0, 0)


def test_sigterm_during_an_outage_logs_the_lost_messages(run_script):
    script = """
        send = lambda *_: time.sleep(80)
        send_messages()
        terminate()
    """
    process = run_script(script, "?timeout=0.2")
    assert process.returncode == -signal.SIGTERM
    assert '200 send_nowait messages to queue "q" were not confirmed' in process.stderr


def test_only_send_nowait_replaces_the_disposition_and_only_the_default(run_script):
    process = run_script("""
        import ctypes

        def send_and_close():
            with mqkit.connect(sys.argv[1]) as other:
                other.producer("q").send_nowait(1).result()
                return signal.getsignal(signal.SIGTERM)

        producer.send(1)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert callable(send_and_close())
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

        ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
        assert send_and_close() is signal.SIG_DFL  # Python is unaware of what C code has set.

        signal.signal(signal.SIGTERM, print)
        assert send_and_close() is print
        assert signal.getsignal(signal.SIGTERM) is print
    """)
    assert process.returncode == 0, process.stderr


def test_a_cpu_bound_child_forked_from_a_thread_is_terminated(run_script):
    process = run_script("""
        def fork_child():
            if (pid := os.fork()) == 0:
                signal.alarm(30)
                producer.send_nowait(1).result()
                os.write(write_end, b"x")
                while True:
                    pass
            os.read(read_end, 1)
            os.kill(pid, signal.SIGTERM)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        read_end, write_end = os.pipe()
        with mqkit._engine.runtime.signals.handle_sigterm(print):
            (thread := threading.Thread(target=fork_child)).start()
            thread.join()
    """)
    assert process.stdout == f"{-signal.SIGTERM}\n", process.stderr
