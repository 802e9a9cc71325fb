import pytest

from tests.engine.front.chat.agent import MARKERS, write_vocabulary_with


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    """A tokenizer that spells every marker with several tokens."""
    return write_vocabulary_with(tmp_path_factory.mktemp("plain"), [])


@pytest.fixture(scope="package")
def marked(tmp_path_factory):
    """A tokenizer that has every marker as a special token."""
    return write_vocabulary_with(tmp_path_factory.mktemp("marked"), MARKERS)
