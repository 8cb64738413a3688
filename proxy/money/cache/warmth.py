"""Which cache entries are worth renewing, when and how often. Renewals and their account both follow these rules."""

from msgspec import Struct

from proxy.money.bills import CacheUse

FEWEST_TOKENS = 20_000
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


def tokens_at_stake(note: Note, use: CacheUse) -> int:
    """The tokens in the five-minute cache. A usage does not say from which cache a read came."""
    first = use.first
    return first.cache_write - first.cache_write_1h + (0 if note.has_hourly_part else first.cache_read)


def renewal_cost(use: CacheUse) -> int:
    """A read of the entry, and the full price of whatever follows the last marker."""
    first, price = use.first, use.price
    return ((first.cache_read + first.cache_write) * price.cache_read + first.input * price.input) // 1000


def most_renewals(note: Note, use: CacheUse) -> int:
    tokens, price = tokens_at_stake(note, use), use.price
    miss = tokens * (price.cache_write - price.cache_read) / 1000
    if note.keep_warm == "off" or tokens < FEWEST_TOKENS or note.seconds >= note.lifetime:
        return 0
    if miss <= 0 or price.is_unknown:
        return 0
    return min(round(_SHARE_OF_A_MISS * miss / (renewal_cost(use) or 1)), _MOST_RENEWALS)
