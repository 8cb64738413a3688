"""Shares the rates with other replicas through Redis or Valkey, in the background. No request waits on it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError, ResponseError

from proxy.config.schema import Key
from proxy.serve.admit.rates import Rates, Use

_PREFIX = "seamline:rates:v1:"
_ROUND_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_TIMEOUT_SECONDS = 3.0
_LONGEST_PROBLEM = 200
# For each key, the script drains its two buckets, adds this instance's use, and sums the streams that other instances
# have reported lately. It uses the server's clock, so that the replicas' clocks need not agree.
_SCRIPT = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local instance, answers = ARGV[1], {}
for i, use in ipairs(cjson.decode(ARGV[2])) do
  local stored = redis.call('GET', KEYS[i])
  local state = stored and cjson.decode(stored) or {at = now, levels = {0, 0}, streams = {}}
  local minutes, lifetime = math.max(now - state.at, 0) / 60, 60
  for n, rate in ipairs(use.rates) do
    state.levels[n] = rate > 0 and math.max(state.levels[n] - rate * minutes, 0) + use.added[n] or 0
    lifetime = math.max(lifetime, 60 * state.levels[n] / math.max(rate, 1))
  end
  local changed = use.added[1] + use.added[2] + use.streams > 0 or state.streams[instance]
  local elsewhere = 0
  for other, told in pairs(state.streams) do
    if other == instance or told.at < now - 5 then state.streams[other] = nil else elsewhere = elsewhere + told.open end
  end
  if use.streams > 0 then state.streams[instance] = {open = use.streams, at = now} end
  state.at = now
  if changed then redis.call('SET', KEYS[i], cjson.encode(state), 'EX', math.min(math.ceil(lifetime), 86400)) end
  answers[i] = {state.levels[1], state.levels[2], elsewhere}
end
return cjson.encode(answers)
"""
_decode_answers = msgspec.json.Decoder(list[Use]).decode


async def share_rates(
    url: str,
    instance: str,
    rates: Rates,
    rated_keys: Callable[[], Mapping[str, Key]],
    on_refusal: Callable[[str], None],
) -> None:
    """Run in one worker of each instance. While Redis is away or refuses, the instance goes by its own counts.

    `on_refusal` gets the server's words when it starts to refuse the script, and "" when it takes it again.
    """
    is_refused = False
    while True:
        try:
            async for _ in _rounds(url, instance, rates, rated_keys):
                if is_refused:
                    is_refused = False
                    on_refusal("")
        except ResponseError as error:
            if not is_refused:
                is_refused = True
                on_refusal(f"{type(error).__name__}: {error}"[:_LONGEST_PROBLEM])
        except (RedisError, OSError):
            pass  # The mirror of the soft state reports an outage of the same server.
        await asyncio.sleep(_RETRY_SECONDS)


async def _rounds(
    url: str, instance: str, rates: Rates, rated_keys: Callable[[], Mapping[str, Key]]
) -> AsyncIterator[None]:
    """Exchange counts with Redis for ever, and yield after each round that succeeds."""
    async with Redis.from_url(url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS) as redis:
        script = redis.register_script(_SCRIPT)
        while True:
            if keys := rated_keys():
                uses = msgspec.json.encode([_told(key, rates.take_unshared(name, key)) for name, key in keys.items()])
                answers = _decode_answers(await script([_PREFIX + name for name in keys], [instance, uses]))
                for (name, key), fleet in zip(keys.items(), answers, strict=True):
                    rates.adopt(name, key, fleet)
            yield
            await asyncio.sleep(_ROUND_SECONDS)


def _told(key: Key, use: Use) -> dict[str, object]:
    rates = key.requests_per_minute or 0, key.tokens_per_minute or 0
    return {"rates": rates, "added": (use.requests, use.tokens), "streams": use.streams}
