"""Reads raw HTTP responses strictly."""

import httptools


class _Collector:
    def __init__(self):
        self.bodies, self._pieces = [], []
        self.on_body = self._pieces.append

    def on_message_complete(self):
        self.bodies.append(b"".join(self._pieces))
        self._pieces.clear()


def bodies(raw):
    """Of the whole responses in `raw`, which must begin with a 200."""
    assert raw.startswith(b"HTTP/1.1 200 OK\r\n"), raw[:200]
    httptools.HttpResponseParser(collector := _Collector()).feed_data(raw)
    return collector.bodies
