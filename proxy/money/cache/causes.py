"""Each cause of a miss, in the order in which they are tried, with what happened and what to do."""

from typing import NamedTuple

CULPRITS = ("client", "seamline", "idle", "upstream")


class Advice(NamedTuple):
    happened: str
    remedy: str


CAUSES = {
    "expired": Advice(
        "The conversation was idle for longer than its cache entry lives.",
        'If such pauses are usual, mark the prompt with "ttl": "1h", or have keep_warm = "on" set in Seamline.',
    ),
    "target-changed": Advice(
        "The conversation moved to another provider, which has a cache of its own.",
        "Unless the client asked for it, this turn's attempts or the last turn's show the failure that moved it.",
    ),
    "model-changed": Advice(
        "The conversation moved to another model, which has a cache of its own.",
        "Keep one model for a conversation, and give other work to a subagent.",
    ),
    "tools-changed": Advice(
        "A tool was added, removed, moved or edited, and tools come first in the prompt.",
        "Send the same tools in the same order on every turn, and give late ones defer_loading.",
    ),
    "system-changed": Advice(
        "A block of the system prompt changed, so everything after it was read afresh.",
        "Move whatever varies, such as the date, out of the system prompt and into a new message.",
    ),
    "settings-changed": Advice(
        "A setting that is part of the cache's key changed.",
        "Keep thinking, effort, tool_choice and betas the same for a whole conversation.",
    ),
    "history-changed": Advice(
        "An earlier message was edited or removed, so everything after it was read afresh.",
        "Only add to the end of a conversation; if it must be trimmed, trim seldom and by a lot.",
    ),
    "marker-missing": Advice(
        "No cache marker was within 20 blocks after the end of what the last turn cached.",
        "Mark the last block of every turn, and when a turn adds many blocks, the last turn's end too.",
    ),
    "unexplained": Advice(
        "The prompt was unchanged and still fresh, but the provider did not read it from its cache.",
        "If this is frequent, check that the provider keeps a conversation on one account and in one region.",
    ),
}

_SEE_THE_REASON = (
    "Seamline's own edit differed between the two turns: look up the reason code, and report it if it recurs."
)
SEAMLINE_REMEDIES = {
    "model-changed": "Seamline chose the model: look at the attempts for a failover, or for a change to the combo.",
    **dict.fromkeys(
        ("tools-changed", "system-changed", "settings-changed", "history-changed", "marker-missing"), _SEE_THE_REASON
    ),
}


# Nobody who uses Claude Code writes its requests, so these name what its user can do.
CLAUDE_CODE_REMEDIES = {
    "expired": "If such pauses are usual, start Claude Code with CLAUDE_CODE_PROMPT_CACHE_TTL=1h, "
    'or have keep_warm = "on" set in Seamline.',
    "model-changed": "Choose with /model before the work begins, or after /clear, and give other work to a subagent.",
    "tools-changed": "Connect MCP servers and plugins before the work begins, and leave tool search on. "
    "If the tool is an MCP server's, check under /mcp that the server stays connected.",
    "system-changed": "Resume with the version, output style and --append-system-prompt that the session began with.",
    "settings-changed": "Set effort, thinking and fast mode before the work begins, or after /clear.",
    "history-changed": "This is expected after /compact or /rewind. Use them at a break in the work, and seldom.",
    "marker-missing": "Check that DISABLE_PROMPT_CACHING is not set, and that no other gateway drops markers.",
}

CLAUDE_CODE_AGENT = "claude-cli/"  # how its User-Agent begins
AUTHORS = {"client": "The client", "seamline": "Seamline", "claude-code": "Claude Code"}
_EDITED = "{author} changed {where}, which cost {cost}."
VERDICTS = {
    **dict.fromkeys(CAUSES, _EDITED),
    "expired": "The cache ran out during a pause ({where}), which cost {cost}.",
    "target-changed": "{author} moved the conversation from {where}, which cost {cost}.",
    "model-changed": "{author} changed the model from {where}, which cost {cost}.",
    "marker-missing": "{author} left the cached prompt out of reach ({where}), which cost {cost}.",
    "unexplained": "The provider did not read an unchanged prompt from its cache, which cost {cost}.",
}


def author_of(by: str, user_agent: str) -> str:
    """The culprit, with Claude Code told from other clients."""
    return "claude-code" if by in ("client", "idle") and user_agent.startswith(CLAUDE_CODE_AGENT) else by


def advice(cause: str, author: str) -> Advice:
    happened, remedy = CAUSES[cause]
    own = {"seamline": SEAMLINE_REMEDIES, "claude-code": CLAUDE_CODE_REMEDIES}.get(author, {})
    return Advice(happened, own.get(cause, remedy))


def verdict(cause: str, author: str, where: str, cost: str) -> str:
    """One sentence that says who changed what, and what that cost."""
    return VERDICTS[cause].format(author=AUTHORS.get(author), where=where, cost=cost)
