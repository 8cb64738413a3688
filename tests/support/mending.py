"""The request path with no sockets: plan an attempt, and let the simulator judge it."""

import json

from proxy.config.load import Source
from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.outline.read import read_request
from proxy.messages.repairs.healing import HEALS, NO_LESSONS, Refusal, diagnose
from proxy.routing.policy.plan import Ask, plan_attempt
from proxy.routing.table import UNLIMITED, RoutingTable
from proxy.simulator.messages import judge
from proxy.simulator.transcript import RefusalError
from tests.support.blocks import dump


def table_for(config=""):
    return RoutingTable(Source().load(config))


FIRST_PARTY = table_for()


def plan(request, table=FIRST_PARTY, *, betas=(BETA,), scope=UNLIMITED, user_agent=b"", user_profile=b"", **options):
    """The plan, with the body joined as `sent` beside it."""
    body = request if isinstance(request, bytes) else dump(request)
    outline, surrogates = read_request(body)
    route = table.resolve(outline.envelope.model)
    asked = Ask(body, outline, surrogates, betas, scope, route.lane, user_agent=user_agent, user_profile=user_profile)
    made = plan_attempt(asked, table, route.targets[0], **options)
    for fault in made.faults.values():
        raise fault
    return made, b"".join(made.request.body)


def sent(request, table=FIRST_PARTY, **options):
    return json.loads(plan(request, table, **options)[1])


def refusal(request, betas=(BETA,), **options):
    try:
        judge(request, list(betas), **options)
    except RefusalError as error:
        return str(error)
    return None


def healed(request, table=FIRST_PARTY, lessons=NO_LESSONS, host=refusal):
    """What the host accepts in the end, the lessons, and how many resends that took."""
    for resends in range(8):
        made, body = plan(request, table, lessons=lessons)
        error = host(json.loads(body))
        if error is None:
            return json.loads(body), lessons, resends
        learned = diagnose(Refusal(400, error, "", made.draft, lessons), HEALS, injected=False)
        assert learned, error
        lessons = {**lessons, **learned}
    raise AssertionError(error)
