from hotseat_engine.core.pulse import BEAT_SECONDS, Pulse
from hotseat_engine.front.watchdog import time_allowed
from hotseat_engine.options import STEP_TIMEOUT
from tests.engine.tiny import tiny_setup


def test_the_deadline_fits_the_step_and_by_default_catches_a_decode_within_30_seconds(tmp_path):
    setup = tiny_setup(tmp_path)

    def seconds(doing, prefill=0, last_step=0.7):
        return time_allowed(Pulse(1, doing, [1], prefill), setup, STEP_TIMEOUT, last_step)

    assert seconds("stepping") + 2 * BEAT_SECONDS < 30
    assert (
        seconds("stepping")
        < seconds("stepping", 1)
        < seconds("stepping", setup.max_batch_tokens)
        < seconds("loading")
    )
    assert seconds("stepping", last_step=15) >= 60
