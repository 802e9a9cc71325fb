import pytest


@pytest.fixture
def engine(running, saboteur):
    """The module's engine: sound, and with nothing in its log."""
    saboteur.plan()
    running.wait_until(lambda: running.http("/health")[0] == 200)
    running.log.write_text("")
    return running
