import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from secrets import token_hex
from unittest.mock import patch

import pytest

import mqkit
import mqkit.aio
from mqkit._option_schema import convert_table, derive_schema
from mqkit.config import Settings
from mqkit.options import ConsumerOptions

FILE = """
url = "memory://file"
namespace = "shop"

[destinations.orders]
concurrency = 2
lease = "1m"
retry = { attempts = 3, delay = "250ms" }

[destinations.orders.groups.billing]
concurrency = "${WORKERS}"
address = "billing-native"

[profiles.prod]
url = "redis://:${PASSWORD}@localhost"
create = false
destinations.orders.retry.attempts = 9
"""


@pytest.fixture
def write_config(tmp_path):
    def write_config(text):
        (path := tmp_path / "mqkit.toml").write_bytes(text.encode())
        return path

    return write_config


@pytest.fixture
def load_settings(write_config):
    def load_settings(text=FILE, url=None, env=(), **options):
        environment = {"WORKERS": "8", "EMPTY": "", **dict(env)}
        with patch.dict(os.environ, environment, clear=True):
            return Settings(url, {"config": write_config(text), **options})

    return load_settings


def test_arguments_override_the_environment_which_overrides_the_file(load_settings):
    env = {"MQKIT_URL": "memory://env", "MQKIT_CREATE": "false"}
    assert (load_settings().url, load_settings().create) == ("memory://file", True)
    assert (load_settings(env=env).url, load_settings(env=env).create) == ("memory://env", False)
    assert load_settings(url="memory://argument", env=env).url == "memory://argument"
    assert load_settings(env=env, create=True).create


def test_a_group_overrides_its_topic_and_code_overrides_both(load_settings):
    settings = load_settings()
    assert settings.build_consumer_options("orders", {"group": "audit"}).concurrency == 2
    billing = settings.build_consumer_options("orders", {"group": "billing"})
    assert (billing.concurrency, billing.lease, billing.retry.delay) == (8, 60, 0.25)
    given = {"group": "billing", "concurrency": 1}
    assert settings.build_consumer_options("orders", given).concurrency == 1
    (group,) = settings.configure_destination(
        mqkit.Topic("orders", groups=["billing"])
    ).listed_groups
    assert group.address == "billing-native"


def test_a_profile_changes_only_the_keys_that_it_has(load_settings):
    settings = load_settings(env={"MQKIT_PROFILE": "prod", "PASSWORD": "s3cret"})
    assert (settings.url, settings.namespace) == ("redis://:s3cret@localhost", "shop")
    assert settings.build_consumer_options("orders", {}).retry == mqkit.Retry(
        attempts=9, delay=0.25
    )


def test_a_variable_is_expanded_once_and_a_doubled_dollar_not_at_all(load_settings):
    settings = load_settings('url = "memory://"\nblobs = "$${A}/${A}"', env={"A": "${WORKERS}$$"})
    assert settings.blobs == "${A}/${WORKERS}$$"


def test_a_file_saved_on_windows_reads_the_same(load_settings):
    assert load_settings("\ufeff" + FILE.lstrip().replace("\n", "\r\n")).url == "memory://file"


