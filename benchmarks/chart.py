"""Renders the README's chart, in colors that are legible on light and dark backgrounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.report import TIMES

BROKER_LABELS = {
    "redis": "Redis",
    "rabbitmq": "RabbitMQ",
    "kafka": "Kafka",
    "sqs": "SQS",
    "pubsub": "Pub/Sub",
}
PANEL_TITLES = {"drain": "Drain, a handler call per message", "bulk-send": "Bulk send"}
TEXT_COLOR, BAR_COLOR = "#747c86", "#2f81f7"
LEFT_MARGIN, PANEL_WIDTH, MAX_BAR_WIDTH, TOP_MARGIN, ROW_HEIGHT = 84, 340, 220, 32, 26


def render_svg(results: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the chart, or None if `results` lacks the ratio of any bar."""
    ratios = {(entry["broker"], entry["work"]): entry["ratio"] for entry in results}
    # The emulator caps the peers' streaming pull, so a ratio of rates would overstate mqkit.
    ratios["pubsub", "drain"] = ratios.get(("pubsub", "drain-cpu"))
    bars = [(broker, benchmark) for broker in BROKER_LABELS for benchmark in PANEL_TITLES]
    if not all(ratios.get(bar) for bar in bars):
        return None
    scale = MAX_BAR_WIDTH / max(1, *(ratios[bar] for bar in bars))
    bottom = TOP_MARGIN + ROW_HEIGHT * len(BROKER_LABELS)
    elements = [
        _render_text(
            LEFT_MARGIN - 10, TOP_MARGIN + ROW_HEIGHT * row + 16, label, 'text-anchor="end"'
        )
        for row, label in enumerate(BROKER_LABELS.values())
    ]
    for column, (benchmark, title) in enumerate(PANEL_TITLES.items()):
        x = LEFT_MARGIN + PANEL_WIDTH * column
        elements.append(_render_text(x, 18, title, 'font-weight="600"'))
        for row, broker in enumerate(BROKER_LABELS):
            ratio, y = ratios[broker, benchmark], TOP_MARGIN + ROW_HEIGHT * row
            size = f'width="{ratio * scale:.1f}" height="16" rx="2"'
            elements.append(f'<rect x="{x}" y="{y + 3}" {size} fill="{BAR_COLOR}"/>')
            label = f"{ratio:.1f}{TIMES}"
            if (broker, benchmark) == ("pubsub", "drain"):
                label += " less CPU"
            elements.append(
                _render_text(x + max(1, ratio) * scale + 6, y + 16, label, 'font-weight="600"')
            )
        line = f'd="M{x + scale:.1f} {TOP_MARGIN - 3}V{bottom + 3}" stroke-dasharray="3 2"'
        elements.append(f'<path {line} stroke="{TEXT_COLOR}" stroke-width="1.5"/>')
        elements.append(_render_text(x + scale - 6, bottom + 18, f"1{TIMES} = the best peer"))
    width, height = LEFT_MARGIN + PANEL_WIDTH * len(PANEL_TITLES), bottom + 28
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" fill="{TEXT_COLOR}" font-size="14" '
            'font-family="Helvetica, Arial, sans-serif">',
            "<title>mqkit's throughput as a multiple of the best peer's</title>",
            *elements,
            "</svg>\n",
        ]
    )


def _render_text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{text}</text>'
