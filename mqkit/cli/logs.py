"""Logging for the long-running commands."""

import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from mqkit.cli.options import create_option
from mqkit.cli.output import escape_controls, escape_line

log = logging.getLogger("mqkit.cli")

_RECORD_FIELDS = ("message_id", "destination", "group", "attempt")
_CLIENT_LOGGERS = ("pika", "botocore", "urllib3")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


LogLevelOption = Annotated[
    LogLevel | None, create_option(help="Default: info.", case_sensitive=False)
]


def configure_logging(level: LogLevel | None, *, as_json: bool) -> None:
    """Log to standard error at `level`, INFO by default, as text or as JSON Lines.

    If the app has configured logging, only an explicit `level` or `as_json` changes that.
    """
    root = logging.root
    if not root.handlers:
        root.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_TextFormatter())
        level = level or LogLevel.INFO
    elif not (level or as_json):
        return
    if level:
        root.setLevel(level.upper())
        # mqkit reports their failures itself, without the secrets that their logs may contain.
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
    if as_json:
        if not any(map(_is_console_handler, root.handlers)):
            root.addHandler(logging.StreamHandler())
        for console_handler in filter(_is_console_handler, root.handlers):
            console_handler.setFormatter(_JsonFormatter())


def _is_console_handler(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stderr, sys.stdout)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        line = f"{time} {record.levelname:<7} [{record.process}] {escape_line(record.getMessage())}"
        if not record.exc_info:
            return line
        return f"{line}\n{escape_controls(self.formatException(record.exc_info))}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
        }
        entry |= {name: getattr(record, name) for name in _RECORD_FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
