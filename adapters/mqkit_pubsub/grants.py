"""The roles that Pub/Sub's service agent needs to count deliveries and to dead-letter."""

from contextlib import suppress

from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession

from mqkit.adapter import ConfigError, Unavailable
from mqkit_pubsub.api import GET_POLICY, SET_POLICY
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.errors import Conflict, PermissionDenied

PROJECTS_URL = "https://cloudresourcemanager.googleapis.com/v3/projects"
_MAX_ATTEMPTS = 5


class Grants:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._project_number = connection.options.project_number

    def grant_role(self, resource: str, role: str) -> None:
        """Grant `role` on the topic or subscription `resource` to the service agent."""
        options = self._connection.options
        if not options.grant or options.emulator:  # The emulator has no IAM.
            return
        self._project_number = self._project_number or self._fetch_project_number()
        agent = (
            f"serviceAccount:service-{self._project_number}@gcp-sa-pubsub.iam.gserviceaccount.com"
        )
        with suppress(PermissionDenied):
            for _ in range(_MAX_ATTEMPTS):
                with suppress(Conflict):
                    return self._add_binding(resource, role, agent)
            raise Unavailable(f'the IAM policy of "{resource}" keeps changing')
        raise ConfigError(
            f'not allowed to grant {role} on "{resource}" to {agent}, without which Pub/Sub does '
            "not count deliveries; declare with roles/pubsub.admin, or grant that agent "
            "roles/pubsub.publisher and roles/pubsub.subscriber yourself and add ?grant=false"
        )

    def _add_binding(self, resource: str, role: str, member: str) -> None:
        version = {"requested_policy_version": 3}  # Earlier versions omit conditions.
        policy = self._connection.call_method(GET_POLICY, resource=resource, options=version)
        for binding in policy.bindings:
            if binding.role == role and not binding.HasField("condition"):
                if member in binding.members:
                    return
                binding.members.append(member)
                break
        else:
            policy.bindings.add(role=role, members=[member])
        self._connection.call_method(SET_POLICY, resource=resource, policy=policy)

    def _fetch_project_number(self) -> int:
        project = self._connection.project
        if project.isdecimal():
            return int(project)
        reason = f'cannot look up the number of project "{project}"'
        with (
            suppress(OSError, GoogleAuthError),
            AuthorizedSession(self._connection.get_credentials()) as session,  # type: ignore[no-untyped-call]
        ):
            response = session.get(f"{PROJECTS_URL}/{project}", timeout=self._connection.timeout)
            if response.ok:
                return int(response.json()["name"].removeprefix("projects/"))
            if response.status_code < 429:
                raise ConfigError(
                    f"{reason} (HTTP {response.status_code}); add ?project_number=N to the URL"
                )
        raise Unavailable(f"{reason}; try again, or add ?project_number=N to the URL")
