"""The protocol of each cloud's metadata service: headers, tokens and status codes.

The documents come from the profiles. This module is independent of any HTTP client or server.
"""

import base64
import json
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_sandbox.simulation.metadata.documents import (
    DocumentDirectory,
    Documents,
    HTTPRequest,
    NoReply,
    Reply,
)

MAX_TOKEN_SECONDS = 21600
#: A sandboxed client must not be able to fill the memory of the host that serves it.
TOKEN_LIMIT = 100_000
AZURE_VERSIONS = ["2025-04-07", "2023-07-01", "2021-12-13", "2021-02-01", "2017-12-01"]
_DATE = r"\d{4}-\d\d-\d\d"

NOT_FOUND = Reply(404, "Not Found")
WRONG_METHOD = Reply(405, "Method Not Allowed")


def _make_json_reply(document: Any, status: int = 200) -> Reply:
    return Reply(status, json.dumps(document, default=str), {"Content-Type": "application/json"})


def _format_listing(directory: Mapping[str, Any], directory_type: type = DocumentDirectory) -> str:
    return "\n".join(
        name + "/" * isinstance(item, directory_type) for name, item in directory.items()
    )


def _handle_plain(service: Documents, request: HTTPRequest) -> Reply:
    node = service.indexes.get(request.path.rstrip("/"), service.find_node(request.path))
    if node is None:
        return NOT_FOUND
    if request.method != "GET":
        return WRONG_METHOD
    if isinstance(node, DocumentDirectory):
        return Reply(200, _format_listing(node))
    return Reply(200, node) if isinstance(node, str) else _make_json_reply(node)


def _handle_with_tokens(service: Documents, request: HTTPRequest, *token_headers: str) -> Reply:
    """The session protocol of EC2's IMDSv2, which Alibaba and Firecracker copied."""
    if re.fullmatch(f"/(latest|{_DATE})/api/token/?", request.path):
        return _grant_token(service, request, token_headers)
    sent = [request.headers[name] for name in token_headers if name in request.headers]
    needs_token = sent or service.tokens == "required"
    if needs_token and not any(service.token_expiries.get(t, 0) > time.time() for t in sent):
        return Reply(401, "Unauthorized")
    return _handle_plain(
        service, request._replace(path=re.sub(f"^/{_DATE}", "/latest", request.path))
    )


def _grant_token(service: Documents, request: HTTPRequest, token_headers: Sequence[str]) -> Reply:
    if request.method != "PUT":
        return WRONG_METHOD
    if "x-forwarded-for" in request.headers or not request.path.startswith("/latest/"):
        return Reply(403, "Forbidden")
    for name in (f"{header}-ttl-seconds" for header in token_headers):
        seconds = request.headers.get(name, "")
        if re.fullmatch("[0-9]{1,5}", seconds) and 1 <= int(seconds) <= MAX_TOKEN_SECONDS:
            if service.tokens == "unreachable":  # a hop limit of 1, seen from a container
                raise NoReply
            if len(service.token_expiries) >= TOKEN_LIMIT:
                service.token_expiries.clear()
            token = secrets.token_urlsafe(42)
            service.token_expiries[token] = time.time() + int(seconds)
            return Reply(200, token).with_headers({name: seconds})
    return Reply(400, "Bad Request")


def _handle_aws(service: Documents, request: HTTPRequest) -> Reply:
    reply = _handle_with_tokens(service, request, "x-aws-ec2-metadata-token")
    return reply.with_headers({"Server": "EC2ws", "Content-Type": "text/plain"})


def _handle_alibaba(service: Documents, request: HTTPRequest) -> Reply:
    return _handle_with_tokens(service, request, "x-aliyun-ecs-metadata-token")


def _handle_firecracker(service: Documents, request: HTTPRequest) -> Reply:
    reply = _handle_with_tokens(service, request, "x-metadata-token", "x-aws-ec2-metadata-token")
    if (
        reply.status == 200
        and request.method == "GET"
        and "json" in request.headers.get("accept", "")
    ):
        reply = _make_json_reply(service.find_node(request.path))
    return reply.with_headers({"Server": "Firecracker API"})


def _handle_gcp(service: Documents, request: HTTPRequest) -> Reply:
    flavor = {"Metadata-Flavor": "Google", "Server": "Metadata Server for VM"}
    node = service.find_node(request.path)
    headers = request.headers
    has_header = (
        headers.get("metadata-flavor") == "Google" or "x-google-metadata-request" in headers
    )
    if request.path.startswith("/computeMetadata/v1") and (
        not has_header or "x-forwarded-for" in headers
    ):
        reply = Reply(403, "Missing Metadata-Flavor:Google header.")
    elif node is None and (account := _find_identity_account(service, request)):
        reply = _make_google_id_token(account, request.query.get("audience"))
    elif node is None or request.method != "GET":
        reply = _handle_plain(service, request)
    elif request.path.rstrip("/").endswith("/token") or isinstance(node, list):
        reply = _make_json_reply(node)
    elif request.query.get("recursive", "").lower() == "true" and isinstance(node, dict):
        reply = _make_json_reply(
            _convert_google_tree(node, request.path.rstrip("/").rpartition("/")[2])
        )
    elif request.query.get("alt") == "json":
        reply = _make_json_reply(node)
    else:
        text = _format_listing(node, dict) + "\n" if isinstance(node, dict) else str(node)
        reply = Reply(200, text, {"Content-Type": "application/text"})
    return reply.with_headers(flavor)


def _find_identity_account(service: Documents, request: HTTPRequest) -> dict[str, Any] | None:
    """Return the service account if `request` is for its ID token, otherwise None."""
    path = re.fullmatch("(.*/service-accounts/[^/]+)/identity/?", request.path)
    account = service.find_node(path[1]) if path else None
    return account if isinstance(account, dict) else None


