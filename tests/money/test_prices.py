from datetime import UTC, datetime

import pytest

from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.messages.estimate import Demand
from proxy.messages.stream.usage import LegUsage
from proxy.money.prices import Prices, built_in, plain_name
from proxy.money.usage import Pass
from tests.support.ledgers import bill

SONNET, OPUS, HAIKU = "claude-sonnet-4-6", "claude-opus-4-8", "claude-haiku-5-5"


def prices(text=""):
    return Prices(Source(None, {}, {}).load(text))


def used(uncached=0, output=0, read=0, written=0, hour=None, **more):
    split = {} if hour is None else {"cache_creation": {"ephemeral_1h_input_tokens": hour}}
    counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": uncached, "output_tokens": output, **counts, **split, **more}


def billed(model, usage, config="", provider="first", **facts):
    return bill(prices(config), [LegUsage(provider, model, usage, **{"is_final": True, "has_output": True} | facts)])


def millionths(*arguments, **facts):
    return billed(*arguments, **facts).cost / 1000


def test_an_advisor_is_billed_beside_the_executor():
    passes = [used(1128, 135, type="message"), used(2543, 18, type="advisor_message", model=OPUS), used(1283, 10)]
    total = billed("claude-sonnet-5", used(2411, 145, iterations=passes))
    assert total.cost == 19_437_000 and not total.is_estimated
    assert [(charge.model, charge.role) for charge in total.passes][1] == (OPUS, "advisor")


def test_a_compaction_is_billed_though_the_top_level_leaves_it_out():
    passes = [used(100, 131, written=55096, hour=0, type="compaction"), used(229, 5, type="message")]
    assert millionths(SONNET, used(229, 5, iterations=passes)) == 209_637


def test_web_searches_are_billed_and_fetches_are_not():
    usage = used(31772, 644, server_tool_use={"web_search_requests": 2, "web_fetch_requests": 3})
    assert millionths("claude-sonnet-4-20250514", usage) == 124_976


def test_writes_beyond_the_known_split_are_for_five_minutes():
    assert millionths(SONNET, used(written=1000, hour=400)) == 400 * 6 + 600 * 3.75
    passes = [used(written=500), used(written=500)]
    assert millionths(SONNET, used(written=1000, hour=400, iterations=passes)) == 400 * 6 + 600 * 3.75


def test_modifiers_and_the_providers_factor_multiply():
    config = '[providers.first]\nbase_url = "http://127.0.0.1:1"\nprice_factor = 0.8'
    usage = used(1000, 1000, 1000, 2000, 1000, speed="fast", service_tier="batch", inference_geo="us")
    assert billed("claude-opus-5-5", usage, config).cost == round((4 + 20 + 0.2 + 5 + 8) * 2 * 0.5 * 1.1 * 0.8 * 1e6)
    assert millionths(OPUS, used(1000, speed="standard", inference_geo=["us"])) == 5000
    assert millionths(OPUS, used(speed="fast", iterations=[used(1000)])) == 10_000


def test_a_long_prompt_moves_the_whole_pass_but_a_sum_of_passes_does_not():
    assert millionths(HAIKU, used(50_000, 1000, 50_000)) == 5000 + 500 + 500
    assert millionths(HAIKU, used(50_002, 1000, 50_000)) == 25_001 + 2500 + 2500
    assert millionths(HAIKU, used(400_000), opening=used(2500)) == 40_000
    assert millionths(HAIKU, used(400_000, server_tool_use={"web_fetch_requests": 4})) == 40_000
    assert millionths(HAIKU, used(210_000, iterations=[used(90_000), used(120_000)])) == 9000 + 60_000


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("claude-sonnet-4-5-20250929", "claude-sonnet-4-5"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5"),
        ("us-gov.anthropic.claude-3-haiku-20240307-v1:0:200k", "claude-3-haiku"),
        ("anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-sonnet-4-6", SONNET),
        ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet"),
        ("anthropic/claude-4.5-haiku-20251001", "claude-haiku-4-5"),
        ("anthropic/claude-haiku-3.5", "claude-3-5-haiku"),
        ("gpt-5.6", "gpt-5.6"),
        ("claude-opus-4-0", "claude-opus-4"),
        ("anthropic/claude-sonnet-4.6", SONNET),
        ("claude-opus-4-8[1m]", OPUS),
        ("openai/gpt-5.4-mini-2026-03-17", "gpt-5.4-mini"),
        ("gpt-4.1", "gpt-4.1"),
    ],
)
def test_dated_and_cloud_ids_find_their_model(name, plain):
    assert plain_name(name) == plain and not prices().of("first", name).is_guess


@pytest.mark.parametrize(
    ("model", "cost"), [("claude-haiku-6", 600), ("claude-sonnet-4-61", 12_000), ("claude-x", 24_000)]
)
def test_a_new_claude_model_is_estimated_at_its_familys_newest_price(model, cost):
    total = billed(model, used(1000, 1000))
    assert (total.cost, total.unpriced, total.is_estimated, total.guessed) == (cost * 1000, 0, True, (model,))


