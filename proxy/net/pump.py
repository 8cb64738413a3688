# cython: language_level=3, binding=False, always_allow_keywords=False, auto_pickle=False
"""What happens to every delta, from the TLS read to the socket, and how a body is allocated, in Cython's Python mode.

`hatch_build.py` compiles this file to `proxy.net._pump`, and nothing imports it as it stands. Each class has a twin in
plain Python, which serves where there was no compiler: `Tls.data_received` and `Shortcut.data_received`.

With hundreds of streams, whatever belongs to one has left the CPU's caches by its next event. So the classes call the
methods of types, which all streams share, and ask for their objects before they need them.
"""

from ssl import MemoryBIO, SSLError, SSLZeroReturnError

import cython
from cython.cimports.c_calls import Py_SET_SIZE, prefetch, send
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Realloc
from cython.cimports.libc.string import memchr, memcmp, memcpy

# Every connection of the loop decrypts into this, and copies what came at once. No TLS record holds more.
_BUFFER = cython.declare(bytearray, bytearray(16 * 1024))
_BUFFER_LENGTH = cython.declare(object, len(_BUFFER))
_feed = cython.declare(object, MemoryBIO.write)
_plain = cython.declare(cython.p_char, _BUFFER)
_DELTA = cython.declare(cython.p_const_char, b"event: content_block_delta\ndata: ")
_DELTA_LENGTH = cython.declare(cython.Py_ssize_t, 33)
_LINE = cython.declare(cython.Py_ssize_t, 64)
_PAGE = cython.declare(cython.Py_ssize_t, 4096)
_MOST_DIGITS = cython.declare(cython.Py_ssize_t, 4)
# After so many bytes, one read goes the usual way, which is where an answer's size is checked against its limits.
_MOST_UNCHECKED = cython.declare(cython.Py_ssize_t, 128 * 1024)


