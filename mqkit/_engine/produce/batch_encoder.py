"""Encodes the items of one batch request, each as it is read: the caller may reuse the object."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from mqkit._engine.produce.shared_producer import SharedProducer
from mqkit._engine.records import FRAMING, get_record_size
from mqkit._wire.envelope_template import EnvelopeTemplate
from mqkit.adapter import Record
from mqkit.errors import Error
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded, Outgoing

_NO_OPTIONS: SendOptions = {}


class BatchEncoder:
    """Encodes about `max_size` bytes of a batch."""

    def __init__(
        self,
        shared: SharedProducer,
        max_size: int,
        ids: list[str],
        send_ids: dict[int, str],
        on_refused: Callable[[int, Any, Error], None],
    ) -> None:
        """Each item appends its id to `ids`, or "" if it has none, which defines its index.

        `send_ids` receives the send ids by index. `on_refused` is called with the index, the item
        and the error of each item that cannot be sent.
        """
        self._shared = shared
        self._max_size = max_size
        self._ids = ids
        self._send_ids = send_ids
        self._on_refused = on_refused
        self._now = shared.get_time()
        self._time = shared.encoder.format_time(self._now)
        self.size = 0
        self.batches: list[tuple[list[int], list[Record]]] = [([], []) for _ in shared.senders]
        """The indexes and records of each priority."""

    def encode_items(self, items: Iterable[Any]) -> None:
        """Read `items` to their end, or until another of the last one's size would not fit."""
        templates: dict[type, EnvelopeTemplate | None] = {Outgoing: None, Encoded: None}
        # groupby reads one item past each group, so stopping between groups would lose it.
        for cls, group in groupby(items, type):
            if cls not in templates:
                templates[cls] = self._shared.get_template(cls)
            if template := templates[cls]:
                is_full = self._encode_from_template(group, template)
            else:
                is_full = self._encode_each(group)
            if is_full:
                return

    def _encode_each(self, items: Iterable[Any]) -> bool:
        """Return whether the request is full."""
        shared = self._shared
        for item in items:
            try:
                if type(item) is Outgoing:
                    encoded = shared.encode_message(item.payload, item.options)
                elif type(item) is Encoded:
                    encoded = shared.check_message(item)
                else:
                    encoded = shared.encode_message(item, _NO_OPTIONS, self._now)
            except Error as error:
                self._refuse_item(item, error)
                continue
            indexes, records = self.batches[encoded.priority]
            indexes.append(len(self._ids))
            records.append(encoded.record)
            if encoded.send_id:
                self._send_ids[len(self._ids)] = encoded.send_id
            self._ids.append(encoded.id)
            size = get_record_size(encoded.record) + FRAMING
            self.size += size
            if self.size + size > self._max_size:
                return True
        return False

    def _encode_from_template(self, payloads: Iterable[Any], template: EnvelopeTemplate) -> bool:
        """The fast path, for payloads of one class with no options. Returns as `_encode_each`."""
        write, max_unchecked_size = template.write, self._shared.max_unchecked_size
        overhead = template.get_overhead(self._time) + FRAMING
        encoded_payloads: list[bytes] = []
        free_size = self._max_size - self.size
        try:
            for payload in payloads:
                try:
                    size = len(data := write(payload)) + overhead
                    if size > max_unchecked_size:
                        self._shared.check_size(size - FRAMING)
                except Exception as error:
                    self._append_records(encoded_payloads, template)
                    self._refuse_item(payload, self._shared.encoder.create_error(error))
                    continue
                encoded_payloads.append(data)
                free_size -= size
                if size > free_size:
                    return True
        finally:
            self.size = self._max_size - free_size
            self._append_records(encoded_payloads, template)
        return False

    def _refuse_item(self, item: Any, error: Error) -> None:
        self._on_refused(len(self._ids), item, error)
        self._ids.append(item.id if type(item) is Encoded else "")

    def _append_records(self, encoded_payloads: list[bytes], template: EnvelopeTemplate) -> None:
        ids, new_records = template.create_records(self._time, encoded_payloads)
        indexes, records = self.batches[0]
        indexes += range(len(self._ids), len(self._ids) + len(ids))
        records += new_records
        self._ids += ids
        encoded_payloads.clear()
