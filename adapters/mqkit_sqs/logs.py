"""Drops botocore's debug log during mqkit's calls, but not during the application's."""

import logging
import threading


class _DebugLogFilter(threading.local):
    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.active or record.levelno > logging.DEBUG


debug_log_filter = _DebugLogFilter()

# These log whole requests and responses, including session tokens and assumed roles' keys.
for _name in ("auth", "credentials", "endpoint", "parsers", "utils"):
    logging.getLogger(f"botocore.{_name}").addFilter(debug_log_filter)