@cython.final
@cython.cclass
class Deltas:
    """Sends on, and keeps, each read that is whole HTTP chunks of whole deltas. `decline` gets any other."""

    _client: object
    _is_closing: object
    _waiting_bytes: object
    _descriptor: cython.int
    _decline: object
    _sent: cython.p_char
    _room: cython.Py_ssize_t
    _sent_length: cython.Py_ssize_t
    _events: cython.Py_ssize_t
    _event_bytes: cython.Py_ssize_t
    _unchecked: cython.Py_ssize_t

    def __init__(self, client, decline):
        """`client` is a transport that is open."""
        self._client, self._decline = client, decline
        self._is_closing, self._waiting_bytes = type(client).is_closing, type(client).get_write_buffer_size
        is_plain = client.get_extra_info("ssl_object") is None
        self._descriptor = client.get_extra_info("socket").fileno() if is_plain else -1

    def __dealloc__(self):
        PyMem_Free(self._sent)

    def data_received(self, data: bytes):
        if not self.take(data, len(data)):
            self._unchecked = 0
            self._decline(data)

    def collect(self):
        """Since the last call: what was sent, the events in it, and their bytes without the chunks' framing."""
        collected = PyBytes_FromStringAndSize(self._sent, self._sent_length), self._events, self._event_bytes
        self._sent_length = self._events = self._event_bytes = 0
        return collected

    @cython.cfunc
    def take(self, data: cython.p_const_char, length: cython.Py_ssize_t) -> cython.bint:
        if self._unchecked + length > _MOST_UNCHECKED or not self._count(data, length):
            return False
        self._unchecked += length
        kept: cython.Py_ssize_t = self._sent_length
        if kept + length > self._room:
            self._grow(kept + length + kept // 2)
        self._sent_length += length
        memcpy(self._sent + kept, data, length)
        # The transport is asked each time: once it closes, the descriptor may be another client's.
        if not self._is_closing(self._client):
            taken: cython.Py_ssize_t = 0
            if self._descriptor >= 0 and not self._waiting_bytes(self._client):
                taken = max(send(self._descriptor, data, length, 0), 0)
            if taken < length:
                self._client.write(data[taken:length])  # it keeps the order, pauses the upstream, and reports an error
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def expect(self) -> cython.void:
        _expect(self._client)
        prefetch(self._sent + self._sent_length)

    @cython.cfunc
    def _grow(self, room: cython.Py_ssize_t):
        grown: cython.p_char = cython.cast(cython.p_char, PyMem_Realloc(self._sent, room))
        if not grown:
            raise MemoryError
        self._sent, self._room = grown, room

    @cython.cfunc
    @cython.exceptval(check=False)
    def _count(self, at: cython.p_const_char, length: cython.Py_ssize_t) -> cython.bint:
        """Count the read's deltas, if it holds nothing else."""
        end: cython.p_const_char = at + length
        events: cython.Py_ssize_t = 0
        event_bytes: cython.Py_ssize_t = 0
        value: cython.int
        while at < end:
            size: cython.Py_ssize_t = 0
            digits: cython.Py_ssize_t = 0
            while digits < min(_MOST_DIGITS, end - at) and (value := _hex_value(at[digits])) >= 0:
                size = size * 16 + value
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


@cython.final
@cython.cclass
class Decrypter:
    """Gives the plain text of each read to `deliver`.

    If TLS raises an error, or has a reply of its own to send, `stop` gets the text so far, with the error if any.
    """

    _incoming: object
    _outgoing: object
    _session: object
    _read: object
    _stop: object
    _deliver: object
    _deltas: Deltas
    _is_between_records: cython.bint

    def __init__(self, incoming, outgoing, session, stop):
        self._incoming, self._outgoing, self._stop = incoming, outgoing, stop
        self._session = session._sslobj  # `SSLObject.read` only calls this one's, from a frame of Python
        self._read = type(self._session).read

    def deliver_to(self, deliver):
        owner = getattr(deliver, "__self__", None)
        self._deliver, self._deltas = deliver, owner if isinstance(owner, Deltas) else None

    def data_received(self, data: bytes):
        _expect(self._session)
        _expect(self._deltas)
        _feed(self._incoming, data)
        if self._deltas is not None:
            self._deltas.expect()
        pieces: list = None
        try:
            if self._is_between_records and _is_one_record(data, len(data)):
                length: cython.Py_ssize_t = self._decrypt_record()
                # A record that gave text was no message of TLS's own, so there is no reply to look for.
                if self._deltas is not None and self._deltas.take(_plain, length):
                    return
                pieces = [_plain[:length]]
            else:
                pieces = []
                # Each read takes one whole record, so an empty buffer means that none is left.
                while self._incoming.pending:
                    length = self._decrypt_record()
                    pieces.append(_plain[:length])
        except SSLError as error:
            self._is_between_records = False
            self._stop(pieces or [], error.with_traceback(None))
        else:
            self._is_between_records = True
            if self._outgoing.pending:
                self._stop(pieces, None)
            else:
                self._deliver(b"".join(pieces))

    @cython.cfunc
    def _decrypt_record(self) -> cython.Py_ssize_t:
        length: cython.Py_ssize_t = self._read(self._session, _BUFFER_LENGTH, _BUFFER)
        if not length:
            raise SSLZeroReturnError
        return length


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _expect(value: object) -> cython.void:
    """Start loading an object's first lines into the CPU's cache."""
    start: cython.p_char = cython.cast(cython.p_char, cython.cast(cython.p_void, value))
    prefetch(start)
    prefetch(start + _LINE)
    prefetch(start + 2 * _LINE)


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


def room(length: cython.Py_ssize_t) -> bytes:
    """Memory that the caller must fill: it is not cleared. A large piece comes in one of eight sizes for each doubling.

    A conversation's body grows with each turn, so it would never fit the hole that the last one left, and each turn
    would fault in new pages.
    """
    step: cython.Py_ssize_t = _PAGE
    if length < 8 * step:
        return bytes(length)
    while 16 * step <= length:
        step *= 2
    piece: bytes = PyBytes_FromStringAndSize(cython.NULL, (length + step - 1) // step * step)
    Py_SET_SIZE(cython.cast(cython.p_void, piece), length)
    cython.cast(cython.p_char, piece)[length] = 0  # Python counts on a zero after the last byte
    return piece


def skip_deltas(events: bytes, start: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Where the run of deltas at `start` ends, in events whose lines end in LF."""
    first: cython.p_const_char = events
    at: cython.p_const_char = first + min(max(start, 0), len(events))
    after: cython.p_const_char = at
    while after:
        at = after
        after = _skip_delta(at, first + len(events))
    return at - first


@cython.cfunc
@cython.exceptval(check=False)
def _count_deltas(at: cython.p_const_char, end: cython.p_const_char) -> cython.Py_ssize_t:
    """Zero unless all from `at` to `end` is deltas."""
    count: cython.Py_ssize_t = 0
    if memchr(at, ord("\r"), end - at):
        return 0
    while at < end:
        at = _skip_delta(at, end)
        if not at:
            return 0
        count += 1
    return count


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _skip_delta(at: cython.p_const_char, end: cython.p_const_char) -> cython.p_const_char:
    """Null unless a delta with one line of data starts at `at`."""
    if end - at < _DELTA_LENGTH + 2 or memcmp(at, _DELTA, _DELTA_LENGTH):
        return cython.NULL
    at += _DELTA_LENGTH
    at = cython.cast(cython.p_const_char, memchr(at, ord("\n"), end - at - 1))
    if not at or at[1] != ord("\n"):
        return cython.NULL
    return at + 2
