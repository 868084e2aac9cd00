import os
import shutil
import sqlite3
from contextlib import closing, suppress
from random import Random

import httpx
import pytest
from PIL import Image

import mqkit
from contract_tests.brokers.ports import Ports
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.sql import Unsent
from tests.shell import ROOT, Shell

EXAMPLES_DIRECTORY = ROOT / "examples"
URLS = os.environ.get("MQKIT_TEST_URLS", "").split() or ["memory://"]

EXPECTED_DEMO_OUTPUT = """
1. An order is billed
   A1  995 cents  attempt 1  handled

2. The gateway times out, so the order is retried
   A2  2500 cents  attempt 1  retried
   A2  2500 cents  attempt 2  handled

3. The first order is sent again, and is not billed twice
   A1  995 cents  attempt 1  duplicate skipped

4. An old service sends version 1, in dollars
   A4  1250 cents  attempt 1  handled, upcast from version 1

5. A card is declined on every attempt
   A5  4200 cents  attempt 1  retried
   A5  4200 cents  attempt 2  retried
   A5  4200 cents  attempt 3  dead-lettered
   dead letter: PermissionError: card declined, after 3 attempts

6. The card is fixed, and the dead letter redriven
   redriven: 1
   A5  4200 cents  attempt 1  handled
"""


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/queue.db"


@pytest.fixture
def shell(tmp_path, url):
    for example in EXAMPLES_DIRECTORY.glob("*.py"):
        shutil.copy(example, tmp_path)
    with Shell(tmp_path, MQKIT_URL=url, MQKIT_BLOBS="blobs") as shell:
        yield shell


@pytest.fixture
def broker(url):
    with mqkit.connect(url) as broker:
        yield broker


@pytest.fixture
def port():
    ports = Ports()
    yield ports.reserve_port()
    ports.release()


def query_rows(database, query):
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(query).fetchall()


@pytest.mark.parametrize("url", URLS, ids=[url.partition(":")[0] for url in URLS])
def test_the_demo_has_the_same_outcome_on_every_broker(shell, url):
    heading, output = shell.run("python orders.py").split("\n", 1)

    assert url.partition(":")[0] in heading
    assert output == EXPECTED_DEMO_OUTPUT


def test_the_checkout_returns_503_under_backpressure_and_loses_no_order(
    shell, tmp_path, broker, port
):
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", timeout=TEST_TIMEOUT, trust_env=False
    )
    unsent = Unsent(f"sqlite:///{tmp_path}/shop.db")
    accepted_ids, shipped_ids = [], []

    def post_order():
        response = client.post("/orders", json={"item": "tea", "quantity": 2})
        if response.status_code == 201:
            accepted_ids.append(response.json()["order_id"])
        return response

    def is_listening():
        with suppress(httpx.ConnectError):
            return client.get("/openapi.json").is_success

    shell.start(f"uvicorn checkout:api --port {port} --no-access-log")
    with client, unsent:
        wait_until(is_listening)
        assert {post_order().status_code for _ in range(50)} == {201}
        wait_until(lambda: unsent.stats().waiting == 0)
        assert {post_order().status_code for _ in range(50)} == {201}

        response = post_order()
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert broker.stats("warehouse").ready == 50

        consumer = broker.consumer("warehouse")
        consumer.start(lambda message: shipped_ids.append(message.payload["order_id"]))
        wait_until(lambda: post_order().status_code == 201)
        wait_until(lambda: len(shipped_ids) >= len(accepted_ids))

    saved_ids = [
        id for (id,) in query_rows(tmp_path / "shop.db", "SELECT id FROM orders ORDER BY id")
    ]
    assert sorted(shipped_ids) == accepted_ids == saved_ids


def test_worker_processes_return_thumbnails_of_photos_too_large_for_the_broker(
    shell, tmp_path, broker
):
    height = broker.limits("photos").max_bytes // 2048 + 1
    noise = Random(1).randbytes(2048 * height)
    Image.frombytes("L", (2048, height), noise).save(tmp_path / "large.bmp")
    Image.new("RGBA", (400, 200), "red").save(tmp_path / "small.png")
    (tmp_path / "notes.txt").write_text("not a photo")

    shell.start("mqkit run thumbnails:app --processes 2")
    output = shell.run("python thumbnails.py large.bmp small.png notes.txt")

    assert output.splitlines() == [
        "large.bmp: large.thumb.jpg",
        "small.png: small.thumb.jpg",
        "notes.txt: not an image",
    ]
    with Image.open(tmp_path / "large.thumb.jpg") as large:
        assert max(large.size) == 128
    with Image.open(tmp_path / "small.thumb.jpg") as small:
        assert small.size == (128, 64)
    assert len(list(tmp_path.glob("blobs/photos/*"))) == 1


def test_payments_are_applied_in_order_and_once(shell, tmp_path, broker):
    shell.run("python payments.py")
    shell.start("mqkit run payments:app")
    wait_until(
        lambda: broker.stats(mqkit.Queue("payments", ordered=True)) == mqkit.Stats(0, 0, 0, 1)
    )

    assert dict(query_rows(tmp_path / "bank.db", "SELECT name, cents FROM accounts")) == {
        "ada": 300,
        "bo": 0,
    }
    assert "insufficient funds" in shell.run("mqkit dlq list payments --app payments:app")
