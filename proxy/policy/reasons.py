"""Each reason code that `explain` can report, in a sentence."""

from proxy.policy import advisor, tool_search

WHY = {
    "tool-search-pair": "The API refuses a tool search result that names an absent tool, or that has no search tool.",
    "tool-reference": "The API refuses a reference to a tool that this request lacks, or one mixed with other content.",
    "advisor-malformed": "The API refuses an Advisor call with input or a foreign id, and a result without its string.",
    "advisor-split": "The API refuses an Advisor result whose call is in an earlier turn.",
    "advisor-orphan-result": "The API refuses an Advisor result that has no call before it.",
    "advisor-beta": "The API refuses the Advisor's declaration and history without its beta.",
    "server-tool-orphan": "The API refuses half of a server tool's pair, and an id that it did not issue.",
    "missing-tool-result": "The API needs each tool call's result at the start of the next user turn.",
    "orphan-tool-result": "The API refuses a tool result with no call in the turn before, and a second result.",
    "tool-id": "The API needs tool ids that are unique and hold only letters, digits, _ and -.",
    "empty-content": "The API refuses empty text, empty messages and empty error results.",
    "foreign-thinking": "The API refuses thinking that it did not sign.",
    "cache-markers": "The API allows four cache markers, with the one-hour ones first.",
    "lone-surrogate": "Half of a surrogate pair is not valid JSON to the API.",
    advisor.SHADOWED: "The proxy's own Advisor takes the name.",
    advisor.UNSUPPORTED: "This destination is not sent the Advisor.",
    advisor.OUTSIDE_SCOPE: "The Advisor's model is outside the key's scope.",
    advisor.TRIMMED: "On a routed request, replayed advice keeps only its documented variants and fields.",
    tool_search.INJECTED: "Many tools and none deferred: the model loads them through tool search instead.",
    tool_search.EXPANDED: "This destination has no tool search.",
}
