# cython: language_level=3, binding=False, always_allow_keywords=False, auto_pickle=False
"""What happens to every delta, from the TLS read to the write to the client, in Cython's pure-Python mode.

`hatch_build.py` compiles this file to `proxy.net._pump`, and nothing imports it as it stands. Each class has a twin in
plain Python, which serves where there was no compiler: `Tls.data_received` and `Shortcut.data_received`.
"""

from ssl import SSLError, SSLZeroReturnError

import cython
from cython.cimports.libc.string import memchr, memcmp

_RECORD = cython.declare(object, 16 * 1024)  # the most plain text in one TLS record
_DELTA = cython.declare(cython.p_const_char, b"event: content_block_delta\ndata: ")
_DELTA_LENGTH = cython.declare(cython.Py_ssize_t, 33)
_MOST_DIGITS = cython.declare(cython.Py_ssize_t, 4)
# After so many bytes, one read goes the usual way, which is where an answer's size is checked against its limits.
_MOST_UNCHECKED = cython.declare(cython.Py_ssize_t, 128 * 1024)


@cython.final
@cython.cclass
class Decrypter:
    """Gives the plain text of each read to `deliver`. If TLS raises an error, `stop` gets it with the text so far."""

    deliver = cython.declare(object, visibility="public")
    _incoming: object
    _feed: object
    _read: object
    _stop: object

    def __init__(self, incoming, session, deliver, stop):
        self._incoming, self._feed, self.deliver, self._stop = incoming, incoming.write, deliver, stop
        self._read = session._sslobj.read  # `SSLObject.read` only calls this, from a frame of Python

    def data_received(self, data):
        self._feed(data)
        pieces: list = []
        try:
            # Each read takes one whole record, so an empty buffer means that none is left.
            while not pieces or self._incoming.pending:
                piece: bytes = self._read(_RECORD)
                if not piece:
                    raise SSLZeroReturnError
                pieces.append(piece)
        except SSLError as error:
            self._stop(pieces, error.with_traceback(None))
        else:
            self.deliver(pieces[0] if len(pieces) == 1 else b"".join(pieces))


@cython.final
@cython.cclass
class Deltas:
    """Gives `write` and `sent` each read that is whole HTTP chunks of whole deltas, and gives any other to `decline`.

    `write` is the client's transport's own. That sends at once if nothing waits, and otherwise keeps the order and
    pauses the upstream. A send on the descriptor would have to ask the transport first, and would save nothing.
    """

    _write: object
    _decline: object
    _sent: list
    _events: cython.Py_ssize_t
    _event_bytes: cython.Py_ssize_t
    _unchecked: cython.Py_ssize_t

    def __init__(self, write, decline, sent):
        self._write, self._decline, self._sent = write, decline, sent

    def data_received(self, data: bytes):
        self._unchecked += len(data)
        if self._unchecked <= _MOST_UNCHECKED and self._take(data, len(data)):
            self._write(data)
            self._sent.append(data)
        else:
            self._unchecked = 0
            self._decline(data)

    def count(self):
        """The events that were sent since the last call, and their bytes without the chunks' framing."""
        counts = self._events, self._event_bytes
        self._events = self._event_bytes = 0
        return counts

    @cython.cfunc
    @cython.exceptval(check=False)
    def _take(self, at: cython.p_const_char, length: cython.Py_ssize_t) -> cython.bint:
        """Count the read's deltas, if it holds nothing else. A run of digits stops at the zero that ends `bytes`."""
        end: cython.p_const_char = at + length
        events: cython.Py_ssize_t = 0
        event_bytes: cython.Py_ssize_t = 0
        while at < end:
            size: cython.Py_ssize_t = 0
            digits: cython.Py_ssize_t = 0
            while digits < _MOST_DIGITS and _hex_value(at[digits]) >= 0:
                size = size * 16 + _hex_value(at[digits])
                digits += 1
            if end - at < digits + size + 4 or memcmp(at + digits, b"\r\n", 2):
                return False
            at += digits + 2
            found: cython.Py_ssize_t = _count_deltas(at, at + size)
            if not found or memcmp(at + size, b"\r\n", 2):
                return False
            at += size + 2
            events += found
            event_bytes += size
        self._events += events
        self._event_bytes += event_bytes
        return True


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hex_value(digit: cython.char) -> cython.int:
    if ord("0") <= digit <= ord("9"):
        return digit - ord("0")
    digit |= 0x20  # lower case
    return digit - ord("a") + 10 if ord("a") <= digit <= ord("f") else -1


@cython.cfunc
@cython.exceptval(check=False)
def _count_deltas(at: cython.p_const_char, end: cython.p_const_char) -> cython.Py_ssize_t:
    """Zero unless all from `at` to `end` is deltas, each with one line of data."""
    count: cython.Py_ssize_t = 0
    if memchr(at, ord("\r"), end - at):
        return 0
    while at < end:
        if end - at < _DELTA_LENGTH + 2 or memcmp(at, _DELTA, _DELTA_LENGTH):
            return 0
        at += _DELTA_LENGTH
        at = cython.cast(cython.p_const_char, memchr(at, ord("\n"), end - at - 1))
        if not at or at[1] != ord("\n"):
            return 0
        at += 2
        count += 1
    return count
