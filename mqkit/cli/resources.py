"""`mqkit plan` and `mqkit declare`."""

from typing import Any

from mqkit import Broker, Destination, admin
from mqkit.cli.apps import check_config_tables, load_destinations
from mqkit.cli.options import AppPath, BrokerOptions, Json, require_shared_broker
from mqkit.cli.output import format_count, print_json, print_text


def plan(app: AppPath, json: Json = False, *, broker_options: BrokerOptions) -> None:
    """Print the resources and permissions that an app needs. No broker is contacted."""
    broker_options.export_environment()
    with broker_options.connect_broker() as broker:
        plans = [_describe_plan(broker, each) for each in _load_checked_destinations(app, broker)]
    if json:
        print_json(plans)
        return
    for entry in plans:
        print_text(f'{entry["kind"]} "{entry["name"]}" on {entry["broker"]}\n  Resources')
        width = max((len(resource["kind"]) for resource in entry["resources"]), default=0)
        for resource in entry["resources"]:
            print_text(f"    {resource['kind']:<{width}}  {resource['name']}")
        if entry["permissions"]:
            print_text("\n    ".join(["  Permissions", *entry["permissions"]]))


def declare(app: AppPath, json: Json = False, *, broker_options: BrokerOptions) -> None:
    """Create an app's missing resources, even if the config has create = false."""
    broker_options.export_environment()
    plans = []
    with broker_options.connect_broker(create=True) as broker:
        destinations = _load_checked_destinations(app, broker)
        for destination in destinations:
            require_shared_broker(broker, destination)
        for destination in destinations:
            broker.declare(destination)
            plans.append(entry := _describe_plan(broker, destination))
            if not json:
                resources = format_count(len(entry["resources"]), "resource")
                print_text(f"Declared {destination} on {entry['broker']}: {resources}.")
    if json:
        print_json(plans)


def _load_checked_destinations(app: str, broker: Broker) -> list[Destination[Any]]:
    destinations = load_destinations(app)
    # A mistyped table would create a group, or a destination without its `url` or `address`.
    check_config_tables(app, admin.get_settings(broker), shared=True)
    return list(destinations.values())


def _describe_plan(broker: Broker, destination: Destination[Any]) -> dict[str, Any]:
    broker_plan = broker.plan(destination)
    return {
        "kind": destination.kind,
        "name": destination.name,
        "broker": str(admin.get_broker_url(broker, destination)),
        "resources": [{"kind": kind, "name": name} for kind, name in broker_plan.resources],
        "permissions": broker_plan.permissions,
    }
