import hashlib
import json
import re
import socket
import subprocess
import tomllib

import pytest

from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.messages.reasons import WHY
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.money.ledger.store import Store
from tests.support.blocks import advises, ask, asks, dump, function, human, model, searched, tool_use
from tests.support.mending import refusal
from tests.support.proxies import SEAMLINE, clean_environment

DAMAGED = ask(human("é"), model(*searched("Gone"), "a", advises(), tool_use()), human("More"))


def seamline(*arguments, stdin=b"", **environ):
    done = subprocess.run(
        [*SEAMLINE, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=clean_environment(**environ),
        timeout=60,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_demo():
    status, output, _ = seamline("demo")
    assert status == 0 and "400 Tool reference" in output and 'rule="tool-search-pair"} 1.0' in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_explain_finds_each_mend_at_the_clients_own_path(tmp_path, encoding):
    saved, mended = tmp_path / "request.json", tmp_path / "mended.json"
    saved.write_bytes(json.dumps(DAMAGED, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    status, output, _ = seamline("explain", saved, "--json", "--output", mended)
    assert status == 1 and [(finding["path"], finding["rule"]) for finding in json.loads(output)["findings"]] == [
        ("messages.1.content.0", "tool-search-pair"),
        ("messages.2.content.0", "missing-tool-result"),
        ("messages.1.content.3", "advisor-orphan-result"),
    ]
    assert refusal(json.loads(mended.read_bytes())) is None


def test_explain_for_people():
    sealed = advises(content={"type": "advisor_redacted_result", "encrypted_content": "SEALED"})
    body = dump(ask(human("CUT"), model(asks(arguments={"q": 1}), sealed), human("More"))).replace(b"CUT", rb"\ud83d")
    status, output, _ = seamline("explain", "-", stdin=body)
    assert status == 1 and "messages.0  lone-surrogate" in output and WHY["advisor-malformed"] in output
    assert "after:  (removed)" in output and "SEALED" not in output


def test_explain_counts_a_policy_as_healthy():
    body = dump(ask(tools=[function(f"t{n}") for n in range(12)]))
    status, output, _ = seamline("explain", "-", stdin=body)
    assert status == 0 and "tool-search-injected" in output and "Healthy" in output
    assert seamline("explain", "-", "-o", "-", stdin=body, SEAMLINE_TOOL_SEARCH="0")[1] == body.decode()


@pytest.mark.parametrize("content", [b"", b"hello", b"[]", b'{"type":"message"}', b"\x89PNG\r\n\x1a\n"])
def test_explain_says_when_a_file_is_not_a_request(content):
    status, output, error = seamline("explain", "-", stdin=content)
    assert (status, output) == (2, "") and "not a Messages request" in error and "Traceback" not in error


def test_every_rule_can_be_explained():
    assert set(RULE_NAMES) <= WHY.keys()


def test_a_new_key_works_with_its_stanza(tmp_path):
    output = seamline("key", "night build")[1]
    secret, stanza = re.search(r"sk-seamline-\S+", output)[0], output[output.index("[keys") :]
    assert tomllib.loads(stanza)["keys"]["night build"]["key_sha256"] == hashlib.sha256(secret.encode()).hexdigest()
    config = tmp_path / "seamline.toml"
    config.write_text(
        f'providers.a = {{base_url = "https://u:top-secret@example.com", api_key = "top-secret"}}\n{stanza}'
    )
    status, routes, _ = seamline("check", "--config", config)
    assert status == 0 and "night build" in routes and "gateway" in routes and "secret" not in routes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "--config", "absent.toml"], "absent.toml: cannot be read"),
        (["explain", "absent.json"], "absent.json: No such file"),
        (["serve", "--simulate", "--repair", "yes"], "--repair: must be one of"),
        (["serve", "--simulate", "--workers", "0"], "--workers: must be a whole number from 1"),
        (["serve", "--upstream", "localhost:1"], "--upstream: it must start with http"),
        (["check", "--first-party"], "describes --upstream"),
        (["usage", "--key", "ana", "--key", "ben"], "--key: is given 2 times"),
        (["savings", "--team", "a", "--team", "b"], "--team: is given 2 times"),
        (["demo", "--port", "8000"], "--port: is the console's"),
    ],
)
def test_a_mistake_is_one_clear_line(arguments, words):
    status, _, error = seamline(*arguments)
    assert status == 2 and words in error and len(error.splitlines()) == 1


async def test_a_port_in_use_is_reported_even_with_workers(spawn):
    first = await spawn("--simulate", "--workers", "2")
    status, _, error = seamline("serve", "--simulate", "--workers", "2", "--port", first.port)
    assert status == 2 and f"Cannot listen on 127.0.0.1:{first.port}" in error and "--replace" in error


def test_advice_for_a_port_in_use_fits_the_command(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert seamline("simulate", "--port", port)[2].endswith("Choose another --port.\n")
        (config := tmp_path / "seamline.toml").write_text(f"server.metrics_port = {port}")
        assert "another metrics_port" in seamline("serve", "--simulate", "--port", 0, "--config", config)[2]


def test_a_report_takes_every_grouping_and_blames_a_filter_for_being_empty(tmp_path):
    Store(ledger := str(tmp_path / "ledger.db")).open().close()
    assert seamline("usage", "--ledger", ledger, "--by", "team", "--by", "key", "--csv")[1].startswith("team,key,")
    assert seamline("savings", "--ledger", ledger)[1].startswith("Nothing yet")
    assert seamline("savings", "--ledger", ledger, "--key", "nobody")[1] == "No savings match.\n"


PROVIDER = 'providers.a = {base_url = "http://127.0.0.1:9", api_key_file = "key.txt"}\n'


@pytest.mark.parametrize(
    ("config", "key", "words"),
    [
        *((PROVIDER, key, "must hold only the key") for key in ('"top-secret"', "top-secret\nother")),
        (PROVIDER, "export ANTHROPIC_API_KEY=top-secret", "must hold only the key"),
        ("server.port =\xa08000", "", "no-break space"),
        *(
            (f'{PROVIDER}teams."Équipe".budget_usd = 5\nkeys.k = {{key = "k", team = "{team}"}}', "k", "keys.k.team")
            for team in ("équipe", "E\u0301quipe")
        ),
    ],
)
def test_a_file_that_only_looks_right_is_refused_with_the_cause(tmp_path, config, key, words):
    (tmp_path / "key.txt").write_text(key)
    (tmp_path / "seamline.toml").write_text(config, "utf-8")
    with pytest.raises(ConfigError, match=words) as raised:
        Source(tmp_path / "seamline.toml").load()
    assert "top-secret" not in str(raised.value)
