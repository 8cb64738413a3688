import json
import os
from codecs import BOM_UTF8

import pytest

from proxy.app.cli import mend
from proxy.messages import signatures
from proxy.messages.errors import ApiError
from proxy.messages.repairs.session_file import mend_session
from tests.app.cli.test_commands import seamline
from tests.support.blocks import OPUS, advises, asks, browsed, dump, say, searched, thought, tool_use

MINTED = thought(signatures.mint_signature(signatures.Reasoning("chat")))
OURS = signatures.mint_consultation_id(resumes=True)
STAND_IN = say("(omitted)")
BINDING = "claude-opus-5-5"


def session(*answers, model=OPUS):
    """A prompt before each answer, and a line for each block."""
    lines = []
    for number, blocks in enumerate(answers):
        lines.append({"type": "user", "message": {"role": "user", "content": "Go"}})
        head = {"id": f"msg_{number}", "model": model, "role": "assistant"}
        lines += [{"type": "assistant", "message": head | {"content": [block]}} for block in blocks]
    return [{"parentUuid": f"u{n - 1}" if n else None, **line, "uuid": f"u{n}"} for n, line in enumerate(lines)]


def saved(lines):
    return b"".join(dump(line) + b"\n" for line in lines)


def mended(lines):
    once = mend_session(saved(lines)).content
    assert mend_session(once) == (once, {}, [])
    return list(map(json.loads, once.splitlines()))


@pytest.mark.parametrize(
    ("model", "blocks", "expected"),
    [
        (OPUS, [thought(), *searched("A"), tool_use()], [thought(), tool_use()]),
        (OPUS, [thought(), *searched("A"), thought(), say("a")], [thought(), STAND_IN, thought(), say("a")]),
        (OPUS, [thought(), asks(OURS), advises(OURS)], [thought(), STAND_IN]),
        (OPUS, [searched("A")[1]], [STAND_IN]),
        (OPUS, [MINTED, asks(), advises(), *browsed()], [asks(), advises(), *browsed()]),
        (BINDING, [thought(), *searched("A"), thought(), say("a")], [say("a")]),
        ("us.anthropic.claude-fable-5-1-v1:0", [thought(), asks(OURS), advises(OURS), say("a")], [say("a")]),
        (BINDING, [MINTED, say("a"), thought(), say("b")], [say("a"), thought(), say("b")]),
    ],
)
def test_what_is_taken_out(model, blocks, expected):
    lines = mended(session(blocks, [say("z")], model=model))
    answer = [line["message"]["content"][0] for line in lines if line["message"].get("id") == "msg_0"]
    assert answer == expected
    assert [line["parentUuid"] for line in lines] == [None, *(line["uuid"] for line in lines[:-1])]


def test_a_line_with_several_blocks_keeps_the_others():
    lines = session([say("a")])
    lines[1]["message"]["content"] = [MINTED, say("a"), *searched("A"), 7]
    assert mended(lines)[1]["message"]["content"] == [say("a"), 7]


def test_every_kind_of_link_still_leads_to_a_line():
    kept = {
        "preservedSegment": {"headUuid": "u1", "tailUuid": "u4"},
        "preservedMessages": {"uuids": ["u1", "u2", "u4"]},
    }
    boundary = {"type": "system", "parentUuid": None, "logicalParentUuid": "u4", "compactMetadata": kept, "uuid": "b"}
    *_, leaf, boundary = mended([*session([MINTED, say("a"), *searched("A")]), {"leafUuid": "u4"}, boundary])
    assert leaf == {"leafUuid": "u2"} and boundary["logicalParentUuid"] == "u2"
    assert boundary["compactMetadata"] == {
        "preservedSegment": {"headUuid": "u2", "tailUuid": "u2"},
        "preservedMessages": {"uuids": ["u2"]},
    }


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_all_other_bytes_stay(newline):
    odd = [b"", b"not JSON \xff", b'[1.0, "\\u00e9"]', b'{"type": "assistant", "message": null, "note": "\\ud83d"}']
    first, gone, child = (json.dumps(line).encode() for line in session([MINTED, say("é")]))
    torn = gone[:-9]
    source = BOM_UTF8 + newline.join([first, *odd, gone, child, torn])
    assert mend_session(source)[0] == BOM_UTF8 + newline.join([first, *odd, child.replace(b'"u1"', b'"u0"'), torn])


