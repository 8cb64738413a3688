"""Generated conversations, generated damage, and JSON written in odd ways."""

import itertools
import json

from tests.support.blocks import (
    ADVISOR_TOOL,
    DOCUMENT,
    SEARCH_TOOL,
    WEB_TOOL,
    advises,
    ask,
    asks,
    browsed,
    change,
    citing,
    function,
    human,
    marked,
    model,
    notice,
    picture,
    png,
    refers,
    say,
    searched,
    thought,
    tool_result,
    tool_use,
)

TOOLS = [ADVISOR_TOOL, SEARCH_TOOL, WEB_TOOL, function("Late", defer_loading=True)]


class Writer:
    """Text that must survive every mend is `KEEP` and a number."""

    def __init__(self, rng):
        self.rng = rng
        self._numbers = itertools.count()

    def precious(self):
        return f'KEEP{next(self._numbers)}. caf\u00e9 "]}},\\'

    def new_id(self, prefix="srvtoolu"):
        return f"{prefix}_{next(self._numbers)}"

    def maybe(self, *items, chance=0.3):
        return list(items) if self.rng.random() < chance else []

    def advice(self):
        call_id = self.new_id()
        return [asks(call_id), advises(call_id, self.precious())]

    def content(self):
        blocks = []
        for _ in range(self.rng.randint(0, 3)):
            blocks += self.maybe(thought(), chance=0.5)
            choices = [self.advice(), searched("Late", call_id=self.new_id()), browsed(self.new_id()), ["Working."]]
            url = self.new_id("https://example.com/")
            choices.append([*browsed(self.new_id(), url), citing("Cited.", url)])
            blocks += self.rng.choice(choices)
        return blocks

    def exchange(self):
        """A prompt and all that answers it."""
        messages = [human(self.precious()), *self.maybe(notice("A note.", *self.maybe(change("addition", "Late"))))]
        late = []
        for _ in range(self.rng.randint(0, 2)):
            ids = [self.new_id("toolu") for _ in range(self.rng.randint(1, 3))]
            pending = self.maybe(*self.advice(), chance=0.2)
            messages.append(model(*late, *self.content(), *pending[:1], *map(tool_use, ids)))
            contents = (
                self.rng.choice([self.precious(), [say(self.precious())], [refers("Late")], [picture(png())]])
                for _ in ids
            )
            messages.append(human(*map(tool_result, ids, contents), *([] if pending else self.maybe(self.precious()))))
            late = pending[1:]
        return [*messages, model(*late, *self.content(), "Done.")]

    def damage(self, exchange):
        """Apply one kind of damage to one exchange. True if it may have split a server pair."""
        kind = self.rng.choice([self._insert, self._insert, self._lose, self._split, self._spoil, self._intrude])
        kind(exchange)
        return kind in (self._split, self._intrude)

    def _message(self, exchange, role):
        return self.rng.choice([message for message in exchange if message["role"] == role])

    def _insert(self, exchange):
        bad = self.new_id()
        role, blocks = self.rng.choice(
            [
                ("assistant", searched("Gone", call_id=bad)),
                ("assistant", [asks(bad, {"q": 1}), advises(bad)]),
                ("assistant", [asks(bad), advises(bad, content={"type": "advisor_result", "text": 1})]),
                ("assistant", [advises(bad, self.precious())]),
                ("assistant", [asks(bad)]),
                ("assistant", browsed(bad)[1:]),
                ("assistant", browsed(f"foreign-{bad}")),
                ("assistant", [thought("")]),
                ("assistant", [thought("seamline.v1.e30=")]),
                ("assistant", [tool_use(bad)]),
                ("assistant", [say("")]),
                ("assistant", searched("Late", call_id=bad)[1:]),
                ("assistant", [*browsed(bad, bad)[1:], citing(self.precious(), bad)]),
                ("assistant", [citing(self.precious(), 99)]),
                ("assistant", [{"type": "compaction", "content": ""}]),
                ("assistant", [tool_use(bad, "x" * 201)]),
                ("assistant", [tool_use(bad, arguments=self.precious())]),
                ("assistant", [tool_use(bad) | {"toolset_name": "browser"}]),
                ("user", [picture(png(), "gif")]),
                ("user", [picture(b"")]),
                ("user", [tool_result(bad, [{"type": "browser_state", "tabs": []}])]),
                ("user", [say("")]),
                ("user", [tool_result(bad, self.precious())]),
            ]
        )
        content = self._message(exchange, role)["content"]
        at = self.rng.randint(0, len(content))
        content[at:at] = blocks

    def _lose(self, exchange):
        content = self.rng.choice(exchange)["content"]
        # Losing what follows a thinking block would leave a shape that no rule is meant to mend.
        spots = [n for n in range(len(content)) if not n or content[n - 1]["type"] != "thinking"]
        if spots and content[0]["type"] != "thinking":
            del content[self.rng.choice(spots)]

    def _split(self, exchange):
        spots = [
            (i, n) for i, m in enumerate(exchange) for n, b in enumerate(m["content"]) if b["type"] == "server_tool_use"
        ]
        if spots:
            index, number = self.rng.choice(spots)
            content = exchange[index]["content"]
            between = self.rng.choice([[human(self.precious())], [human(self.precious()), notice("Hook.")]])
            exchange[index : index + 1] = [
                model(*content[: number + 1]),
                *between,
                model(*content[number + 1 :], "More."),
            ]

    def _spoil(self, exchange):
        blocks = [block for message in exchange for block in message["content"]]
        results = [block for block in blocks if block["type"] == "tool_result"]
        if not results:
            return
        result = self.rng.choice(results)
        how = self.rng.randrange(6)
        if how < 2:
            old = result["tool_use_id"]
            new = f"functions.{old}:0" if how else self.rng.choice(results)["tool_use_id"]
            for block, key in itertools.product(blocks, ("id", "tool_use_id")):
                if block.get(key) == old:
                    block[key] = new
        elif how == 4:
            parts = [say(self.precious()), picture(png(), "jpeg"), picture(b""), DOCUMENT, refers("Late")]
            result |= {"content": self.rng.sample(parts, self.rng.randint(1, 4)), "is_error": True}
        elif how == 5:
            result["toolset_name"] = "browser"
        else:
            result |= (
                {"content": [refers("Gone")], "is_error": False} if how == 2 else {"content": "", "is_error": True}
            )

    def _intrude(self, exchange):
        self._message(exchange, "user")["content"].insert(0, say(self.precious()))

    def offend(self, exchange):
        """Add one fault that only a refusal shows."""
        bad = self.new_id()
        self.rng.choice(
            [
                lambda: exchange[0]["content"].append(picture(b"<html>%b" % bad.encode())),
                lambda: exchange[0]["content"].append(picture(png(8001, comment=bad.encode()))),
                lambda: exchange[-1]["content"].append(thought()),
                lambda: exchange[-1]["content"].extend([*browsed(bad, "listed"), citing(self.precious(), bad)]),
                lambda: exchange[-1]["content"].extend([*searched(SEARCH_TOOL["name"], call_id=bad), say("Found.")]),
                lambda: exchange.extend(
                    [model(tool_use(bad)), human(tool_result(bad, [marked(say(self.precious()))])), model("Done.")]
                ),
            ]
        )()

    def mark(self, messages):
        blocks = [(m["content"], n) for m in messages for n, b in enumerate(m["content"]) if b["type"] != "thinking"]
        for content, number in self.rng.sample(blocks, min(len(blocks), self.rng.randint(0, 6))):
            content[number] = marked(content[number], self.rng.choice([None, "1h"]))


