"""Sends requests to one namespace of an API server, and translates its errors.

The SDK loads credentials and opens connections. Bodies are plain JSON, because the SDK's typed
calls take seconds to import and differ between versions.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import kubernetes
import urllib3
import websocket

from pytest_sandbox.errors import Unavailable, describe_root_cause
from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.providers.cloud.service import CloudError, ErrorCategory
from pytest_sandbox.providers.kubernetes.settings import (
    CONTEXT,
    NAMESPACE,
    TEMPLATE,
    KubernetesSettings,
)

#: The verbs that are needed, by API group and resource.
RIGHTS = {
    ("", "pods"): ("create", "delete", "get", "list"),
    ("", "pods/exec"): ("create", "get"),
    ("", "events"): ("list",),
    ("batch", "jobs"): ("create", "delete", "get", "patch"),
}
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_PREFIXES = {"jobs": "/apis/batch/v1"}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
sdk: Any = kubernetes  # how much of it is typed depends on its version


class AlreadyExistsError(CloudError):
    """An earlier attempt already created the object."""


class Cluster:
    """A connection to the API server."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._timeout = settings.request_timeout
        self._config = sdk.client.Configuration()
        self._config.connection_pool_maxsize = 64
        default_namespace = _load_credentials(self._config, settings)
        self.namespace = settings.namespace or default_namespace
        self._http = sdk.client.rest.RESTClientObject(self._config).pool_manager
        self._has_answered = False

    def send_request(self, method: str, resource: str, body: object = None, **query: str) -> Any:
        kind = "merge-patch+json" if method == "PATCH" else "json"
        try:
            reply = self._http.request(
                method,
                self._build_url(resource, list(query.items())),
                body=None if body is None else json.dumps(body, default=str),
                headers={"content-type": f"application/{kind}", **self._get_auth_headers()},
                timeout=self._timeout,
                retries=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._build_connection_error(describe_root_cause(error)) from None
        if reply.status >= 300:
            raise self._build_status_error(reply.status, reply.data)
        self._has_answered = True
        return json.loads(reply.data)

    def open_exec_stream(self, pod: str, container: str, argv: list[str]) -> websocket.WebSocket:
        """Run `argv` in a container. Each message's first byte is 0, 1 or 2, for its stream."""
        query = [("container", container), *(("command", word) for word in argv)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        url = "ws" + self._build_url(f"pods/{pod}/exec", query).removeprefix("http")
        try:
            opened: websocket.WebSocket = sdk.stream.ws_client.create_websocket(
                self._config, url, self._get_auth_headers()
            )
        except websocket.WebSocketBadStatusException as error:
            raise self._build_status_error(error.status_code, error.resp_body or b"") from None
        except (OSError, websocket.WebSocketException) as error:
            raise self._build_connection_error(describe_root_cause(error)) from None
        return opened

    def is_allowed(self, group: str, resource: str, verb: str) -> bool:
        name, _, part = resource.partition("/")
        attributes = {"group": group, "resource": name, "subresource": part, "verb": verb}
        review = {"spec": {"resourceAttributes": attributes | {"namespace": self.namespace}}}
        return bool(self.send_request("POST", _REVIEWS, review)["status"]["allowed"])

    def build_rbac_error(self, reason: str) -> CloudError:
        rules = (
            f'- {{apiGroups: ["{group}"], resources: [{resource}], verbs: [{", ".join(verbs)}]}}'
            for (group, resource), verbs in RIGHTS.items()
        )
        role = [
            "apiVersion: rbac.authorization.k8s.io/v1",
            "kind: Role",
            f'metadata: {{name: pytest-sandbox, namespace: "{self.namespace}"}}',
            "rules:",
            *rules,
        ]
        return CloudError(
            ErrorCategory.DENIED, reason, "\n    ".join(["bind this Role to the account:", *role])
        )

    def _build_url(self, resource: str, query: list[tuple[str, str]]) -> str:
        prefix = _PREFIXES.get(resource.partition("/")[0], "/api/v1")
        is_path = resource.startswith("/")
        path = resource if is_path else f"{prefix}/namespaces/{self.namespace}/{resource}"
        return f"{self._config.host.rstrip('/')}{path}?{urlencode(query)}"

    def _get_auth_headers(self) -> dict[str, str]:
        """Return the headers. Not cached, so that the SDK refreshes an expired token."""
        return {
            setting["key"]: setting["value"] for setting in self._config.auth_settings().values()
        }

    def _build_connection_error(self, detail: str) -> CloudError:
        reason = f"the Kubernetes API at {self._config.host} does not answer ({detail})"
        # A server that has responded before is probably restarting, so retry for longer.
        kind = ErrorCategory.THROTTLED if self._has_answered else ErrorCategory.TRANSIENT
        return CloudError(kind, reason, f"check the cluster, KUBECONFIG and {CONTEXT}")

    def _build_status_error(self, status: int, body: bytes) -> CloudError:
        try:
            answer = json.loads(body)
            message, code = str(answer["message"]), answer.get("reason")
        except (ValueError, LookupError, TypeError):
            message, code = body.decode(errors="replace").strip()[:200] or f"status {status}", None
        # Omit the pod's name, so that all workers produce the same message.
        reason = f"Kubernetes refused: {message.rpartition(' is forbidden: ')[2]}"
        if code == "AlreadyExists":
            return AlreadyExistsError(ErrorCategory.REFUSED, reason, "run again")
        if status == 401 or (status == 403 and '"system:anonymous"' in message):
            problem = "rejected the" if status == 401 else "received no"
            reason = f"Kubernetes at {self._config.host} {problem} credentials"
            return CloudError(ErrorCategory.DENIED, reason, "log in again, or check KUBECONFIG")
        if status == 403 and " cannot " in message and " resource " in message:
            return self.build_rbac_error(reason)
        if "exceeded quota" in message:  # a pod that has just gone may still be counted
            return CloudError(
                ErrorCategory.TRANSIENT,
                reason,
                "lower --sandbox-workers or `resources`, or raise it",
            )
        if status == 404 and message.startswith("namespaces "):
            return CloudError(ErrorCategory.REFUSED, reason, f"create it, or correct {NAMESPACE}")
        if status == 404:
            return CloudError(ErrorCategory.NOT_FOUND, reason, "run again")
        if status == 409 or "error looking up service account" in message:
            return CloudError(ErrorCategory.TRANSIENT, reason, "run again")
        if status == 429 or status >= 500:
            return self._build_connection_error(message)
        return CloudError(
            ErrorCategory.REFUSED, reason, f"give the cluster what it asks for in {TEMPLATE}"
        )


def _load_credentials(config: Any, settings: KubernetesSettings) -> str:
    """Load credentials into `config`, and return their default namespace."""
    path = settings.kubeconfig or os.path.expanduser("~/.kube/config")
    has_kubeconfig = settings.kubeconfig or settings.context or os.path.exists(path)
    try:
        if not has_kubeconfig and os.environ.get("KUBERNETES_SERVICE_HOST"):
            path = "this pod's service account"
            sdk.config.load_incluster_config(config)
            return Path(_OWN_NAMESPACE).read_text().strip()
        # The SDK writes embedded keys to files. In the cache, no sandbox sees them.
        with _capture_sdk_errors() as sdk_errors:
            sdk.config.load_kube_config(
                path, settings.context or None, config, False, ensure_cache_directory("kubernetes")
            )
        kubeconfig = sdk.config.kube_config.KubeConfigMerger(path).config
        name = settings.context or kubeconfig["current-context"]
        context = kubeconfig["contexts"].get_with_name(name)["context"]
        has_credentials = config.api_key or config.cert_file
        failed_command = None if has_credentials else _get_exec_command(kubeconfig, context)
    except Exception as error:  # the SDK passes on whatever a malformed file causes
        # A YAML error quotes the file's line, which may hold a token.
        detail = getattr(error, "problem", None) or " ".join(str(error).split())
        raise Unavailable(
            f"there are no usable Kubernetes credentials in {path} ({detail})",
            f"set KUBECONFIG to a kubeconfig file, and {CONTEXT} to one of its contexts",
        ) from None
    if failed_command:  # the SDK only logs this, and would continue as an anonymous user
        # On a terminal the plugin prints its own error, and the SDK logs an unrelated exception.
        details = "".join(f" ({error})" for error in sdk_errors if "'NoneType'" not in error)
        raise Unavailable(
            f"the credential plugin `{failed_command}` in {path} failed{details}",
            "install the plugin or log in again, until `kubectl auth whoami` succeeds",
        )
    return str(context.safe_get("namespace") or "default")


def _get_exec_command(kubeconfig: Any, context: Any) -> str | None:
    """Return the command of the exec credential plugin of the user of `context`, if it has one."""
    for entry in kubeconfig.safe_get("users") or ():
        entry = getattr(entry, "value", entry)
        if entry["name"] == context.safe_get("user") and "exec" in (entry.get("user") or ()):
            return str(entry["user"]["exec"].get("command"))
    return None


@contextmanager
def _capture_sdk_errors() -> Iterator[list[str]]:
    """Collect, and do not print, the errors that the kubeconfig loader logs on the root logger."""
    messages: list[str] = []

    def filter_record(record: logging.LogRecord) -> bool:
        is_loader_error = record.module == "kube_config" and record.levelno >= logging.ERROR
        if is_loader_error:
            messages.append(" ".join(record.getMessage().split()))
        return not is_loader_error

    logging.root.addFilter(filter_record)
    try:
        yield messages
    finally:
        logging.root.removeFilter(filter_record)
