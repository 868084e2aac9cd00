"""Passwords reach no error, repr, log record or dead letter, and other text is left unchanged."""

import asyncio
import json
import re
from secrets import token_hex
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mqkit
import mqkit.aio
from contract_tests.waiting import wait_until, wait_until_async
from mqkit.url import URL

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
redact_unknown = URL.parse("memory://").redact

# Each test password starts with HEAD and ends with TAIL, so a partial leak is detected too.
HEAD, TAIL = "Zq7", "Xw9"
PUNCTUATION = "@:/?#,&=;%+[]{}'\"\\ 1aé😀"


def assert_redacted(text):
    assert HEAD not in text and TAIL not in text, text


def describe_exception_chain(error):
    text = f"{error} {error!r}"
    cause = error.__cause__ or error.__context__
    return f"{text} {describe_exception_chain(cause)}" if cause else text


def describe_connect(url=None, **options):
    """Return the broker's repr, or the errors that `connect` raised. `connect` does no I/O."""
    try:
        with mqkit.connect(url, **options) as broker:
            return f"{broker!r} {broker.url} {broker.url!r}"
    except mqkit.ConfigError as error:
        return describe_exception_chain(error)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:?Zq7@127.0.0.1",
        "redis://user:?Zq7=Xw9@127.0.0.1",
        "redis://:a@Zq7?Xw9@127.0.0.1",
        "redis://:Zq7#Xw9@127.0.0.1",
        "redis://:a@Zq7/Xw9@127.0.0.1",
        "redis://:a@Zq7,Xw9@127.0.0.1",
        "redis://:Zq7",
        "redis://127.0.0.1:6380,password=Zq7,ssl=True",
        "redis://127.0.0.1;password=Zq7",
        "redis://127.0.0.1/0,password=Zq7",
        "redis://127.0.0.1?sentinel_password=Zq7&Xw9",
        "redis://127.0.0.1?sentinel_password=Zq7#Xw9",
        "redis://127.0.0.1?password:Zq7@",
        "redis://user:?Zq7user=Xw9@127.0.0.1",
        "redis://127.0.0.1/0,password=?Zq7",
        "127.0.0.1:6380,password=Zq7://Xw9",
        "host=127.0.0.1 password=Zq7",
    ],
)
@pytest.mark.parametrize("option", ["url", "store"])
def test_a_url_with_a_misplaced_password_is_refused_without_showing_it(url, option):
    with pytest.raises(mqkit.ConfigError) as caught:
        mqkit.connect(**{"url": "memory://", option: url})
    assert_redacted(describe_exception_chain(caught.value))


@pytest.mark.parametrize("option", ["config", "profile", "namespace", "create"])
def test_a_url_passed_as_another_option_is_not_shown(option):
    assert_redacted(describe_connect("memory://", **{option: "redis://:Zq7@127.0.0.1"}))


@seeded
@given(st.text(PUNCTUATION, max_size=5), st.sampled_from(["user:", ":", "user:1", "a@b:c@"]))
@example("?a=", "user:1@")
@example(",", "user:1@")
def test_an_unencoded_password_is_parsed_whole_or_refused(middle, prefix):
    assert_redacted(describe_connect(f"redis://{prefix}{HEAD}{middle}{TAIL}@127.0.0.1:1/0"))


def test_unambiguous_at_signs_are_accepted():
    url = URL.parse("postgresql://ann@example.com:p@ss@db:5432/shop?user=bo@x&sslpassword=a@b")
    assert (url.username, url.password) == ("ann@example.com", "p@ss")
    assert url.query == {"user": "bo@x", "sslpassword": "a@b"}
    assert URL.parse("amqp://u:p@one,u:p@two").hosts == (("one", None), ("two", None))
    assert URL.parse("sqlite:////home/ann@example.com/q.db").path == "/home/ann@example.com/q.db"


ENCODINGS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    lambda text: repr(text.encode()),
    lambda text: repr(repr(text)),
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: re.sub("%..", lambda escape: escape[0].lower(), quote(text, safe="")),
]


