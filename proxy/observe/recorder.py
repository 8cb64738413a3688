"""The one step that every request's outcome reaches."""

import asyncio
import time

from proxy.observe.entry import entry_of, tokens_of
from proxy.observe.history import History
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.wire.splice import encode

_LARGEST_BATCH = 64


class Recorder:
    """Works in small batches, off the path of any response. Readers call `flush` first."""

    def __init__(self, metrics: Metrics, log: Log, history: History, batch_seconds: float) -> None:
        self._batch_seconds = batch_seconds
        self.metrics, self.log, self.history = metrics, log, history
        self._waiting: list[Record] = []

    def finish(self, record: Record) -> None:
        record.seconds = time.monotonic() - record.started
        if not self._waiting:
            asyncio.get_running_loop().call_later(self._batch_seconds, self.flush)
        self._waiting.append(record)
        if len(self._waiting) == _LARGEST_BATCH:
            asyncio.get_running_loop().call_soon(self.flush)

    def fault(self, stage: str, error: BaseException) -> None:
        self.metrics.count("faults", (stage,))
        self.log.fault(stage, error)

    def flush(self) -> None:
        records, self._waiting = self._waiting, []
        if not records:
            return
        counted = [(record, tokens_of(record)) for record in records]
        self.metrics.observe(counted)
        entries = [entry_of(record, tokens) for record, tokens in counted]
        lines = list(map(encode, entries))
        self.history.add(lines)
        self.log.requests(entries, lines)
