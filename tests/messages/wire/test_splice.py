import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.wire.splice import edit_array, edit_object, items
from tests.support.transcripts import odd_json

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a\\"{}[],: é', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('ab"\\', max_size=2), inner, max_size=3),
    max_leaves=8,
)
keys = st.sampled_from(["a", "b", "c", 'd"'])


@pytest.mark.parametrize(
    ("source", "changes", "expected"),
    [
        (b'{ "a" : 1.50 , "b":2 }', {"b": b"3"}, b'{ "a" : 1.50 , "b":3 }'),
        (b'{ "a" : 1 , "b":2 }', {"a": None}, b'{ "b":2 }'),
        (b'{ "a" : 1 , "b":2 }', {"b": None}, b'{ "a" : 1 }'),
        (b'{"a":1}', {"a": None, "b": b"2"}, b'{"b":2}'),
        (b"{ }", {"a": b"1"}, b'{"a":1 }'),
        (rb'{"\u0061":"x"}', {"a": b"1"}, rb'{"\u0061":1}'),
        (b'{"a":[1,"]"],"b":0,"a":[2]}', {"a": None}, b'{"b":0}'),
        (b'{"a":12,"a":1}', {"a": b"5"}, b'{"a":5,"a":5}'),
    ],
)
def test_an_object_edit_touches_only_its_member(source, changes, expected):
    assert edit_object(source, **changes) == expected


def test_array_items_keep_their_spacing():
    assert edit_array(b"[ 1 ,\n2,  3 ]", [b"1", b"9", b"3"]) == b"[ 1 ,\n9,  3 ]"
    assert edit_array(b"[ 1 ,\n2,  3 ]", [b"2", b"3"]) == b"[ 2,  3 ]"
    assert edit_array(b"[0,1 ,2,  1]", [b"0", b"1", b"2", b"1"]) == b"[0,1 ,2,  1]"


@given(st.dictionaries(keys, values), st.dictionaries(keys, st.none() | st.integers(1, 9)), st.integers(0, 99))
def test_editing_an_object_equals_editing_its_value(value, changes, seed):
    raw_changes = {key: new and b"%d" % new for key, new in changes.items()}
    expected = {key: item for key, item in (value | changes).items() if changes.get(key, 1) is not None}
    assert json.loads(edit_object(odd_json(value, random.Random(seed)), **raw_changes)) == expected


@given(st.lists(values, max_size=5), st.lists(st.integers(0, 4)), st.integers(0, 99))
def test_editing_an_array_equals_editing_its_value(value, picks, seed):
    source = odd_json(value, random.Random(seed))
    picks = [pick for pick in picks if pick < len(value)]
    assert json.loads(edit_array(source, [items(source)[pick] for pick in picks])) == [value[pick] for pick in picks]
