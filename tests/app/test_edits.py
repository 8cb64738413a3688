"""Edits to one table of the config, in each way that TOML lets it be written."""

import tomllib

import pytest
import tomlkit

from proxy.app.edits.folding import Folded
from proxy.app.edits.tables import delete_table, write_server, write_table

FORMS = {
    "tables": '[keys.a]\nkey = "1"\n\n# About b\n[keys.b]\nkey = "2"\n',
    "apart": '[keys.a]\nkey = "1"\n[server]\n# About b\n[keys.b]\nkey = "2"',
    "inline": '[keys]\na = { key = "1" }\n# About b\nb = { key = "2" }\n',
    "all inline": '# About b\nkeys = { a = { key = "1" }, b = { key = "2" } }\n',
    "dotted": 'keys.a.key = "1"\n# About b\nkeys.b.key = "2"\n',
    "dotted below": '[keys]\na.key = "1"\n# About b\nb.key = "2"\n',
    "dotted apart": '[keys]\na.key = "1"\n# About b\nb.key = "2"\na.team = "x"\n',
    "quoted": '  [ keys . "a" ] # [keys.b]\nkey = "1"\n# About b\n[keys."\\u0062"]\nkey = "2"\n',
    "long values": '[keys.a]\nteam = """\n[keys.b]\n"""\npaths = [\n "]", # it\'s\n]\n# About b\n[keys.b]\nkey = "2"\n',
}
pytestmark = pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)


def keys_of(text):
    assert "# About b" in text
    return tomllib.loads(text)["keys"]


@pytest.mark.parametrize("name", ["a", "b", "new.one"])
def test_writing_changes_that_table_alone(text, name):
    edited = write_table(tomlkit.parse(text), "keys", name, {"team": "t", "models": ("m",), "x": None}, {})
    before = keys_of(text)
    assert keys_of(edited) == before | {name: before.get(name, {}) | {"team": "t", "models": ["m"]}}
    assert ("# About b\n[keys.b]" in edited) == ("# About b\n[keys.b]" in text)


@pytest.mark.parametrize(("gone", "left"), [("a", "b"), ("b", "a")])
def test_deleting_removes_that_table_alone(text, gone, left):
    assert keys_of(delete_table(tomlkit.parse(text), "keys", gone)) == {left: keys_of(text)[left]}


@pytest.mark.parametrize(
    "server", ["", "server.port = 1\n", "server = { port = 1 }\n", "server.port = 1\nx = 1\nserver.host = 'h'\n"]
)
def test_a_server_setting_is_written_in_any_form(text, server):
    text = server + (text.replace("[server]\n", "") if server else text)
    before = tomllib.loads(text)
    written = tomllib.loads(write_server(text, {"require_key": True}))
    assert written == before | {"server": before.get("server", {}) | {"require_key": True}}


@pytest.mark.parametrize("name", ["a", "b", "new"])
def test_hiding_the_other_keys_changes_no_edit(text, name):
    edits = [lambda document: write_table(document, "keys", name, {"max_streams": 2}, {})]
    edits += [lambda document: delete_table(document, "keys", name)] if name != "new" else []
    for edit in edits:
        folded = Folded(text, name)
        assert keys_of(folded.unfold(edit(tomlkit.parse(folded.text)))) == keys_of(edit(tomlkit.parse(text)))
