import pytest

from proxy.simulator.cache import PromptCache
from proxy.simulator.transcript import Transcript
from tests.support.blocks import DOCUMENT, human, marked, model, picture, png, say, tool_result, tool_use
from tests.support.turns import step

SYSTEM = [marked(say("Be careful. " * 400), "1h")]


class Cache:
    def __init__(self, **options):
        self.now = 0
        self._cache = PromptCache(lambda: self.now, **options)

    def use(self, number=0, **changes):
        """The tokens read, written for an hour, and written for five minutes."""
        usage = self._cache.usage(Transcript(step(number, system=SYSTEM) | changes), "account")
        split = usage["cache_creation"]
        assert sum(split.values()) == usage["cache_creation_input_tokens"]
        return usage["cache_read_input_tokens"], split["ephemeral_1h_input_tokens"], split["ephemeral_5m_input_tokens"]


def test_each_entry_lives_for_its_own_time_from_its_last_use():
    cache = Cache(lifetime=10)
    read, system, messages = cache.use()
    assert read == 0 and system > messages > 0
    for cache.now in 9, 18:
        assert cache.use() == (system + messages, 0, 0)
    cache.now = 29
    assert cache.use() == (system, 0, messages)
    cache.now += 3601
    assert cache.use() == (0, system, messages)


@pytest.mark.parametrize(
    ("change", "keeps"),
    [
        ({"output_config": {"effort": "high"}, "tool_choice": {"type": "auto"}}, "all"),
        ({"output_config": {"effort": "low"}}, "system"),
        ({"tool_choice": {"type": "any"}}, "system"),
        ({"thinking": {"type": "adaptive"}}, "system"),
        ({"speed": "fast"}, "nothing"),
    ],
)
def test_settings_are_part_of_the_key(change, keeps):
    cache = Cache()
    _, system, messages = cache.use()
    assert cache.use(1, **change)[0] == {"all": system + messages, "system": system, "nothing": 0}[keeps]


def test_a_marker_looks_back_twenty_positions_and_a_run_is_one():
    def reads_it_all(**later):
        cache = Cache()
        return sum(cache.use()) == cache.use(**later)[0]

    calls, results = [tool_use(f"t{n}") for n in range(30)], [tool_result(f"t{n}") for n in range(30)]
    assert reads_it_all(number=9) and not reads_it_all(number=10)
    assert reads_it_all(messages=[human("Step 0"), model(*calls), human(*results[:-1], marked(results[-1]))])


def test_a_stated_default_and_an_image_in_a_result_change_nothing():
    def reads_it_all(model_name=None, **later):
        cache, same = Cache(), {"model": model_name} if model_name else {}
        return sum(cache.use(**same)) == cache.use(**same, **later)[0]

    assert reads_it_all("claude-opus-5-5", output_config={"effort": "medium"}, thinking={"type": "adaptive"})
    assert not reads_it_all("claude-opus-5-5", output_config={"effort": "high"})
    start, image = [human("Step 0"), model(tool_use())], picture(png())
    assert reads_it_all(messages=[*start, human(marked(tool_result(content=[image])))])
    assert not reads_it_all(messages=[*start, human(tool_result(), marked(image))])


@pytest.mark.parametrize("is_enabled", [False, True])
def test_switching_citations_on_loses_the_system_prompt(is_enabled):
    cache, document = Cache(), DOCUMENT | {"citations": {"enabled": is_enabled}}
    cached = sum(cache.use())
    read, _, _ = cache.use(messages=[human("Step 0"), model("OK"), human(marked(document))])
    assert read == (0 if is_enabled else cached)
