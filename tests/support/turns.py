"""Conversations as an agent sends them, and their fingerprints, with no sockets."""

from proxy.messages.outline.read import read_request
from proxy.messages.wire.headers import Caller
from proxy.money.cache.diagnose import diagnose
from proxy.money.cache.fingerprint import fingerprint
from proxy.routing.policy.plan import Ask, plan_attempt, sending
from proxy.routing.table import UNLIMITED
from tests.support.blocks import SONNET, dump, function, human, marked, model, say
from tests.support.mending import FIRST_PARTY

TOOLS = [function("Bash"), function("Read"), function("Fetch")]
SYSTEM = [say("You are an agent."), marked(say("It is Monday."))]


def step(number, **changes):
    """The marker moves to the end, and a prompt that was a marked block comes back as a string."""
    messages = []
    for earlier in range(number):
        messages += [{"role": "user", "content": f"Step {earlier}"}, model(f"Done {earlier}")]
    messages.append(human(marked(say(f"Step {number}"))))
    return {"model": SONNET, "max_tokens": 64, "messages": messages, "system": SYSTEM, "tools": TOOLS} | changes


def with_message(request, index, message):
    messages = list(request["messages"])
    messages[index] = message
    return request | {"messages": messages}


def planned(request, table=FIRST_PARTY, *, betas=(), scope=UNLIMITED, target=0, may_inject=True, previous=None):
    body = request if isinstance(request, bytes) else dump(request)
    outline, surrogates = read_request(body, previous)
    route = table.resolve(outline.envelope.model)
    ask = Ask(body, outline, surrogates, betas, scope, route.lane, may_inject=may_inject)
    return ask, plan_attempt(ask, table, route.targets[target]), route.targets[target]


def turn_of(request, table=FIRST_PARTY, *, headers=None, **options):
    named = {f"x-claude-code-{name}".encode(): value.encode() for name, value in (headers or {}).items()}
    ask, plan, target = planned(request, table, **options)
    return fingerprint(sending(ask, plan, target), ask.scope.name, Caller(named.items()))


def why(before, after, table=FIRST_PARTY, idle=0):
    turns = (turn_of(one, table) if isinstance(one, dict | bytes) else one for one in (before, after))
    return tuple(diagnose(*turns, idle))