def test_a_destination_can_be_on_another_broker(write_config):
    main, second = f"memory://{token_hex(4)}", f"memory://{token_hex(4)}"
    path = write_config(f'url = "{main}"\ndestinations.emails.url = "{second}"')
    with mqkit.connect(config=path) as broker, mqkit.connect(second) as other:
        broker.producer("emails").send(1)
        broker.producer("jobs").send(2)
        assert other.stats("emails").ready == 1
        with pytest.raises(mqkit.NotFound):
            other.stats("jobs")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("urll = 1", "unknown key urll"),
        ("url = 5", "url: Expected `str"),
        ('url = "localhost:6379"', "url: the URL is not"),
        ('url = "redis://:s3cret/@host"', "url: the URL is not"),
        ('url = "${UNSET}"', "url: the environment variable UNSET is not set"),
        ('url = "redis://:${PASSWORD@host"', "url: `${` is not closed"),
        ('namespace = "${EMPTY}"', "namespace: the environment variable EMPTY"),
        ('namespace = "a b"', "namespace: 'a b'"),
        ('namespace = ""', "namespace must not be empty"),
        ('blobs = " "', "blobs must not be empty"),
        ('store = ""', "store must not be empty"),
        ('destinations.jobs.url = ""', "destinations.jobs.url must not be empty"),
        ('destinations.jobs.address = ""', "destinations.jobs.address must not be empty"),
        ('destinations.t.groups.g.dead_letter = ""', "groups.g.dead_letter must not be empty"),
        ('destinations.jobs.group = "g"', "unknown key destinations.jobs.group;"),
        ("destinations.jobs.middleware = []", "unknown key destinations.jobs.middleware"),
        ("destinations.jobs.retry = 3", "destinations.jobs.retry: Expected `object"),
        ("destinations.jobs.retry.delays = 3", "destinations.jobs.retry.delays: Expected `array"),
        ('destinations.jobs.on_unknown = "drop"', "destinations.jobs.on_unknown: Invalid"),
        (
            'destinations.t = { retry.attempts = 3, groups.g.delivery = "at_most_once" }',
            "destinations.t.groups.g: delivery",
        ),
        ("profiles.prod = 1", "profiles.prod: "),
        ('create = "maybe"', "create: "),
        ("destinations = 1", "destinations: "),
        ("destinations.jobs = 1", "destinations.jobs: "),
        ('destinations."a.b" = {}', "destinations: 'a.b' is not"),
        ("destinations.jobs.concurrency = 0", "destinations.jobs: concurrency"),
        ("destinations.jobs.concurrency = 1.5", "destinations.jobs.concurrency"),
        ("destinations.jobs.concurrency = true", "destinations.jobs.concurrency"),
        ('destinations.jobs.lease = "soon"', "destinations.jobs.lease must be a duration"),
        ("destinations.jobs.lease = nan", "destinations.jobs: lease"),
        ('destinations.jobs.retry.delays = ["1s", "x"]', "destinations.jobs.retry.delays"),
        ("destinations.jobs.retry.attempts = 0", "destinations.jobs: Retry attempts"),
        ('destinations.t.groups.g.start = "now"', "destinations.t.groups.g.start"),
        ("profiles.prod.destinations.jobs.retry.tries = 1", "prod.destinations.jobs.retry.tries"),
        ("profiles = 1", "profiles: "),
        ("url = ", "cannot be read as TOML"),
        pytest.param("#" * (2 << 20), "over 1 MiB", id="huge"),
    ],
)
def test_an_error_names_the_file_and_the_key(load_settings, text, expected):
    with pytest.raises(mqkit.ConfigError) as caught:
        load_settings(text)
    assert "mqkit.toml" in str(caught.value) and expected in str(caught.value)
    assert "s3cret" not in str(caught.value)


def test_a_missing_profile_file_or_url_is_an_error(load_settings, tmp_path):
    with pytest.raises(mqkit.ConfigError, match='"dev": no such profile; there is prod'):
        load_settings(profile="dev")
    with pytest.raises(mqkit.ConfigError, match=r"nowhere\.toml"):
        load_settings(config=tmp_path / "nowhere.toml")
    with pytest.raises(mqkit.ConfigError, match="no broker URL"):
        load_settings("")


def test_group_names_are_listed_in_file_order(tmp_path):
    path = tmp_path / "mqkit.toml"
    path.write_text(
        "[destinations.orders.groups.b]\n[destinations.orders.groups.a]\n[destinations.jobs]\n"
    )
    settings = Settings("memory://", {"config": path})
    assert settings.get_group_names("orders") == ["b", "a"]
    assert settings.get_group_names("jobs") == []
    assert settings.get_group_names("unlisted") == []


