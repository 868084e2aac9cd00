"""Short versions of the faults and transfers checks of `make faults`."""

import pytest

from contract_tests.faults import scenario
from contract_tests.faults.bank import scenario as bank
from contract_tests.faults.fault_target import FaultTarget, open_target
from contract_tests.faults.injected_bugs import BUG_INJECTORS
from contract_tests.faults.schedule import ScheduledFault, build_schedule

pytestmark = pytest.mark.timeout(600)


def test_every_fault_type_on_redis_causes_no_violation(tmp_path):
    with open_target("redis") as target:
        fault_groups = [scenario.PROCESS_FAULTS, [*target.injectors, "store killed"]]
        schedules = [build_schedule(1, names, len(names), mean_delay=0.5) for names in fault_groups]
        result = scenario.run_scenario(target, schedules, tmp_path, seed=1, min_sends=2000)
    assert result.violations == []
    assert result.history.confirmed_count >= 2000
    assert {fault.name for fault in result.history.faults} == {*fault_groups[0], *fault_groups[1]}


@pytest.mark.parametrize("injected_bug", [None, *BUG_INJECTORS])
def test_a_crash_loses_messages_only_if_a_bug_is_injected(injected_bug, get_server_url, tmp_path):
    target = FaultTarget(url := get_server_url("redis"), [url])
    schedule = [
        ScheduledFault(0.5, "poison message", 0, 0),
        ScheduledFault(1.5, "poison message", 1.5, 0),
    ]
    result = scenario.run_scenario(
        target, [schedule], tmp_path, seed=1, min_sends=3000, injected_bug=injected_bug
    )
    rules = {violation.rule for violation in result.violations}
    assert "lost" in rules if injected_bug else result.violations == [], result.violations[:5]


@pytest.mark.parametrize("broker", ["sqlite", "redis", "rabbitmq", "kafka", "sqs", "pubsub"])
def test_balances_are_exact_when_producers_relays_and_consumers_are_killed(
    broker, get_server_url, tmp_path
):
    result = bank.run_transfers(
        get_server_url(broker), get_server_url("postgres"), tmp_path, seed=1, kill_count=3
    )
    assert result.violations == []
    assert result.transfer_count > 0
    assert result.redelivery_count > 0, "no redelivery occurred, so deduplication was not tested"
