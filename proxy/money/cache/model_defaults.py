"""What a model does when a request does not say: how it thinks, and how long its provider keeps a cache entry."""

import re

_CLAUDE = re.compile(r"(opus|sonnet|haiku|fable|mythos)-(\d)(?!\d)(?:[-.](\d)(?!\d))?")
_GPT = re.compile(r"\b(?:gpt-(\d)(?:\.(\d+))?|o\d\b)")
_HALF_AN_HOUR, _DAY = 1800.0, 86_400.0


def default_settings(model: str) -> dict[str, str]:
    found = _CLAUDE.search(model.lower())
    family, version = (found[1], (int(found[2]), int(found[3] or 0))) if found else ("", (0, 0))
    return {
        "thinking.type": "adaptive" if version >= (5, 0) else "disabled",
        "output_config.effort": "medium" if family in ("opus", "haiku") and version >= (5, 5) else "high",
    }


def guessed_lifetime(model: str) -> float:
    """Seconds that an OpenAI-style provider may keep an entry. OpenAI keeps one for up to a day before GPT-5.6."""
    found = _GPT.search(model.lower())
    return _DAY if found and (int(found[1] or 0), int(found[2] or 0)) < (5, 6) else _HALF_AN_HOUR
