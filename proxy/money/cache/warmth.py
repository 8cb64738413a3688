"""Which cache entries are worth renewing, when and how often. Renewals and their account both follow these rules."""

from msgspec import Struct

from proxy.money.bills import CacheUse

_FEWEST_TOKENS = 20_000
_MOST_RENEWALS = 12
_SHARE_OF_A_MISS = 0.25  # what all of an entry's renewals may cost
_SPARE_SHARE, _SPARE_SECONDS = 0.05, 1.5


class Note(Struct, gc=False):
    """What the request's path notes of a turn, for the account. The sums are done as the ledger writes its batch."""

    lifetime: float  # of its cache entry, in seconds
    keep_warm: str = "off"  # `on` or `observe`, if nothing in the request rules a renewal out
    markers: str = "off"  # `on` if they were added, and `observe` if they would have been, to a tool loop
    may_end_renewals: bool = False  # another process may be renewing its conversation, and must hear of it
    has_hourly_part: bool = False  # the start of its prompt is cached for an hour
    delay: float = 0.0  # seconds from the client's request to the upstream's
    seconds: float = 0.0  # from the upstream's request to the end of the turn
    renews: int = 0  # in a renewal's note, when its turn began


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