@pytest.mark.parametrize("connect", [mqkit.connect, mqkit.aio.connect])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        *(
            ({name: ""}, f"{name} must not be empty")
            for name in ("url", "config", "profile", "namespace", "store", "blobs")
        ),
        ({"namespace": 0}, "namespace name"),
        ({"create": "true"}, "create must be of type bool"),
        ({"blobs": False}, "blobs must be of type"),
        ({"store": 0}, "store must be of type"),
        ({"client_options": []}, "client_options must be of type"),
        ({"store_options": {"ssl": True}}, "store_options needs store="),
        ({"observers": mqkit.Observer()}, "observers must be of type"),
        ({"observers": [mqkit.Observer]}, "Observer instances"),
    ],
)
def test_an_empty_or_unusable_argument_is_refused(connect, options, expected):
    with patch.dict(os.environ, clear=True), pytest.raises(mqkit.ConfigError, match=expected):
        connect(**{"url": "memory://", **options})


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (mqkit.Queue, {"address": ""}),
        (mqkit.Queue, {"dead_letter": ""}),
        (mqkit.Topic, {"groups": None}),
        (mqkit.Group, {"address": 0}),
        (mqkit.Group, {"dead_letter": " "}),
    ],
)
def test_an_empty_field_of_a_definition_is_refused(cls, options):
    with pytest.raises(mqkit.ConfigError, match=next(iter(options))):
        cls("name", **options)


def test_in_place_must_be_a_boolean():
    with pytest.raises(mqkit.ConfigError, match="in_place"):
        mqkit.Retry(in_place="false")


def test_an_empty_environment_variable_counts_as_unset(load_settings):
    names = ("URL", "PROFILE", "NAMESPACE", "STORE", "BLOBS", "CREATE")
    settings = load_settings(env={f"MQKIT_{name}": "" for name in names})
    assert (settings.url, settings.namespace, settings.create) == ("memory://file", "shop", True)
    assert (settings.store, settings.blobs) == (None, None)


def test_every_option_that_toml_can_express_works_in_the_file(load_settings):
    text = """
        url = "memory://"
        store = "redis://localhost"
        client_options = { delay = "as written", nested = { password = "${PASSWORD}" } }
        store_options = { socket_timeout = 5 }
        [destinations.lease]
        prefetch_bytes = 1024
        on_unknown = "skip"
        groups.audit = { delivery = "at_most_once", start = "latest" }
        groups.billing.retry = { delays = ["1s", 2], in_place = true }
        groups.billing.circuit_breaker = { min_calls = 5, reset_timeout = "1m" }
        groups.billing.on_expired = "discard"
    """
    settings = load_settings(text, env={"PASSWORD": "s3cret"})
    assert settings.client_options == {"delay": "as written", "nested": {"password": "s3cret"}}
    assert settings.store_options == {"socket_timeout": 5}
    assert settings.build_consumer_options("lease", {"group": "audit"}) == ConsumerOptions(
        group="audit", prefetch_bytes=1024, on_unknown="skip", delivery="at_most_once"
    )
    billing = settings.build_consumer_options("lease", {"group": "billing"})
    assert billing.retry == mqkit.Retry(delays=[1, 2], in_place=True)
    assert billing.circuit_breaker == mqkit.CircuitBreaker(min_calls=5, reset_timeout=60)
    assert billing.on_expired == "discard"
    assert settings.configure_destination(mqkit.Topic("lease")).listed_groups[0].start == "latest"


def test_the_keys_of_a_table_are_derived_from_annotations():
    @dataclass
    class Breaker:
        reset_timeout: float | timedelta = 10

    @dataclass
    class Options:
        breaker: Breaker | None = None
        tags: Sequence[str] = ()
        hook: Callable[[], None] | None = None
        hooks: Sequence[Callable[[], None]] | None = None

    schema = derive_schema(Options)
    assert list(schema) == ["breaker", "tags"]
    table = {"breaker": {"reset_timeout": "2m"}, "tags": ["a"]}
    assert convert_table(table, schema) == {"breaker": Breaker(120), "tags": ["a"]}


@pytest.mark.parametrize("data", [b'url = "redis://:s3cret@h" # \xe9', b"url = redis://:s3cret@h"])
def test_an_unreadable_file_is_not_attached_to_the_error(tmp_path, data):
    (path := tmp_path / "mqkit.toml").write_bytes(data)
    with pytest.raises(mqkit.ConfigError, match="cannot be read as TOML") as caught:
        mqkit.connect(config=path)
    assert caught.value.__context__ is None and "s3cret" not in str(caught.value)
