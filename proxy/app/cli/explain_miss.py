"""`seamline explain BEFORE AFTER`: why the second request cannot read what the first one cached."""

import msgspec
from rich.console import Console
from rich.text import Text

from proxy.money.cache.causes import advice
from proxy.money.cache.diagnose import UNEXPLAINED, diagnose
from proxy.money.cache.fingerprint import describe
from proxy.routing.policy.plan import Ask, Plan, sending
from proxy.routing.table import Target

Planned = tuple[Ask, Plan, Target]
_WHOSE = {"client": "by the client", "seamline": "by Seamline"}


def explain_miss(before: Planned, after: Planned, *, as_json: bool) -> bool:
    """Print the diagnosis, and return whether the cache holds as far as two bodies show."""
    found = diagnose(describe(sending(*before)), describe(sending(*after)))
    miss = None if found == UNEXPLAINED else found
    if as_json:
        report = {"healthy": miss is None, "cacheMiss": miss and miss._asdict() | advice(miss.cause, miss.by)._asdict()}
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return miss is None
    console = Console(highlight=False, soft_wrap=True)
    if miss is None:
        console.print(Text("No change: the second request can read what the first one cached.", "bold"))
        console.print(Text("Saved bodies do not show an expired entry, other headers or another account.", "dim"))
        return True
    where = miss.where if miss.where.isprintable() else ascii(miss.where)
    console.print(Text.assemble((where, "bold"), "  ", (miss.cause, "red"), "  ", _WHOSE[miss.by]))
    for sentence in advice(miss.cause, miss.by):
        console.print(Text(f"  {sentence}"))
    return False
