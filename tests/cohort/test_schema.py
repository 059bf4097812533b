"""The parts of a schema form one flat record, which is stored as plain data."""

from dataclasses import replace

from sklearn_caat._persistence import pack_state, unpack_state
from sklearn_caat._records import Layout, Schema

SCHEMA = Schema(layout=Layout.WIDE, subject="id", time="day", date_order="dmy", window={"first": 2})


def test_layout_is_stored_as_text_and_restored_as_an_enum():
    state = pack_state({"schema": SCHEMA})
    assert type(state["attributes"]["schema"]["fields"]["layout"]) is str
    restored = unpack_state(state)["schema"]
    assert restored == SCHEMA
    assert restored.layout is Layout.WIDE


def test_replace_accepts_the_fields_of_every_part():
    schema = replace(SCHEMA, drop="died", decimal_mark=",", window={})
    assert (schema.drop, schema.decimal_mark, schema.window) == (("died",), ",", {})
