"""`seamline key` and `seamline keys`."""

import codecs
import hashlib
import json
import re
import subprocess
import time
import tomllib
from contextlib import closing

import pytest

from proxy.config.load import Source
from proxy.config.people import SETTINGS
from proxy.money.bills import Bill
from proxy.money.ledger.rows import Row
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from proxy.money.units import micros, nanos
from proxy.money.usage import Pass
from tests.support.proxies import SEAMLINE, clean_environment

CONFIG = """# Kept by hand.
[server]
ledger = "spend.db"

[keys.old]  # the first
key = "${OLD_KEY}"

# The one that we pay for.
[providers.home]
base_url = "http://127.0.0.1:9"
api_key = "home-secret"
"""


def seamline(*arguments, stdout=subprocess.PIPE, **environ):
    command, environment = [*SEAMLINE, *map(str, arguments)], clean_environment(**environ)
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True, timeout=60)


def digest_of(output):
    return hashlib.sha256(re.search(r"sk-seamline-[\w-]+", output)[0].encode()).hexdigest()


def keys_in(config):
    return Source(config, {"OLD_KEY": "old-secret"}).load().keys


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "seamline.toml"
    path.write_text(CONFIG)
    return path


def test_a_pipe_gets_the_secret_and_the_stanza_and_the_variable_edits_nothing(config):
    output = seamline("key", "ci", SEAMLINE_CONFIG=str(config)).stdout
    assert output == (
        f"The key, which is shown only now:\n\n{output.splitlines()[2]}\n\nAdd this to the config:\n\n"
        f'[keys.ci]\nkey_sha256 = "{digest_of(output)}"\n# models = ["claude-sonnet-*"]\n'
    )
    assert config.read_text() == CONFIG


@pytest.mark.parametrize("flags", [(), ("--config", "FILE")])
def test_output_appended_to_the_config_is_valid_and_holds_no_secret(config, flags):
    config.write_text(CONFIG.rstrip())
    with config.open("a") as file:
        done = seamline("key", 'night "build"', *(config if flag == "FILE" else flag for flag in flags), stdout=file)
    assert "sk-seamline" not in config.read_text()
    assert keys_in(config)['night "build"'].digest == digest_of(done.stderr)


def test_a_key_is_added_with_its_settings_and_revoked_without_a_trace(config):
    flags = "--team payments --budget 200 --period week --session-budget 0.5 --expires 2030-03-01 --own-credential"
    made = json.loads(seamline("key", "ana", "--config", config, "--json", *flags.split()).stdout)
    assert config.read_text() == f"{CONFIG}\n{made['stanza']}" and made["keySha256"] == digest_of(made["key"])
    assert tomllib.loads(made["stanza"])["keys"]["ana"] == {
        "key_sha256": made["keySha256"],
        "team": "payments",
        "budget_usd": 200,
        "budget_period": "week",
        "session_budget_usd": 0.5,
        "expires": "2030-03-01",
        "own_credential": True,
    }
    assert seamline("key", "ana", "--config", config, "--revoke").returncode == 0
    assert config.read_text() == CONFIG


def test_revoking_keeps_the_comment_on_the_next_table_and_warns_of_the_last_key(config):
    assert "require_key" in seamline("key", "old", "--config", config, "--revoke").stderr
    left = CONFIG.replace('[keys.old]  # the first\nkey = "${OLD_KEY}"\n\n', "")
    assert config.read_text() == left.replace('spend.db"\n', 'spend.db"\nrequire_key = true\n')


def test_a_file_from_windows_keeps_its_line_ends(config):
    config.write_bytes(codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode())
    output = seamline("key", "ana", "--config", config).stdout
    assert keys_in(config)["ana"].digest == digest_of(output) and not re.search(b"[^\r]\n", config.read_bytes())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["old"], 'already named "old"'),
        (["absent", "--revoke"], 'No key is named "absent"'),
        (["old", "--revoke", "--team", "a"], "--team: describes a new key"),
        (["a", "--budget", "-1"], "--budget: must be"),
        (["a", "--budget", "nan"], "--budget: must be"),
        (["a", "--period", "year"], "--period: must be one of"),
        (["a", "--expires", "2027-02-30"], "--expires: is not a date"),
        (["a", "--team", "${OLD_KEY}"], "--team: a written value may not"),
        (["a", "--team", "\udce9"], "--team: is not UTF-8"),
        (["a\x1b"], "printable name"),
    ],
)
def test_a_mistake_changes_nothing_and_shows_no_secret(config, arguments, words):
    done = seamline("key", *arguments, "--config", config)
    assert (done.returncode, done.stdout, config.read_text()) == (2, "", CONFIG) and words in done.stderr