def _make_google_id_token(account: Mapping[str, Any], audience: str | None) -> Reply:
    """Return an ID token that clients can decode, with a dummy signature."""
    if not audience:
        return Reply(400, "non-empty audience parameter required")
    now, subject = int(time.time()), "123456789012345678901"
    claims = {"iss": "https://accounts.google.com", "aud": audience, "iat": now, "exp": now + 3600}
    claims |= {"sub": subject, "azp": subject}
    claims |= {"email": str(account.get("email", "")), "email_verified": True}
    header = {"alg": "RS256", "kid": "simulated", "typ": "JWT"}
    parts = (json.dumps(header), json.dumps(claims), "simulated-signature")
    encoded = (base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)
    return Reply(200, ".".join(encoded))


def _convert_google_tree(node: Any, name: str) -> Any:
    """Recursive replies use camelCase, except for names that users chose, and omit tokens."""
    if not isinstance(node, dict):
        return node

    def convert_key(key: str) -> str:
        keep = name in ("attributes", "service-accounts")
        return key if keep else re.sub("-(.)", lambda match: match[1].upper(), key)

    return {
        convert_key(key): _convert_google_tree(item, key)
        for key, item in node.items()
        if key != "token"
    }


def _handle_azure(service: Documents, request: HTTPRequest) -> Reply:
    def make_bad_request(reason: str, **more: Any) -> Reply:
        return _make_json_reply({"error": f"Bad request. {reason}", **more}, 400)

    node = service.find_node(request.path)
    is_leaf = not isinstance(node, dict | list)
    if request.path.rstrip("/") == "/metadata/versions":
        reply = _make_json_reply({"apiVersions": AZURE_VERSIONS})
    elif not request.path.startswith("/metadata/"):
        reply = _make_json_reply({"error": "Not found"}, 404)
    elif request.headers.get("metadata", "").lower() != "true":
        reply = make_bad_request("Required metadata header not specified")
    elif "x-forwarded-for" in request.headers:
        reply = make_bad_request("Proxies are not supported")
    elif not re.fullmatch(_DATE, request.query.get("api-version", "")):
        newest = {"newest-versions": AZURE_VERSIONS[:3]}
        reply = make_bad_request(
            "api-version is invalid or was not specified in the request", **newest
        )
    elif node is None or request.method != "GET":
        reply = _handle_plain(service, request)
    elif request.path.rstrip("/") == "/metadata/identity/oauth2/token":
        reply = _make_azure_token(node, request)
    elif request.query.get("format") == "text":
        text = _format_listing(node, dict) if isinstance(node, dict) else str(node)
        reply = Reply(200, text)
    else:
        reply = make_bad_request("A leaf needs format=text") if is_leaf else _make_json_reply(node)
    return reply.with_headers({"Server": "Microsoft-IIS/10.0"})


def _handle_azure_identity(service: Documents, request: HTTPRequest) -> Reply:
    """The managed identity endpoint of App Service, Functions and Container Apps."""
    node = service.find_node(request.path)
    if not request.headers.get("x-identity-header"):
        return _make_json_reply({"statusCode": 401, "message": "X-IDENTITY-HEADER is missing"}, 401)
    if not re.match(_DATE, request.query.get("api-version", "")):
        return _make_json_reply(
            {"statusCode": 400, "message": "api-version is missing or invalid"}, 400
        )
    if node is None or isinstance(node, DocumentDirectory) or request.method != "GET":
        return _handle_plain(service, request)
    return _make_azure_token(node, request)


def _make_azure_token(token: Any, request: HTTPRequest) -> Reply:
    """Return the profile's `token` with the requested resource and client id."""
    if not request.query.get("resource"):
        why = "Required query variable 'resource' is missing"
        return _make_json_reply({"error": "invalid_request", "error_description": why}, 400)
    requested = {
        name: request.query[name] for name in ("resource", "client_id") if name in request.query
    }
    return _make_json_reply(token | requested if isinstance(token, dict) else token)


def handle_kubernetes(service: Documents, request: HTTPRequest) -> Reply:
    def make_failure(code: int, reason: str) -> Reply:
        status = {"kind": "Status", "apiVersion": "v1", "status": "Failure"}
        return _make_json_reply(status | {"reason": reason, "message": reason, "code": code}, code)

    node = service.find_node(request.path)
    if not request.headers.get("authorization", "").lower().startswith("bearer "):
        return make_failure(401, "Unauthorized")
    if request.method != "GET":
        return make_failure(403, "Forbidden")
    if node is None or isinstance(node, DocumentDirectory):
        return make_failure(404, "NotFound")
    return _handle_plain(service, request)


def _handle_oracle(service: Documents, request: HTTPRequest) -> Reply:
    is_v1 = request.path.startswith("/opc/v1/")
    if is_v1 and service.tokens == "required":
        return NOT_FOUND
    if (
        request.path.startswith("/opc/v2/")
        and request.headers.get("authorization") != "Bearer Oracle"
    ):
        return Reply(401, "Unauthorized")
    return _handle_plain(
        service, request._replace(path=request.path.replace("/opc/v1/", "/opc/v2/"))
    )


PROTOCOLS: dict[str, Callable[[Documents, HTTPRequest], Reply]] = {
    "plain": _handle_plain,
    "aws": _handle_aws,
    "gcp": _handle_gcp,
    "azure": _handle_azure,
    "azure-identity": _handle_azure_identity,
    "alibaba": _handle_alibaba,
    "oracle": _handle_oracle,
    "firecracker": _handle_firecracker,
}
