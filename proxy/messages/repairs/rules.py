"""The repair rules, in the order in which they run.

A rule is a function that mends a draft and returns how many blocks it touched. It must be deterministic, idempotent
and prefix-stable, and leave a healthy draft alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from operator import or_

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs import (
    citations,
    client_tools,
    content,
    images,
    markers,
    references,
    schemas,
    server_tools,
    tool_blocks,
)

LONE_SURROGATE = "lone-surrogate"
# One mend can uncover another: a removed pair may leave only blank text. A pass that finds nothing is nearly free.
_MOST_PASSES = 6


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    wakes_on: int  # traits of the request; without any of them the rule is skipped
    mend: Callable[[Draft], int]
    first_party_only: bool = False
    needs_whole_history: bool = True  # a thread continuation shows only part of it


_remove_unsigned = partial(content.remove_thinking, traits=m.UNSIGNED)
_remove_minted = partial(content.remove_thinking, traits=m.MINTED)

RULES = (
    Rule("foreign-thinking", m.UNSIGNED, _remove_unsigned, first_party_only=True, needs_whole_history=False),
    Rule("foreign-thinking", m.MINTED, _remove_minted, needs_whole_history=False),
    Rule("duplicate-tool", m.DUPLICATE, schemas.remove_duplicate_tools, needs_whole_history=False),
    Rule("schema-union", m.UNION, schemas.flatten_root_unions, needs_whole_history=False),
    Rule("image-data", m.ODD_IMAGE, images.mend_images, needs_whole_history=False),
    Rule("tool-call-input", m.ODD_INPUT, tool_blocks.wrap_call_inputs, needs_whole_history=False),
    Rule("tool-call-name", m.LONG_NAME, tool_blocks.shorten_call_names, needs_whole_history=False),
    Rule("tool-search-pair", m.SEARCH, references.remove_stale_searches),
    Rule("tool-reference", m.REFERENCES, references.remove_dead_references),
    Rule("advisor-malformed", m.MALFORMED, server_tools.remove_malformed_advice, needs_whole_history=False),
    Rule("empty-content", m.EMPTY, content.remove_empty_content, needs_whole_history=False),
    Rule("tool-id", m.ODD_ID, partial(client_tools.rename_tool_ids, illegal=True), first_party_only=True),
    # This runs before the rules on client tools, since rejoining can bring a call back beside its result.
    Rule("advisor-split", m.LOOSE, server_tools.rejoin_split_advice),
    Rule("tool-id", m.UNPAIRED, partial(client_tools.rename_tool_ids, illegal=False)),
    Rule("orphan-tool-result", m.UNPAIRED, client_tools.keep_orphan_results),
    Rule("missing-tool-result", m.UNPAIRED, client_tools.answer_every_call),
    Rule("toolset-name", m.TOOLSET, tool_blocks.echo_toolsets, needs_whole_history=False),
    Rule("tool-search-orphan-result", m.LOOSE, server_tools.restore_search_calls),
    Rule("advisor-orphan-result", m.LOOSE, server_tools.restore_advisor_calls),
    Rule("server-tool-orphan", m.LOOSE, server_tools.remove_server_orphans),
    Rule("server-tool-orphan", m.ODD_ID, server_tools.remove_foreign_server_calls, first_party_only=True),
    # This runs after the rules on server tools, since what it may move depends on which calls are waiting.
    Rule("error-result", m.ODD_ERROR, tool_blocks.keep_errors_textual, needs_whole_history=False),
    Rule("dangling-citation", m.CITES, citations.drop_dangling_citations),
    Rule("trailing-thinking", m.THINKING, content.remove_trailing_thinking, needs_whole_history=False),
    Rule("cache-markers", m.MARKED, markers.mend_cache_markers, needs_whole_history=False),
    Rule("advisor-beta", m.ADVISOR, server_tools.add_advisor_beta, needs_whole_history=False),
)
WAKES_ANY = reduce(or_, (rule.wakes_on for rule in RULES))
RULE_NAMES = (*dict.fromkeys(rule.name for rule in RULES), LONE_SURROGATE)
# What these mend is nothing to an OpenAI-style provider, or is for its translator to decide.
_ANTHROPIC_ONLY = (
    "foreign-thinking", "schema-union", "tool-call-name", "toolset-name", "error-result", "dangling-citation",
    "trailing-thinking", "cache-markers", "advisor-beta",
)  # fmt: skip
RULES_BEFORE_TRANSLATION = tuple(rule for rule in RULES if rule.name not in _ANTHROPIC_ONLY)

Observer = Callable[[str, Draft, Draft], None]


def repair(
    draft: Draft, *, first_party: bool, rules: tuple[Rule, ...] = RULES, observer: Observer | None = None
) -> dict[str, int]:
    """Mend the draft; return the blocks touched by rule. `observer` sees each mend's draft before and after."""
    touched: dict[str, int] = {}
    partial_history = draft.envelope.continues_thread
    for _ in range(_MOST_PASSES):
        mended = False
        traits = draft.traits | draft.preamble_traits
        for rule in RULES[_first_awake(traits & WAKES_ANY) :] if rules is RULES else rules:
            if not rule.wakes_on & traits:
                continue
            if (rule.first_party_only and not first_party) or (rule.needs_whole_history and partial_history):
                continue
            before = draft.copy() if observer else draft
            if count := rule.mend(draft):
                touched[rule.name] = touched.get(rule.name, 0) + count
                mended, traits = True, draft.traits | draft.preamble_traits
                if observer:
                    observer(rule.name, before, draft)
        if not mended:
            break
    return touched


@lru_cache(maxsize=256)
def _first_awake(traits: int) -> int:
    """The first rule that these traits wake. Most healthy requests wake only the last ones."""
    return next((number for number, rule in enumerate(RULES) if rule.wakes_on & traits), len(RULES))
