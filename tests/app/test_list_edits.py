"""A list in the config is edited item by item, however it is laid out."""

import tomllib

import tomlkit
from hypothesis import example, given
from hypothesis import strategies as st

from proxy.app.edits.tables import write_table

ITEMS = st.lists(st.sampled_from("abcdef"), min_size=1, max_size=4).map(tuple)
LAYOUTS = ["[%s]", "[ %s ]  # after", "[\n  %s\n]", "[\n %s, # end\n]", "[ # top\n %s # last\n]"]


@given(ITEMS, ITEMS, st.sampled_from(LAYOUTS), st.sampled_from([", ", ",", ",\n  ", ", # note\n  ", "\n , "]))
@example(("c", "f"), ("f", "e", "d"), LAYOUTS[3], ", ")
def test_the_list_becomes_what_was_asked_and_its_variables_stay(old, new, layout, between):
    items = between.join(f'"${{{item}}}"' for item in old)
    text = f'[keys.a]\nmodels = {layout % items}\nteam = "t"\n'
    edited = write_table(tomlkit.parse(text), "keys", "a", {"models": new}, {"models": old})
    expected = [f"${{{item}}}" if item in old else item for item in new]
    assert tomllib.loads(edited)["keys"]["a"] == {"models": expected, "team": "t"}
    assert all(comment in edited for comment in ("# after", "# top") if comment in text)
