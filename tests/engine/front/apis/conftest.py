import pytest

from tests.engine.front.apis.scripted_model import served
from tests.engine.front.chat.agent import template
from tests.engine.front.http.scripted import prepared_model


@pytest.fixture(scope="package")
def prepared(tiny_model):
    with prepared_model(tiny_model, f"--chat-template={template('hermes-style')}") as prepared:
        yield prepared


@pytest.fixture
async def model(prepared, tmp_path):
    async with served(prepared, tmp_path) as model:
        yield model