@seeded
@given(st.text(PUNCTUATION + "\n\0", max_size=6))
@example("%25")
@example("\\'\"")
def test_a_known_password_is_redacted_in_every_encoding(middle):
    password = f"{HEAD}{middle}{TAIL}"
    url = URL.parse(f"amqp://user:{quote(password, safe='')}@host")
    for encode in ENCODINGS:
        assert_redacted(url.redact(f"login_{encode(password)}_failed"))


@pytest.mark.parametrize(
    "client_options",
    [
        {"sasl.password": "Zq7Xw9"},
        {"password": b"Zq7Xw9"},
        {"sentinel_kwargs": {"ssl": {"password": "Zq7Xw9"}}},
        {"nodes": [{"host": "a", "pwd": "Zq7Xw9"}]},
        {"proxies": {"https": "http://ann:Zq7Xw9@proxy"}},
        {"sasl.oauthbearer.config": "principal=ann secret=Zq7Xw9"},
        {"auth": ("ann", "Zq7Xw9")},
        {"credentials": SimpleNamespace(username="ann", password="Zq7Xw9")},
    ],
)
def test_secrets_nested_in_client_options_are_redacted(client_options):
    url = URL.parse("kafka://host", client_options)
    assert url.redact("ann sent Zq7Xw9") == "ann sent ***"


def test_client_options_that_contain_themselves_are_accepted():
    client_options = {"password": "Zq7Xw9"}
    client_options["parent"] = client_options
    assert URL.parse("kafka://host", client_options).secrets == ("Zq7Xw9",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("to redis://:Zq7?a#b/c@Xw9@host/0 failed", "to redis://:***@host/0 failed"),
        ("https://ann@example.com:Zq7@host/", "https://ann@example.com:***@host/"),
        ("amqp://ann:Zq7 Xw9@host", "amqp://ann:***@host"),
        (r"amqp:\/\/ann:Zq7@host", r"amqp:\/\/ann:***@host"),
        ("next=amqp%3A%2F%2Fann%3AZq7%40host", "next=amqp%3A%2F%2Fann%3A***%40host"),
        (
            "postgresql://db/shop?password=Zq7&Xw9 is down",
            "postgresql://db/shop?password=*** is down",
        ),
        ("host:6380,password=Zq7", "host:6380,password=***"),
        ("host=db password=Zq7\\ Xw9 user=ann", "host=db password=*** user=ann"),
        ("host=db password = 'Zq7 Xw9' user=ann", "host=db password = *** user=ann"),
        (r"host=db password='Zq7 \' Xw9'", "host=db password=***"),
        (repr(r"password='Zq7\'Xw9'"), '"password=***'),
        (repr(json.dumps({"password": 'Zq7"Xw9'})), """'{"password": ***"""),
        ("UID=ann;PWD={Zq7;}} Xw9};DSN=shop", "UID=ann;PWD=***;DSN=shop"),
        ("Server=db;Password=Zq7 Xw9", "Server=db;Password=***"),
        ("Password=Zq7 Xw9;User Id=ann", "Password=***;User Id=ann"),
        ("odbc_connect=PWD%3DZq7", "odbc_connect=PWD%3D***"),
        ("PGPASSWORD=Zq7 psql", "PGPASSWORD=*** psql"),
        ("{'db': {'password': 'Zq7 Xw9', 'port': 1}}", "{'db': {'password': ***, 'port': 1}}"),
        ('{"client_secret":"Zq7","id":1}', '{"client_secret":***,"id":1}'),
        (r"OSError('password=\'Zq7 Xw9\' \"')", "OSError('password=***"),
        ("password: Zq7", "password: ***"),
        ("Authorization: Bearer Zq7.Xw9", "Authorization: Bearer ***"),
        ("ALTER ROLE ann PASSWORD 'Zq7 Xw9'", "ALTER ROLE ann PASSWORD ***"),
        ("['mysql', '--password', 'Zq7']", "['mysql', '--password', ***]"),
    ],
)
def test_a_password_is_redacted_by_its_label(text, expected):
    assert redact_unknown(text) == expected
    assert redact_unknown(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "guest_checkout",
        "guest-checkout",
        "checkout.guest",
        "3 guests",
        "invalid password: too short",
        "if password == expected:",
        "bypass=1 key=order-1 idempotency_key=a",
        "https://example.com/users/ann@example.com",
        "redis://localhost:6379 is down, tell ann@example.com",
    ],
)
def test_text_without_a_password_is_unchanged(text):
    assert URL.parse("amqp://guest:guest@host").redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "login guest failed.",
        "it is guest.",
        "('ann', 'guest')",
        r"b'\x00guest'",
        "a%3Aguest",
        "a -pguest",
    ],
)
def test_a_password_that_is_an_ordinary_word_is_redacted_as_a_whole_word(text):
    assert URL.parse("amqp://ann:guest@host").redact(text) == text.replace("guest", "***")


