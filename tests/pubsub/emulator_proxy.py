"""A gRPC proxy for the emulator, which adds TLS, logins and IAM."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.iam.v1 import policy_pb2
from google.oauth2.credentials import Credentials

from mqkit_pubsub import api

METHODS = {value.path: value for value in vars(api).values() if isinstance(value, api.Method)}


class EmulatorProxy(grpc.GenericRpcHandler):
    """`rules` maps a method to a function of the request and its context, which runs first.

    A rule may abort the call or return the response. Otherwise the request is forwarded.
    """

    def __init__(self, upstream, certificates, options=()):
        self.rules = {}
        self.requests = []
        self.logins = set()
        self.policies = defaultdict(policy_pb2.Policy)
        self.denied_permissions = set()
        self._upstream = grpc.insecure_channel(upstream)
        self._server = grpc.server(ThreadPoolExecutor(16), [self], options=options)
        pair = (certificates.server_key.read_bytes(), certificates.server_cert.read_bytes())
        self.port = self._server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        self.url = f"pubsub://mqkit-test?endpoint=127.0.0.1:{self.port}"
        self.client_options = {
            "credentials": Credentials("made-up-token"),
            "ssl_credentials": grpc.ssl_channel_credentials(certificates.ca.read_bytes()),
        }
        self._server.start()

    def close(self):
        self._server.stop(0).wait()
        self._upstream.close()

    def get_requests(self, method):
        return [request for each, request in self.requests if each is method]

    def refuse_requests(self, *methods, code=grpc.StatusCode.PERMISSION_DENIED):
        for method in methods:
            self.rules[method] = lambda request, context: context.abort(code, "refused")

    def service(self, details):
        method = METHODS[details.method]

        def handle_request(data, context):
            self.logins.add(dict(context.invocation_metadata()).get("authorization"))
            self.requests.append((method, method.request.FromString(data)))
            request = method.request.FromString(data)
            rule = self.rules.get(method)
            if rule and isinstance(response := rule(request, context), method.response):
                return response.SerializeToString()
            if method.subject == "resource":
                return self._handle_iam(method, request).SerializeToString()
            if method is api.CREATE_SUBSCRIPTION:
                request.ClearField("message_retention_duration")  # The emulator's limit is lower.
            call = self._upstream.unary_unary(method.path).future(
                request.SerializeToString(), context.time_remaining()
            )
            context.add_callback(call.cancel)
            if call.code() is not grpc.StatusCode.OK:
                context.abort(call.code(), call.details())
            return call.result()

        return grpc.unary_unary_rpc_method_handler(handle_request)

    def _handle_iam(self, method, request):
        if method is api.TEST_PERMISSIONS:
            return method.response(permissions=set(request.permissions) - self.denied_permissions)
        if method is api.SET_POLICY:
            self.policies[request.resource] = request.policy
        return self.policies[request.resource]
