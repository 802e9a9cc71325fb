import pytest


@pytest.fixture
def engine(running, saboteur):
    """The module's `running` engine, once it is healthy, with no fault planned and an empty log."""
    saboteur.plan()
    running.wait_until(lambda: running.http("/health")[0] == 200)
    running.log.write_text("")
    return running