def test_keys_are_listed_with_this_periods_spend(config):
    seamline("key", "ana", "--config", config, "--budget", "200", "--team", "payments", "--expires", "2030-03-01")
    assert json.loads(seamline("keys", "--config", config, "--json").stdout)["keys"][1]["spentUsd"] is None

    def row(days_ago, usd, **more):
        bill = Bill([Pass("home", "m", cost=nanos(usd), **more)])
        return Row(micros(time.time() - days_ago * 86400), "id", "ana", bill=bill)

    with closing(Store(str(config.with_name("spend.db"))).open()) as db, db.transaction():
        write_rows(db, [row(0, 12.5), row(32, 100), row(0, 7, is_own=True)])
    assert [line.rstrip() for line in seamline("keys", "--config", config).stdout.splitlines()] == [
        "key  team      spent   budget           other settings",
        "old  -         $0.00   -                -",
        'ana  payments  $12.50  $200.00 a month  expires="2030-03-01"',
    ]


def test_check_shows_a_keys_limits(config):
    seamline("key", "ana", "--config", config, "--budget", "200", "--session-budget", "2.5")
    shown = seamline("check", "--config", config, OLD_KEY="old-secret").stdout
    assert "ana  models: all; providers: all; budget_usd=200.0; session_budget_usd=2.5\n" in shown
    assert "old  models: all; providers: all\n" in shown


def test_check_says_that_keys_in_the_ledger_shut_callers_out(config):
    config.write_text('[server]\nledger = "spend.db"\n')
    ledger = config.with_name("spend.db")
    assert "any caller is served" in seamline("check", "--config", config).stdout and not ledger.exists()
    with closing(Store(str(ledger)).open()) as db, db.transaction():
        write_rows(db, [Row(micros(time.time()), "id", "ana")])
    assert "none  every caller gets 401" in seamline("check", "--config", config).stdout


def test_every_setting_has_a_flag_and_outlives_rotation(config):
    flags = (
        "--models a*,b --models c --providers home --paths /v1/files* --team t --budget 1 --period day "
        "--session-budget 2 --requests-per-minute 3 --tokens-per-minute 4 --max-streams 5 --expires 2099-01-01 "
        "--own-credential --priority low --keep-warm on --add-markers off --no-tool-search --disabled"
    )
    assert seamline("key", "ci", "--config", config, *flags.split()).returncode == 0
    made = tomllib.loads(config.read_text())["keys"]["ci"]
    assert made.keys() == {"key_sha256", *SETTINGS} and made["models"] == ["a*", "b", "c"]
    digest = digest_of(seamline("key", "ci", "--config", config, "--rotate").stdout)
    assert "now enabled" in seamline("key", "ci", "--config", config, "--enabled").stdout
    assert tomllib.loads(config.read_text())["keys"]["ci"] == made | {"key_sha256": digest, "disabled": False}


def test_a_person_gets_settings_and_no_secret_even_if_the_issuers_variables_are_unset(config):
    config.write_text(CONFIG + '[issuers.okta]\nissuer = "${ISSUER}"\naudience = "${AUDIENCE}"\nrequire = {}\n')
    assert "no secret" in seamline("key", "okta:ana", "--config", config, "--budget", 5).stdout
    assert tomllib.loads(config.read_text())["keys"]["okta:ana"] == {"budget_usd": 5}
    assert seamline("key", "okta:ana", "--config", config, "--rotate").returncode == 2
    checked = seamline("check", "--config", config, ISSUER="http://127.0.0.1:9", AUDIENCE="a", OLD_KEY="k").stdout
    assert "admits everyone" in checked and "as issuers.okta; budget_usd=5" in checked
    assert "can still sign in" in seamline("key", "okta:ana", "--config", config, "--revoke").stderr


@pytest.mark.parametrize(
    ("arguments", "words"), [([".."], "part of a URL"), (["a", "--models", ","], "--models: is empty")]
)
def test_a_key_that_could_not_be_used_is_not_made(arguments, words):
    done = seamline("key", *arguments)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("flag", ["--disabled", "--enabled"])
def test_a_mistyped_name_is_not_taken_for_a_new_key(config, flag):
    done = seamline("key", "Old", "--config", config, flag)
    assert done.returncode == 2 and 'Did you mean "old"?' in done.stderr and config.read_text() == CONFIG


def test_a_list_is_split_at_spaces_as_in_the_console():
    assert 'models = ["a*", "b*", "c"]' in seamline("key", "ci", "--models", "a* b*, c").stdout


def test_names_are_shown_as_written_and_a_teams_budget_beside_its_keys(config):
    config.write_text(CONFIG + '[teams."Équipe"]\nbudget_usd = 9\n[keys.zoe]\nkey = "z"\nteam = "Équipe"\n', "utf-8")
    spent = Row(micros(time.time()), "id", "gone", team="Équipe", bill=Bill([Pass("home", "m", cost=nanos(2))]))
    with closing(Store(str(config.with_name("spend.db"))).open()) as db, db.transaction():
        write_rows(db, [spent])
    assert re.search(r"\nÉquipe +\$2.00 +\$9.00 a month", seamline("keys", "--config", config).stdout)
    assert 'team="Équipe"' in seamline("check", "--config", config, OLD_KEY="k").stdout
    plain = seamline("check", "--config", config, OLD_KEY="k", PYTHONIOENCODING="ascii")
    assert plain.returncode == 0 and "\\xc9quipe" in plain.stdout