def test_any_other_model_with_no_price_counts_only_against_budgets():
    total = billed("llama", used(1000, 1000))
    assert (total.cost, total.unpriced, total.budgeted, total.is_estimated) == (0, 24_000_000, 24_000_000, True)
    assert total.cache.price.lost(1000, total.cache.first) == 0


def test_a_hosts_stated_cost_stands_in_for_a_missing_price_only():
    total = billed("llama", used(1000, 1000), billing={"cost": 0.002})
    assert (total.cost, total.unpriced, total.is_estimated) == (2_000_000, 0, False)
    assert millionths(SONNET, used(1000), billing={"cost": 0.002}) == 3000
    assert all(billed("llama", used(1000, cost=float(odd))).is_estimated for odd in ("nan", "inf"))


def test_a_gateways_variant_of_a_claude_model_has_that_models_price():
    total = billed("anthropic/claude-haiku-4.5:nitro", used(1000))
    assert (total.cost, total.is_estimated) == (1_000_000, False)


@pytest.mark.parametrize(
    ("model", "tier", "cost"),
    [
        ("gpt-5", "priority", 2500),
        ("gpt-5", "flex", 625),
        ("gpt-5", "default", 1250),
        ("gpt-5.5", "priority", 12_500),
        ("gpt-6.2-sol", "ultrafast", 6000),
        (SONNET, "priority", 3000),
    ],
)
def test_openais_reported_tier_is_priced(model, tier, cost):
    assert millionths(model, used(1000), billing={"service_tier": tier}) == cost


BEDROCK, VERTEX = 'format = "bedrock"\nregion = ', 'format = "vertex"\nproject = "demo"\nregion = '


@pytest.mark.parametrize(
    ("settings", "sent", "cost"),
    [
        (BEDROCK + '"us-east-1"', f"us.anthropic.{SONNET}", 3300),
        (BEDROCK + '"us-east-1"', f"arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.{SONNET}", 3300),
        (BEDROCK + '"us-east-1"', f"global.anthropic.{SONNET}", 3000),
        (BEDROCK + '"us-east-1"', "us.anthropic.claude-sonnet-4-20250514-v1:0", 3000),
        (BEDROCK + '"us-gov-west-1"', f"us-gov.anthropic.{SONNET}", 3600),
        (BEDROCK + '"us-east-1"\nprice_factor = 1', f"us.anthropic.{SONNET}", 3000),
        (BEDROCK + '"us-east-1"\n[prices."*"]\ninput = 2\noutput = 2', f"us.anthropic.{SONNET}", 2000),
        ('base_url = "https://bedrock-mantle.us-east-1.api.aws/anthropic"', f"anthropic.{SONNET}", 3300),
        (VERTEX + '"eu"', SONNET, 3300),
        (VERTEX + '"global"', SONNET, 3000),
    ],
)
def test_a_clouds_regional_surcharge_follows_from_what_was_sent(settings, sent, cost):
    assert millionths(plain_name(sent), used(1000), f"[providers.first]\n{settings}", sent_model=sent) == cost


@pytest.mark.parametrize(("more", "cost"), [("", 3000), ("first_party = true", 0)])
def test_a_gateways_own_name_for_a_model_has_the_price_of_the_one_asked_for(more, cost):
    config = f'[providers.first]\nbase_url = "http://127.0.0.1:1"\n{more}'
    assert millionths("our-deployment", used(1000), config, target_model=SONNET) == cost


def test_sonnet_4_5_has_a_long_tier():
    assert [millionths("claude-sonnet-4-5", used(1, 2, read)) for read in (199_999, 200_000)] == [60_032.7, 120_051]


@pytest.mark.parametrize(("closing", "cost"), [(used(0, 10), 3450), (used(0, 10, read=2000), 750)])
def test_closing_zeros_erase_the_input_only_beside_other_input(closing, cost):
    opening = used(1000, 1, read=1000)
    leg = LegUsage("first", SONNET, dict(opening), opening=opening, is_final=True)
    leg.note_closing(closing)
    assert bill(prices(), [leg]).cost == cost * 1000


def test_the_most_specific_override_wins_and_the_rest_follows_from_input():
    config = "".join(
        f'[prices."{glob}"]\ninput = {price}\noutput = 0\n'
        for glob, price in (("*", 1), ("claude-*", 2), (SONNET, 8), ("local/*", 0))
    )
    assert [millionths(model, used(1), config) for model in ("gpt-5", OPUS, f"{SONNET}-20260101")] == [1, 2, 8]
    assert millionths(SONNET, used(read=10, written=1100, hour=1000), config) == 8 + 1000 + 16_000
    assert prices(config).of("local", SONNET).is_free


