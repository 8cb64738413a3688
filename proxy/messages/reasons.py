"""Each reason code of a rule, a heal or a policy, in a sentence."""

from proxy.messages.repairs import healing

ADVISOR_SHADOWED = "advisor-tool-shadowed-by-proxy-advisor"
ADVISOR_UNSUPPORTED = "advisor-tool-unsupported-destination"
ADVISOR_OUTSIDE_SCOPE = "advisor-tool-outside-model-scope"
ADVISOR_FORWARDED = "advisor-tool-forwarded"
ADVISOR_OFFERED = "advisor-tool-offered"
ADVISOR_DECISIONS = (ADVISOR_SHADOWED, ADVISOR_OFFERED, ADVISOR_UNSUPPORTED, ADVISOR_OUTSIDE_SCOPE, ADVISOR_FORWARDED)
ADVISOR_TRIMMED = "advisor-history-trimmed"
EDITS_IN_FLIGHT = {"withheld": "advisor-exchange-withheld", "closed": "advisor-exchange-closed"}
MARKERS_ADDED = "markers-added"
QUEUED = "queued"
SEARCH_INJECTED = "tool-search-injected"
SEARCH_EXPANDED = "tool-search-expanded"

_HEALED = {
    healing.THINKING: "The destination could not verify some thinking, so it is left out.",
    healing.ADVICE: "The destination could not read some encrypted advice, so it is left out.",
    healing.ADVISOR: "The destination refused the Advisor, so it is withheld.",
    healing.REPEATED_IDS: "The destination refused a tool id that an earlier turn has, so it is renamed.",
    healing.BLANK_TEXT: "The destination refused text that is only white space, so it is left out.",
    healing.FINAL_THINKING: "The destination refused a turn that ends on thinking, so a short text follows it.",
    healing.SEARCH_REFERENCE: "The destination refused a reference to the search tool, so it is left out.",
    healing.CITATION: "The destination could not find a citation's source, so the text goes without it.",
    healing.IMAGE: "The destination refused an image, so a short text stands in for it.",
    healing.DOCUMENT: "The destination could not read a PDF, so a short text stands in for it.",
    healing.INNER_MARKER: "The destination refused a cache marker inside a result, so it is put on the result.",
    healing.INJECTION: "The destination refused a request with tool search injected, so it goes without.",
    healing.MARKERS: "The destination refused a request with cache markers added, so it goes without.",
    "beta-refused": "The cloud refused a beta, so it and its fields are left out.",
    "field-refused": "The destination refused a field, so it is left out.",
    "tool-search-refused": "The cloud refused tool search, so the tools are sent in full.",
    "attribution-refused": "The cloud refused Claude Code's attribution line, so it is left out.",
    "parameter-refused": "This model refuses a setting, such as effort, stop sequences or temperature.",
    "limit-refused": "This model takes a lower max_tokens, so its own limit is sent.",
    "effort-refused": "This model takes only some levels of effort, or none beside tools.",
    "schema-refused": "This host refuses a part of a schema, or the schema in strict mode.",
    "late-system-message": "This model takes a system message only at the start, so later ones go as user text.",
    "media-refused": "This model reads only text, so short texts stand for images and documents.",
    "role-order": "This host lets only the assistant speak after a tool, and takes no late system message.",
    "call-id-refused": "This host takes only call ids of nine letters and digits.",
    "call-unsigned": "Gemini wants a signature on calls, and another model made these.",
    "reasoning-missing": "This model wants reasoning beside every call, and another model made these.",
    "reasoning-unreadable": "The provider can no longer decrypt its earlier reasoning.",
}
_DROPPED = """thinking server-tool-history block document image file stop-sequences effort sampling top-k
context-management service-tier container fallbacks cache-control field"""
WHY = {
    **{f"healed-{cause}": sentence for cause, sentence in _HEALED.items()},
    **{f"heal-failed-{cause}": f"{sentence} The resend failed too." for cause, sentence in _HEALED.items()},
    "caller-credential-replaced": "The caller sent a credential of its own, and the provider's was used instead.",
    **{f"dropped-{part}": f"This provider cannot be sent part of the request: {part}." for part in _DROPPED.split()},
    "token-count-estimated": "This provider cannot count tokens, so Seamline estimated them.",
    "cloud-bridged": "A beta or a field that this cloud never takes is left out or renamed.",
    "duplicate-tool": "The API refuses two tools of one name.",
    "schema-union": "The API refuses oneOf, anyOf and allOf at the top level of a tool's schema.",
    "image-data": "The API refuses an empty image, and one that is not of its media type.",
    "tool-call-input": "The API needs a tool call's input to be an object.",
    "tool-call-name": "The API refuses a tool call whose name is over 200 characters.",
    "toolset-name": "The API needs a tool result to name the same toolset as its call.",
    "error-result": "The API takes only text in an error result.",
    "dangling-citation": "The API refuses a citation whose source is not in the request.",
    "trailing-thinking": "The API refuses a request that ends on thinking.",
    "tool-search-orphan-result": "The API refuses a tool search result that has no call before it.",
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
    "empty-content": "The API refuses empty text, messages, compactions and error results.",
    "foreign-thinking": "The API refuses thinking that it did not sign.",
    "cache-markers": "The API allows four cache markers, with the one-hour ones first.",
    "lone-surrogate": "Half of a surrogate pair is not valid JSON to the API.",
    ADVISOR_SHADOWED: "The proxy's own Advisor takes the name.",
    ADVISOR_OFFERED: "The client declared no Advisor, and the proxy offers its own.",
    ADVISOR_FORWARDED: "The Advisor went to the destination as it was declared.",
    ADVISOR_UNSUPPORTED: "This destination is not sent the Advisor.",
    ADVISOR_OUTSIDE_SCOPE: "The Advisor's model is outside the key's scope.",
    ADVISOR_TRIMMED: "On a routed request, replayed advice keeps only its documented variants and fields.",
    EDITS_IN_FLIGHT["withheld"]: "The answer had an Advisor block that could not be replayed, so it was left out.",
    EDITS_IN_FLIGHT["closed"]: "An Advisor call got no result that could be replayed, so an error result closed it.",
    MARKERS_ADDED: "The request had no cache marker, and its start is likely to be sent again.",
    QUEUED: "The request waited for the provider's rate limit.",
    SEARCH_INJECTED: "Many tools and none deferred: the model loads them through tool search instead.",
    SEARCH_EXPANDED: "This destination has no tool search.",
}
