"""Most reads of a stream are HTTP chunks that hold only deltas. They go around the HTTP parser and the joiner."""

from proxy.messages.stream.usage import DELTA_FRAMING, LegUsage
from proxy.net import compiled
from proxy.net.upstream import Bypass, Connection
from proxy.routing.providers.base import Decoder
from proxy.serve.relay.client import ClientStream

_LONGEST_READ = 1024  # a longer one goes to the parser
# `_STARTS[n]` starts an n-byte chunk that holds one delta. Other lengths get a filler that no read can match.
_STARTS = [bytes(_LONGEST_READ)] * _LONGEST_READ
for _size in range(len(b"event: content_block_delta\ndata: \n\n"), _LONGEST_READ - len(b"fff\r\n\r\n")):
    _STARTS[len(b"%x\r\n\r\n" % _size) + _size] = b"%x\r\nevent: content_block_delta\ndata: " % _size
_CHUNK_SIZES = {b"%x" % size: size + 2 for size in range(4096)}


class Shortcut(Bypass):
    """For an upstream that speaks the client's format. Sending a read on as it is saves 23% of a turn's CPU."""

    __slots__ = ("_client", "_decoder", "_sent", "_transport", "_usage")
    _FRAMING = DELTA_FRAMING + len(b"ff\r\n\r\n")

    def __init__(self, source: Connection, client: ClientStream, decoder: Decoder, usage: LegUsage) -> None:
        super().__init__(source)
        assert client.reply is not None
        self._transport = client.reply.connection.transport
        self._client, self._decoder, self._usage = client, decoder, usage
        self._sent: list[bytes] = []

    @staticmethod
    def offer(source: Connection, client: ClientStream, decoder: Decoder, usage: LegUsage) -> "Shortcut | None":
        kind = _Reframing if decoder.reframes else Shortcut if compiled.pump is None else _Pumped
        return kind(source, client, decoder, usage) if client.takes_chunks else None

    def data_received(self, data: bytes) -> None:
        size = len(data)
        rest = data.removeprefix(_STARTS[size]) if size < _LONGEST_READ else data
        if len(rest) < size and rest.partition(b"\n")[2] == b"\n\r\n":
            self._transport.write(data)
            self._sent.append(data)  # where it is kept, its framing reads as an unknown field and a blank line
        else:
            self.decline(data)

    def settle(self) -> bool:
        """Count and keep what was sent since the last call, if anything. At each read, that cost 3% of a turn."""
        sent, characters = self._collect()
        self._usage.output_characters += characters
        if self._client.kept is not None:
            self._client.kept += sent
        return bool(sent)

    def _collect(self) -> tuple[bytes, int]:
        sent = b"".join(self._sent)
        characters = len(sent) - len(self._sent) * self._FRAMING
        self._sent.clear()
        return sent, characters


class _Pumped(Shortcut):
    """Its `data_received` is compiled, and also takes a read that holds several deltas."""

    __slots__ = ("_deltas", "data_received")

    def __init__(self, source: Connection, client: ClientStream, decoder: Decoder, usage: LegUsage) -> None:
        super().__init__(source, client, decoder, usage)
        assert compiled.pump is not None
        self._deltas = compiled.pump.Deltas(self._transport, source.data_received)
        self.data_received = self._deltas.data_received  # type: ignore[method-assign]

    def _collect(self) -> tuple[bytes, int]:
        sent, events, event_bytes = self._deltas.collect()
        return sent, event_bytes - events * DELTA_FRAMING


class _Reframing(Shortcut):
    __slots__ = ()
    _FRAMING = DELTA_FRAMING

    def data_received(self, data: bytes) -> None:
        size, _, rest = data.partition(b"\r\n")
        if _CHUNK_SIZES.get(size) == len(rest) and (event := self._decoder.decode_one_delta(rest[:-2])):
            self._transport.write(b"%x\r\n%b\r\n" % (len(event), event))
            self._sent.append(event)
        else:
            self.decline(data)
