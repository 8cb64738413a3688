"""Writes to a config file that others write too, that is large, or that others can read."""

import os
import tomllib
from functools import partial

import pytest

from proxy.app.edits.keys import add_key, delete_key
from proxy.app.edits.store import edit_config
from proxy.config.load import Source
from proxy.messages.errors import ApiError
from tests.app.cli.test_commands import DAMAGED, seamline
from tests.support.blocks import ask, dump

HOME = 'providers.home = { base_url = "http://127.0.0.1:1", api_key = "k" }\n'
GONE = '[keys.gone]\nkey = "1"\n'
STAYS = '[keys.stays]\nkey = "2"\n'
add_new = partial(add_key, name="new", secret="s", settings={})


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "seamline.toml").write_text(HOME + GONE + STAYS)
    return path


def save_in_place(path, text):
    path.write_text(text)


def save_by_renaming(path, text):
    (scratch := path.with_suffix(".swp")).write_text(text)
    scratch.rename(path)


@pytest.mark.parametrize("save", [save_in_place, save_by_renaming])
def test_a_save_during_a_write_is_kept(config, save):
    def edit(document, loaded):
        if "gone" in loaded.keys:
            save(config, HOME + STAYS)
        return add_new(document, loaded)

    edit_config(Source(config), edit, key="new")
    assert list(tomllib.loads(config.read_text())["keys"]) == ["stays", "new"]
    assert list(config.parent.iterdir()) == [config]


def test_a_save_at_the_last_moment_is_kept(config, monkeypatch):
    def late(*paths):
        monkeypatch.undo()
        config.write_text(HOME + STAYS)
        os.replace(*paths)

    monkeypatch.setattr(os, "replace", late)
    edit_config(Source(config), add_new, key="new")
    assert list(tomllib.loads(config.read_text())["keys"]) == ["stays", "new"]


def test_a_file_that_never_rests_is_not_written(config):
    def edit(document, loaded):
        config.write_text(config.read_text() + "# more\n")
        return add_new(document, loaded)

    with pytest.raises(ApiError, match="keeps changing"):
        edit_config(Source(config), edit, key="new")
    assert "new" not in config.read_text()


@pytest.mark.parametrize(
    ("head", "form"),
    [
        ("", '\n[keys.k{0}]\nkey = "{0}" # theirs\n'),
        ("[keys]\n", 'k{0} = {{ key = "{0}", models = ["a"] }}\n'),
        ("", 'keys.k{0}.key = "{0}"\n'),
    ],
)
def test_an_edit_parses_only_its_own_key_and_keeps_the_bytes_of_the_rest(config, head, form):
    config.write_text(HOME + head + "".join(map(form.format, range(500))))

    def edit(document, loaded):
        assert len(document["keys"]) == 3 and len(loaded.keys) == 500
        return delete_key(document, loaded, "k7")

    assert len(edit_config(Source(config), edit, key="k7").keys) == 499
    assert all("".join(map(form.format, part)).strip() in config.read_text() for part in (range(7), range(8, 500)))


async def test_another_worker_takes_a_write_for_the_next_request(spawn, upstream):
    proxy = await spawn("--workers", "2", config=HOME.replace("http://127.0.0.1:1", upstream.url) + GONE + STAYS)
    await proxy.admin("DELETE", "keys/gone")
    assert {(await proxy.post(ask(), x_api_key="1")).status for _ in range(12)} == {401}


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (0o644, {"apiKey": "new"}, 0o600),
        (0o664, {"headers": {"x-token": "new"}}, 0o600),
        (0o640, {"apiKey": "new"}, 0o640),
        (0o644, {"priceFactor": 2}, 0o644),
    ],
)
async def test_a_secret_is_not_stored_for_everyone_to_read(serve, before, change, after):
    proxy = await serve(config=HOME)
    proxy.config.chmod(before)
    assert (await proxy.admin("PATCH", "providers/home", change)).status == 200
    assert proxy.config.stat().st_mode & 0o777 == after


def test_a_repaired_request_is_private(tmp_path):
    seamline("explain", "-", "--output", output := tmp_path / "out.json", stdin=dump(DAMAGED))
    assert output.stat().st_mode & 0o777 == 0o600
