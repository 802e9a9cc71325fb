import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat_shared.http import bodies
from hotseat_shared.http.refusal import Refusal

TEXTS = st.text('a"\\{[:,', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)


def objects_in(value):
    if isinstance(value, dict):
        return 1 + sum(2 + objects_in(inner) for inner in value.values())
    return 1 + sum(map(objects_in, value)) if isinstance(value, list) else int(isinstance(value, str))


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(VALUES, st.integers(1, 9))
def test_only_what_is_outside_of_strings_counts_wherever_the_body_is_cut(value, step):
    body = json.dumps([value]).encode()

    async def parts():
        yield body

    def read(limit):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(bodies, "MAX_OBJECTS", limit)
            patch.setattr(bodies, "_STEP_BYTES", step)
            return asyncio.run(bodies.BodyReader().read(parts(), "", lambda part: None))

    assert read(objects_in([value])) == body
    with pytest.raises(Refusal, match="objects, lists, fields and strings"):
        read(objects_in([value]) - 1)
