"""Which cache entries are worth renewing, when and how often. Renewals and their account both follow these rules."""

from msgspec import Struct

from proxy.money.bills import CacheUse

_FEWEST_TOKENS = 20_000
_MOST_RENEWALS = 12
_SHARE_OF_A_MISS = 0.25  # what all of an entry's renewals may cost
_SPARE_SHARE, _SPARE_SECONDS = 0.05, 1.5


class Note(Struct, gc=False):
    """What the request's path notes of a turn, for the account. The sums are done as the ledger writes its batch."""

    lifetime: float  # Its cache entry lasts this many seconds.
    keep_warm: str = "off"  # This is the key's setting, unless something in the request rules a renewal out.
    markers: str = "off"  # This is `on` if markers were added, and `observe` for a tool loop that would have had them.
    may_end_renewals: bool = False  # Another process may be renewing its conversation, and must hear of this turn.
    has_hourly_part: bool = False  # The start of its prompt is cached for an hour.
    delay: float = 0.0  # This many seconds passed before the request went upstream.
    seconds: float = 0.0  # The turn took this long from then on.
    renews: int = 0  # In a renewal's note, this is when the turn that it renews began.


def interval(lifetime: float) -> float:
    """Seconds from the start of a turn or a renewal to the next renewal."""
    return lifetime - max(_SPARE_SHARE * lifetime, min(_SPARE_SECONDS, lifetime / 2))


def outlook(note: Note, use: CacheUse) -> tuple[int, int, int]:
    """How many renewals an entry is worth, what each costs, and the tokens that they keep.

    Each pays for a read of the entry, and in full for whatever follows the last marker.
    """
    first, price = use.first, use.price
    # A usage does not say from which of the two caches a read came.
    tokens = first.cache_write - first.cache_write_1h + (0 if note.has_hourly_part else first.cache_read)
    if tokens < _FEWEST_TOKENS or note.keep_warm == "off" or note.seconds >= note.lifetime or price.is_unknown:
        return 0, 0, 0
    miss = tokens * (price.cache_write - price.cache_read)
    cost = (first.cache_read + first.cache_write) * price.cache_read + first.input * price.input
    renewals = round(_SHARE_OF_A_MISS * miss / (cost or 1)) if miss > 0 else 0
    return renewals if renewals < _MOST_RENEWALS else _MOST_RENEWALS, cost // 1000, tokens
