"""The rows of the guarantees table. Tests name them with `@pytest.mark.proves`."""

PROMISES = {
    1: "Sent means stored",
    2: "Acked means handled",
    3: "Waiting is durable",
    4: "Attempts are finite",
    5: "Slow is not failed",
    6: "Keys keep their order",
    7: "Done stays done",
    8: "Bad input is kept",
    9: "Nothing grows without bound",
    10: "Nothing is ignored",
}

FEATURES = (
    "apps and middleware",
    "asyncio",
    "at most once",
    "backpressure",
    "batch handlers",
    "dead letters",
    "expiry",
    "graceful stop",
    "large payloads",
    "namespaces",
    "payloads and headers",
    "priorities",
    "pull",
    "results",
    "stats",
    "threads and fork",
    "topics",
    "versions",
)

_TITLES = {number: f"{number}. {text}" for number, text in PROMISES.items()} | {
    feature: feature.capitalize() for feature in FEATURES
}
ROWS = tuple(_TITLES.values())


def get_row_title(guarantee):
    """Return the row title for `guarantee`, a promise number or a feature name."""
    return _TITLES[guarantee]
