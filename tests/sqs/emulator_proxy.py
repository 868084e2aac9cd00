"""An HTTP proxy for the emulator, which records requests and can replace their responses."""

import json
import ssl
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


class EmulatorProxy(ThreadingHTTPServer):
    """`rules` maps an operation to a function of its parameters and a forwarding function.

    A rule returns a status and a document, or None to close the connection without a response.
    """

    request_queue_size = 64

    def __init__(self, upstream, certificates=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.rules = {}
        self.requests = []
        self.logins = set()
        if certificates:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(certificates.server_cert, certificates.server_key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        scheme = "https" if certificates else "http"
        self.url = f"sqs://us-east-1?endpoint_url={scheme}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_requests(self, operation):
        return [params for name, params in self.requests if name == operation]

    def refuse_requests(self, *operations, status=403, code="AccessDenied"):
        for operation in operations:
            self.rules[operation] = lambda params, forward_params: (status, {"__type": code})

    def list_subscriptions(self, members):
        """Make SNS list the `<member>` elements in `members`, whatever is subscribed."""
        result = "ListSubscriptionsByTopicResult"
        xml = f"<R><{result}><Subscriptions>{members}</Subscriptions></{result}></R>"
        self.rules["ListSubscriptionsByTopic"] = lambda params, forward_params: (200, {"xml": xml})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if target := self.headers["X-Amz-Target"]:
            operation, params = target.partition(".")[2], json.loads(body)
        else:
            params = dict(parse_qsl(body.decode()))
            operation = params["Action"]
        self.server.requests.append((operation, params))
        self.server.logins.add(self.headers["Authorization"].split("=")[1].partition("/")[0])

        def forward_params(params):
            status, reply = self._forward_request(json.dumps(params).encode())
            return status, json.loads(reply)

        with suppress(OSError):
            if not (rule := self.server.rules.get(operation)):
                self._send_response(*self._forward_request(body))
            elif response := rule(params, forward_params):
                status, document = response
                error = f"<R><Error><Code>{document.get('__type')}</Code></Error></R>"
                xml = document.get("xml", error)
                self._send_response(status, (json.dumps(document) if target else xml).encode())

    def _forward_request(self, body):
        headers = dict(self.headers) | {"Content-Length": str(len(body))}
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request("POST", self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def _send_response(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
