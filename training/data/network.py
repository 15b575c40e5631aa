"""A quick answer to whether a download can start."""

import http.client
import queue
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence

PATIENCE_SECONDS = 5.0


def any_reachable(urls: Sequence[str]) -> bool:
    """Whether any of their servers answers in time, through the user's proxy if there is one."""
    by_server = {urllib.parse.urlsplit(url).netloc: url for url in urls}
    results: queue.SimpleQueue[bool] = queue.SimpleQueue()
    # In threads, because a socket's timeout does not cover the name lookup.
    for url in by_server.values():
        threading.Thread(
            target=lambda at: results.put(_answers(at)), args=[url], daemon=True
        ).start()
    try:
        return any(results.get(timeout=PATIENCE_SECONDS) for _ in by_server)
    except queue.Empty:
        return False


def _answers(url: str) -> bool:
    head = urllib.request.Request(url, method="HEAD")
    try:
        urllib.request.urlopen(head, timeout=PATIENCE_SECONDS).close()
    except (OSError, http.client.HTTPException) as error:
        # An error status is an answer too.
        return isinstance(error, urllib.error.HTTPError)
    return True