@pytest.mark.parametrize(
    "lines", ["input = -1\noutput = 1", "input = nan\noutput = 1", 'input = "$3"\noutput = 1', "output = 1"]
)
def test_a_wrong_price_names_its_key(lines):
    with pytest.raises(ConfigError, match=r"prices.*mine.*input"):
        prices(f"[prices.mine]\n{lines}")


def test_an_unfinished_answer_is_estimated():
    cut = billed(SONNET, used(1000, 1), is_final=False, output_characters=2000, prompt_estimate=22_500)
    assert (cut.cost, cut.is_estimated) == ((3000 + 500 * 15) * 1000, True)
    silent = billed("invented", {}, is_final=False, prompt_estimate=1000)
    assert (silent.cost, silent.unpriced, silent.passes[0].model, silent.guessed) == (0, 4_000_000, "other", ())


@pytest.mark.parametrize(
    ("category", "has_output", "cost"),
    [("cyber", False, 0), (None, False, 0), ("bio", False, 3000), ("cyber", True, 3000)],
)
def test_a_refusal_before_any_output_is_mostly_free(category, has_output, cost):
    ending = {"stop_reason": "refusal", "stop_details": category and {"category": category}}
    assert millionths(SONNET, used(1000), ending=ending, has_output=has_output) == cost


@pytest.mark.parametrize(("category", "output", "cost"), [("cyber", 0, 0), ("bio", 0, 10_000), ("cyber", 2, 10_100)])
def test_so_is_an_attempt_that_declined_before_a_fallback(category, output, cost):
    block = {"from": {"model": "claude-fable-5"}, "to": {"model": OPUS}, "trigger": {"category": category}}
    passes = [used(1000, output, type="message"), used(1000, 10, type="fallback_message")]
    assert millionths("claude-fable-5", used(1000, 10, iterations=passes), fallbacks=[block]) == cost + 5250


def test_an_attempt_that_declined_for_no_given_reason_is_free():
    passes = [used(1000, 0, type="message"), used(1000, 10, type="fallback_message", model=OPUS)]
    assert millionths(SONNET, used(1000, 10, iterations=passes)) == 5250


def test_nonsense_in_a_usage_costs_nothing():
    usage = used(-5, "9", 10**30, True, iterations=7, server_tool_use=[1]) | {"cache_creation": 3}
    assert millionths(SONNET, usage) == 0


def test_reservations_and_losses():
    price = prices().of("first", SONNET)
    assert price.ceiling(Demand(1000, 100)) == (3000 + 1500) * 1000
    assert price.ceiling(Demand(1000, 100, is_marked=True)) == (6000 + 1500) * 1000
    assert price.ceiling(Demand(0)) == price.ceiling(Demand(0, 128_000))
    assert price.lost(1000, Pass(cache_write=700, cache_write_1h=200)) == (300 * 3 + 500 * 3.75 + 200 * 6 - 300) * 1000


def test_the_table_agrees_with_genai_prices():
    other = pytest.importorskip("genai_prices")
    when = datetime.combine(built_in().date, datetime.min.time(), UTC)
    ours, unknown = prices(), set()
    for model, listed in built_in().models.items():
        is_claude = model.startswith("claude")
        for scale in (1, 100) if listed.long else (1,):
            uncached, output, read, written, hour = (
                n * scale for n in (1009, 211, 3001, 503 * is_claude, 101 * is_claude)
            )
            counts = {"cache_read_tokens": read, "cache_write_tokens": written, "cache_write_1h_tokens": hour}
            usage = other.Usage(input_tokens=uncached + read + written, output_tokens=output, **counts)
            try:
                theirs = other.calc_price(
                    usage, model, provider_id="anthropic" if is_claude else "openai", genai_request_timestamp=when
                )
            except LookupError:
                unknown.add(model)
                continue
            cost = bill(
                ours, [LegUsage("first", model, used(uncached, output, read, written, hour), is_final=True)]
            ).cost
            if model.endswith("-5-6"):  # newer than its data
                continue
            assert cost == pytest.approx(float(theirs.total_price) * 1e9, abs=1), model
    assert len(unknown) <= 4, unknown


@pytest.mark.parametrize(
    ("provider", "asked", "answered", "priced"),
    [
        ("local", "qwen", "/models/qwen3.gguf", "qwen"),
        ("local", "qwen", "gpt-5-2025-08-07", "gpt-5-2025-08-07"),
        ("local", "unlisted", "unlisted-1", "unlisted-1"),
        ("anthropic", SONNET, "claude-opus-9", "claude-opus-9"),
        ("anthropic", SONNET, "", SONNET),
    ],
)
def test_a_servers_own_name_for_a_model_does_not_lose_its_price(provider, asked, answered, priced):
    config = """[providers.local]
        format = "openai-chat"
        base_url = "http://127.0.0.1:9/v1"
        [prices."local/qwen"]
        input = 0
        output = 0"""
    assert billed(answered, used(1), config, provider, target_model=asked).passes[0].model == priced
