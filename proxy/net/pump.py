# cython: language_level=3, binding=False, always_allow_keywords=False, auto_pickle=False
"""What happens to every delta, from the TLS read to the client's socket, in Cython's pure-Python mode.

`hatch_build.py` compiles this file to `proxy.net._pump`, and nothing imports it as it stands. Each class has a twin in
plain Python, which serves where there was no compiler: `Tls.data_received` and `Shortcut.data_received`.
"""

from ssl import SSLError, SSLZeroReturnError

import cython
from cython.cimports.libc.string import memchr, memcmp
from cython.cimports.posix.unistd import write

# Every connection of the loop decrypts into this, and copies what came at once. No TLS record holds more.
_PLAIN = cython.declare(bytearray, bytearray(16 * 1024))
_READ_ARGUMENTS = cython.declare(tuple, (len(_PLAIN), _PLAIN))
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
    _is_between_records: cython.bint

    def __init__(self, incoming, session, deliver, stop):
        self._incoming, self._feed, self.deliver, self._stop = incoming, incoming.write, deliver, stop
        self._read = session._sslobj.read  # `SSLObject.read` only calls this, from a frame of Python

    def data_received(self, data: bytes):
        self._feed(data)
        pieces: list = None
        try:
            if self._is_between_records and _is_one_record(data, len(data)):
                plain: bytes = self._next_record()
            else:
                pieces = []
                # Each read takes one whole record, so an empty buffer means that none is left.
                while self._incoming.pending:
                    pieces.append(self._next_record())
                plain = b"".join(pieces)
        except SSLError as error:
            self._is_between_records = False
            self._stop(pieces or [], error.with_traceback(None))
        else:
            self._is_between_records = True
            self.deliver(plain)

    @cython.cfunc
    def _next_record(self) -> bytes:
        length: cython.Py_ssize_t = self._read(*_READ_ARGUMENTS)
        if not length:
            raise SSLZeroReturnError
        return cython.cast(cython.p_char, _PLAIN)[:length]


@cython.final
@cython.cclass
class Deltas:
    """Sends on, and adds to `sent`, each read that is whole HTTP chunks of whole deltas. `decline` gets any other."""

    _write: object
    _is_closing: object
    _waiting_bytes: object
    _descriptor: cython.int
    _decline: object
    _sent: list
    _events: cython.Py_ssize_t
    _event_bytes: cython.Py_ssize_t
    _unchecked: cython.Py_ssize_t

    def __init__(self, client, decline, sent):
        """`client` is a transport that is open."""
        self._write, self._decline, self._sent = client.write, decline, sent
        self._is_closing, self._waiting_bytes = client.is_closing, client.get_write_buffer_size
        is_plain = client.get_extra_info("ssl_object") is None
        self._descriptor = client.get_extra_info("socket").fileno() if is_plain else -1

    def data_received(self, data: bytes):
        self._unchecked += len(data)
        if self._unchecked <= _MOST_UNCHECKED and self._take(data, len(data)):
            self._send(data)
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
    def _send(self, data: bytes) -> cython.void:
        """The transport is asked each time: once it closes, the descriptor may be another client's."""
        if self._is_closing():
            return
        taken: cython.Py_ssize_t = 0
        if self._descriptor >= 0 and not self._waiting_bytes():
            taken = max(write(self._descriptor, cython.cast(cython.p_const_char, data), len(data)), 0)
        if taken < len(data):
            self._write(data[taken:])  # the transport keeps the order, pauses the upstream, and reports an error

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
@cython.exceptval(check=False)
def _is_one_record(data: cython.p_const_uchar, length: cython.Py_ssize_t) -> cython.bint:
    """A TLS record has a head of five bytes, which ends with the length of the rest."""
    return length > 5 and length == 5 + data[3] * 256 + data[4]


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