def test_the_command_keeps_backups_permissions_and_links(tmp_path):
    path, link = tmp_path / "s.jsonl", tmp_path / "link.jsonl"
    link.symlink_to(path)
    versions = [saved(session([MINTED, say(word)])) for word in "ab"]
    for version in versions:
        path.write_bytes(version)
        path.chmod(0o640)
        os.utime(path, (1, 1))
        status, output, _ = seamline("mend", link)
        assert status == 0 and "1 of translated thinking" in output
    assert seamline("mend", path)[:2] == (0, f"{path}: Nothing in it needs Seamline.\n")
    backups = sorted(set(tmp_path.iterdir()) - {path, link})
    assert [backup.read_bytes() for backup in backups] == versions
    assert {file.stat().st_mode & 0o777 for file in (path, *backups)} == {0o640}
    assert link.is_symlink() and path.stat().st_mtime == 1 and b"seamline" not in path.read_bytes()


def test_what_is_not_a_session_is_refused_and_the_rest_still_mended(tmp_path):
    good = saved(session([MINTED, say("a")]))
    others = {"empty": b"", "log": b'{"message": "hi"}\n', "utf-16": good.decode().encode("utf-16")}
    for name, content in (others | {"good": good}).items():
        (tmp_path / name).write_bytes(content)
    status, output, errors = seamline("mend", *(tmp_path / name for name in (*others, "absent", "/dev/null", "good")))
    assert status == 2 and errors.count("not a Claude Code session") == 3 and "Took out 1 block:" in output
    assert "No such file" in errors and "not a file" in errors
    assert all((tmp_path / name).read_bytes() == content for name, content in others.items())
    assert len(list(tmp_path.iterdir())) == 5


def test_a_session_that_grows_meanwhile_is_left_alone(tmp_path, monkeypatch):
    path, source = tmp_path / "s.jsonl", saved(session([MINTED, say("a")]))
    path.write_bytes(source)

    def slowly(read):
        path.write_bytes(source + b"{}\n")
        return mend_session(read)

    monkeypatch.setattr(mend, "mend_session", slowly)
    with pytest.raises(ApiError, match="still writing"):
        mend._mend(path)
    assert path.read_bytes() == source + b"{}\n" and list(tmp_path.iterdir()) == [path]


def test_a_line_that_cannot_be_parsed_is_named(tmp_path):
    (path := tmp_path / "s.jsonl").write_bytes(saved(session([say("a")])) + b'\n{"type": "assist')
    status, _, errors = seamline("mend", path)
    assert status == 0 and "cannot parse line 4 " in errors


@pytest.mark.parametrize("named", [["."], ["p/s.jsonl"], ["p/s.jsonl", "p/s/subagents/agent-1.jsonl"]])
def test_subagents_are_mended_with_their_session_and_a_folder_stands_for_its_sessions(tmp_path, named):
    (tmp_path / "p/s/subagents").mkdir(parents=True)
    (tmp_path / "p/unused.jsonl").write_text('{"type": "summary"}\n')
    files = tmp_path / "p/s.jsonl", tmp_path / "p/s/subagents/agent-1.jsonl"
    for file in files:
        file.write_bytes(saved(session([*searched("A"), say("a")])))
    status, output, _ = seamline("mend", *(tmp_path / name for name in named))
    assert status == 0 and output.count("Took out 2 blocks") == len(output.splitlines()) == 2
    assert not any(b"tool_search" in file.read_bytes() for file in files)


def test_a_folder_with_no_session_is_an_error(tmp_path):
    status, _, errors = seamline("mend", tmp_path)
    assert status == 2 and "no session file" in errors
