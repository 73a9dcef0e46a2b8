"""The document store of a simulated service, and its request and response types."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class HTTPRequest(NamedTuple):
    """A request to a simulated service."""

    method: str
    path: str
    query: Mapping[str, str]
    #: The headers, with lower-case names.
    headers: Mapping[str, str]


class Reply(NamedTuple):
    """A simulated service's response."""

    status: int
    text: str = ""
    headers: Mapping[str, str] = {"Content-Type": "text/plain"}

    def with_headers(self, headers: Mapping[str, str]) -> "Reply":
        return self._replace(headers={**self.headers, **headers})


class NoReply(Exception):
    """A simulated service sends no response, so the client times out."""


class DocumentDirectory(dict[str, Any]):
    """An intermediate URL path that contains documents, as opposed to a JSON object."""


class Documents:
    """One service's documents by URL path, and the session tokens that it has granted."""

    def __init__(self, documents: Mapping[str, Any], tokens: str) -> None:
        #: "required", "optional" or "unreachable".
        self.tokens = tokens
        self.token_expiries: dict[str, float] = {}
        self._root = DocumentDirectory()
        #: Custom directory listings, each declared by a path that ends in "/".
        self.indexes: dict[str, Any] = {}
        for path, document in documents.items():
            if path.endswith("/") and isinstance(document, str):
                self.indexes[path.rstrip("/")] = document
                continue
            *parents, leaf = path.strip("/").split("/")
            directory: dict[str, Any] = self._root
            for parent in parents:
                child = directory.get(parent)
                # Copied, since a table belongs to a profile that other simulations share.
                directory[parent] = (
                    type(child)(child) if isinstance(child, dict) else DocumentDirectory()
                )
                directory = directory[parent]
            directory[leaf] = document

    def find_node(self, path: str) -> Any:
        """Return the document, directory or nested value at `path`, or None."""
        node: Any = self._root
        for step in filter(None, path.split("/")):
            if isinstance(node, list):
                node = {str(position): item for position, item in enumerate(node)}
            node = node.get(step) if isinstance(node, dict) else None
        return node
