"""The stages, in the order in which a message passes them."""

from collections.abc import Callable
from functools import partial

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.exclusive_run import ExclusiveRunner
from mqkit._engine.consume.orphans import OrphanedCalls
from mqkit._engine.consume.payload_decoder import PayloadDecoder
from mqkit._engine.consume.stages.admission import AdmissionStage
from mqkit._engine.consume.stages.at_most_once import AtMostOnceStage
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.consume.stages.decode import DecodeStage
from mqkit._engine.consume.stages.dedupe import Claims, DedupeStage
from mqkit._engine.consume.stages.dedupe_guard import DedupeGuardStage
from mqkit._engine.consume.stages.key_order import KeyOrderStage
from mqkit._engine.consume.stages.overlap_guard import OverlapGuardStage
from mqkit._engine.consume.stages.payload_load import PayloadLoadStage
from mqkit._engine.consume.stages.poison.detector import PoisonStage, is_suspect
from mqkit._engine.definition import check_dedupe
from mqkit._engine.runtime.threads import StartThread, Timers
from mqkit.clock import to_seconds
from mqkit.options import ConsumerOptions

type CreateStage = Callable[[StageLinks], Stage]


def list_stages(
    bound: BoundDestination,
    options: ConsumerOptions,
    *,
    claims: Claims | None,
    orphans: OrphanedCalls | None,
    exclusive: ExclusiveRunner,
    timers: Timers,
    start: StartThread,
    on_mismatch: Callable[[BaseException], None] | None,
) -> list[CreateStage]:
    """Return a factory for each stage that this consumer uses.

    `orphans` is None for a pulling caller, and `on_mismatch` if `dedupe` need not be checked.
    """
    attempts, at_most_once = options.max_attempts, options.at_most_once
    payloads = PayloadDecoder(bound, options.idempotency_key)
    detect_suspect = None if at_most_once else partial(is_suspect, attempts)
    max_runtime = to_seconds(options.max_runtime, "max_runtime")
    clock, key_needs_payload = bound.handle.adapter.clock, options.idempotency_key is not None
    dedupe = claims and partial(
        DedupeStage, bound=bound, claims=claims, start_thread=start, at_most_once=at_most_once
    )

    stages: list[CreateStage] = [lambda links: DecodeStage(links, bound, payloads, detect_suspect)]
    if on_mismatch and not claims:
        stages.append(
            lambda links: DedupeGuardStage(links, partial(check_dedupe, bound), on_mismatch)
        )
    if orphans:
        stages.append(lambda links: OverlapGuardStage(links, orphans, clock, max_runtime))
    if bound.destination.ordered:
        stages.append(KeyOrderStage)
    stages.append(AdmissionStage)
    if dedupe and not key_needs_payload:
        stages.append(dedupe)
    if not at_most_once:
        stages.append(lambda links: PoisonStage(links, bound, attempts, exclusive, timers, start))
    stages.append(
        lambda links: PayloadLoadStage(links, bound, payloads, options.prefetch_bytes, start)
    )
    if dedupe and key_needs_payload:
        stages.append(dedupe)
    if at_most_once:
        stages.append(lambda links: AtMostOnceStage(links, bound, claims, timers, start))
    return stages