def healthy(rng):
    writer = Writer(rng)
    return ask(
        *(m for _ in range(rng.randint(0, 3)) for m in writer.exchange()), human(marked(say("Next"))), tools=TOOLS
    )


def damaged_turns(rng):
    """Successive requests of one damaged conversation."""
    writer = Writer(rng)
    messages, ends = [], []
    for _ in range(rng.randint(1, 3)):
        exchange = writer.exchange()
        may_be_split = [writer.damage(exchange) for _ in range(rng.randint(0, 4))]
        # While a server call waits, it is not yet known whether it will be answered or abandoned.
        settled = exchange[:1] if any(may_be_split) or "server_tool_use" in str(exchange) else exchange
        ends += [len(messages) + n + 1 for n, message in enumerate(settled) if message["role"] == "user"]
        messages += exchange
    messages.append(human("Next"))
    writer.mark(messages)
    union = function(
        "Either", input_schema={"oneOf": [{"properties": {"a": {}}}, {"$ref": "#/$defs/b"}], "$defs": {"b": {}}}
    )
    tools = [*TOOLS, *writer.maybe(union, chance=0.1), *writer.maybe(function("Late"), chance=0.1)]
    return [ask(*messages[:end], tools=tools) for end in (*ends, len(messages))]


def refused_turns(rng):
    """Two successive requests, whose faults a picky host refuses."""
    writer = Writer(rng)
    exchanges = [writer.exchange() for _ in range(rng.randint(1, 3))]
    for _ in range(rng.randint(1, 4)):
        writer.offend(rng.choice(exchanges))
    prompt = human("[sim: picky]")
    messages = [*itertools.chain(*exchanges), prompt]
    return ask(*messages, tools=TOOLS), ask(*messages, model("Done."), *writer.exchange(), prompt, tools=TOOLS)


def odd_json(value, rng):
    """The same value with other spacing, escapes and key order."""

    def gap():
        return rng.choice(["", "", " ", "\n  ", "\t", "\r\n"])

    def write(value):
        if isinstance(value, dict):
            pairs = rng.sample(list(value.items()), len(value))
            return "{" + gap() + ",".join(f"{write(k)}{gap()}:{gap()}{write(v)}{gap()}" for k, v in pairs) + "}"
        if isinstance(value, list):
            return "[" + gap() + ",".join(gap() + write(item) + gap() for item in value) + "]"
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
        is_escapable = isinstance(value, str) and value[:1].isalpha() and not value.startswith(("seamline", "iVBOR"))
        return f'"\\u{ord(value[0]):04x}{text[2:]}' if is_escapable and rng.random() < 0.1 else text

    return (gap() + write(value) + gap()).encode()
