"""What only a row's entry says, as SQL.

These match the entry's JSON as text, which both stores can do and which costs a write nothing. A quote inside a JSON
string is escaped, so no client's text can pass for a field.
"""

from msgspec.json import encode

from proxy.messages.reasons import QUEUED
from proxy.money.ledger.queries import Query, Where, flag
from proxy.money.units import DAY, clean

FILTERS = ("reason", "cause", "where", "missed", "model", "provider", "failover")
# A renewal counts as no request, and a count of tokens has another path.
IS_TURN = """requests = 1 AND (entry LIKE '%"path":"/v1/messages"%' OR entry NOT LIKE '%"path":%')"""
IS_SIDE_CALL = """entry LIKE '%"sideCall":true%'"""

# A request has a row for each model that it used, and only one of them has the entry.
_ITS_ENTRY = "FROM requests e WHERE e.at = requests.at AND e.id = requests.id AND e.entry IS NOT NULL"
ESTIMATED_COST = f"""CASE WHEN cost <> 0 AND COALESCE(entry, (SELECT MAX(e.entry) {_ITS_ENTRY}))
    LIKE '%"estimated":true%' THEN cost ELSE 0 END"""

# The day's totals keep the two kinds of credential apart. The entry decides only on a day that had both.
_ITS_DAY = f"SELECT 1 FROM days d WHERE d.day = requests.at / {DAY} AND d.cost <> 0 AND " + " AND ".join(
    f"d.{name} = requests.{name}" for name in ("key", "team", "provider", "model", "cause")
)
OWN_COST = f"""CASE WHEN cost = 0 OR NOT EXISTS ({_ITS_DAY} AND d.own = 1) THEN 0
    WHEN NOT EXISTS ({_ITS_DAY} AND d.own = 0) OR EXISTS (
        SELECT 1 {_ITS_ENTRY} AND e.entry LIKE '%"ownCredential":true%' AND e.provider = requests.provider
        AND (requests.entry IS NOT NULL OR e.model <> requests.model)
    ) THEN cost ELSE 0 END"""

_LIKE = "entry LIKE ? ESCAPE '!'"


def match_filters(where: Where, query: Query) -> None:
    """Narrow `where` by those of `FILTERS` that the query has."""
    where.match(query, "cause", "model", "provider")
    if "missed" in query:
        where.add("misses > 0" if flag(query, "missed") else "misses = 0")
    if "where" in query:
        where.add(f"misses > 0 AND {_LIKE}", f'%"where":{_quoted(query["where"])},%')
    if "reason" in query:
        where.add(_LIKE, _with_reason(query["reason"]))
    if "failover" in query:
        provider = query["failover"]
        where.add(_LIKE, f'%"attempts":[%"provider":{_quoted(provider)}%}},{{%"purpose":"request"%')
        where.add(f"NOT (provider = ? AND {_LIKE})", clean(provider), _with_reason(QUEUED))  # it only waited there


def _with_reason(code: str) -> str:
    return f'%"reasons":[%{_quoted(code.strip(","))}%],"attempts":%'


def _quoted(text: str) -> str:
    """Text as a JSON string, in a pattern that matches only itself."""
    return encode(clean(text, 300)).decode().replace("!", "!!").replace("%", "!%").replace("_", "!_")
