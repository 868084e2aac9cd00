"""Operations on queues and topics, for the `mqkit` command and other tools."""

from mqkit.admin.consumers import count_interrupted, count_overdue
from mqkit.admin.inspection import (
    check_definition,
    find_groups,
    get_broker_url,
    get_settings,
    list_groups,
)
from mqkit.admin.json_encoder import JsonEncoder
from mqkit.admin.move import Move
from mqkit.admin.move_source import MoveCounts
from mqkit.admin.untyped import create_untyped_consumer, get_payload_json, remove_payload_type

__all__ = [
    "JsonEncoder",
    "Move",
    "MoveCounts",
    "check_definition",
    "count_interrupted",
    "count_overdue",
    "create_untyped_consumer",
    "find_groups",
    "get_broker_url",
    "get_payload_json",
    "get_settings",
    "list_groups",
    "remove_payload_type",
]