@pytest.mark.parametrize(
    "template",
    [
        "[('Host', 'a'), ('Authorization', {})]",
        "[(b'x-api-key', {})]",
        "password => {}",
        "{{'password'=>{}}}",
        "<password>{}</password>",
    ],
)
def test_a_password_is_redacted_in_pairs_hashes_and_xml(broker, template):
    text = broker.redact(template.format("'Bearer s3cr3t'"))
    assert "s3cr3t" not in text and text.count("***") == 1


def test_one_secret_does_not_hide_the_label_or_the_rest_of_another():
    assert_redacted(URL.parse("amqp://ann:password@host").redact("password=Zq7"))
    assert_redacted(URL.parse("amqp://ann:Zq7%20Xw9@host").redact("password=Zq7 Xw9"))


@pytest.mark.parametrize(
    "unit", ["://a:", "://a:b ", "%3A%2F%2F", "pwd=", "pwd='\\", "pwd= ", "pwd ", "\\", "%25", " "]
)
def test_repetitive_text_is_redacted_without_backtracking(unit):
    # At this length, a quadratic pattern would run into the test timeout.
    url = URL.parse("amqp://host", {"password": "%\\Zq7"})
    text = f"@ pwd{unit * (300_000 // len(unit))}\npassword=Xw9"
    assert_redacted(url.redact(text)[-20:])


@pytest.mark.parametrize("unit", ["\\", "%25"])
def test_a_repetitive_password_is_matched_without_backtracking(unit):
    url = URL.parse("amqp://host", {"password": f"{unit * 40}Zq7"})
    assert url.redact(unit * 200) == unit * 200


def fail_with_passwords(message):
    if message.payload == "reject":
        raise mqkit.Reject("guest_checkout")
    try:
        raise OSError(f"cannot connect to postgresql://db/shop?password={HEAD}")
    except OSError as error:
        raise ValueError(f"https://ann@example.com:{TAIL}@host/ refused 'guest'") from error


def assert_dead_letters_redacted(dead_letters, log_text):
    by_payload = {entry.message.payload: entry for entry in dead_letters}
    assert by_payload["reject"].reason == "guest_checkout"
    failed = by_payload["fail"]
    assert failed.error == "ValueError: https://ann@example.com:***@host/ refused '***'"
    assert "password=***" in failed.traceback
    assert_redacted(f"{failed.traceback} {log_text}")


@pytest.fixture
def broker_url():
    return f"memory://guest:guest@{token_hex(4)}"


def test_dead_letters_and_logs_are_redacted(broker_url, caplog):
    with mqkit.connect(broker_url) as broker:
        broker.producer("jobs").send_batch(["reject", "fail"])
        with broker.consumer("jobs", retry=mqkit.Retry(2, delay=0)).start(fail_with_passwords):
            wait_until(lambda: broker.stats("jobs").dead == 2)
        assert_dead_letters_redacted(broker.dead_letters("jobs").list(), caplog.text)


def test_dead_letters_and_logs_of_an_async_handler_are_redacted(broker_url, caplog):
    async def handle_message(message):
        fail_with_passwords(message)

    async def main(sync_broker):
        async with mqkit.aio.connect(broker_url) as broker:
            await broker.producer("jobs").send_batch(["reject", "fail"])
            await broker.consumer("jobs", retry=mqkit.Retry(2, delay=0)).start(handle_message)
            await wait_until_async(lambda: sync_broker.stats("jobs").dead == 2)

    with mqkit.connect(broker_url) as sync_broker:
        asyncio.run(main(sync_broker))
        assert_dead_letters_redacted(sync_broker.dead_letters("jobs").list(), caplog.text)
