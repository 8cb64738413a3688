"""What differs between models. One that is not listed is taken to be as permissive as any."""

import re

# A pair is valid when the Advisor ranks at least as high as the executor, and at least 1.
_RANKS = {
    "haiku-4-5": 0,
    "sonnet-4-6": 1,
    "opus-4-6": 2,
    **dict.fromkeys(("sonnet-5", "haiku-5-5"), 3),
    **dict.fromkeys(("opus-4-7", "opus-4-8"), 4),
    "sonnet-5-5": 5,
    **dict.fromkeys(("opus-5", "opus-5-5", "fable-5", "mythos-5"), 6),
    **dict.fromkeys(("fable-5-1", "mythos-5-1"), 7),
    **dict.fromkeys(("fable-5-2", "mythos-5-2"), 8),
}
_NAME = re.compile(r"claude-(?:(opus|sonnet|haiku|fable|mythos)-(\d)(?:-(\d)(?!\d))?|(\d))")
_LATEST = ("opus-5-5", "sonnet-5-5", "fable-5-1", "fable-5-2", "mythos-5-1", "mythos-5-2")


class Model:
    def __init__(self, name: str) -> None:
        found = _NAME.match(name)
        family, major, minor, old_major = found.groups() if found else (None, None, None, None)
        version = int(major or old_major or 9), int(minor or 0)
        short = "-".join(filter(None, (family, major, minor)))
        self.exists = found is not None
        self.rank = _RANKS.get(short)
        self.encrypts_advice = short == "haiku-5-5" or (self.rank or 0) >= 5 or version > (5, 5)
        self.binds_thinking = short in (*_LATEST, "haiku-5-5")
        self.refuses_prefill = self.exists and version >= (4, 6)
        self.refuses_forced_tools = short in _LATEST
        self.takes_system_messages = short == "opus-4-8" or (version >= (5, 0) and short != "sonnet-5")
        self.has_tool_search = version >= (4, 0)
        self.usual_thinking = "adaptive" if version >= (5, 0) else "disabled"
        self.usual_effort = "medium" if family in ("opus", "haiku") and version >= (5, 5) else "high"
        usual_minimum = 512 if version >= (5, 0) and short != "sonnet-5" else 1024
        special = {"opus-4-7": 2048, "opus-4-6": 4096, "opus-4-5": 4096, "haiku-4-5": 4096}
        self.fewest_cached_tokens = special.get(short, usual_minimum)

    def can_advise(self, executor: "Model") -> bool:
        return self.exists and (self.rank is None or self.rank >= max(1, executor.rank or 0))


LISTED = tuple(f"claude-{name}" for name in reversed(_RANKS))
