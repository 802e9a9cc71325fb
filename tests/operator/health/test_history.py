from datetime import UTC, datetime, timedelta

from hotseat_operator.api.gpu_health import RELEASED, WAS_RESET, Health, HealthSettings
from hotseat_operator.health import history
from hotseat_operator.health.finding import RESET_REQUIRED, Finding, Severity
from hotseat_operator.health.history import History, Moment

SETTINGS = HealthSettings()
POWER = Finding(Severity.SOFT, "SensorError", "power")
LOST = Finding(Severity.HARD, "Lost", "lost")
ASKS_FOR_RESET = Finding(Severity.HARD, RESET_REQUIRED, "reset")
FAN = Finding(Severity.WARNING, "MinorSensorError", "fan")
JOINING = Finding(Severity.STARTING, "FabricNotJoined", "in progress")
ECC = Finding(Severity.SOFT, "UncorrectedECC", "ecc")
HOUR = 3600


class Gpu:
    def __init__(self):
        self.history, self.clock, self.boot = History(Health()), 0, "first"

    @property
    def now(self):
        return Moment(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=self.clock), self.clock, self.boot)

    @property
    def fault(self):
        return self.history.health.fault

    def probe(self, *found, times=1, after=5):
        for _ in range(times):
            self.clock += after
            self.history = history.apply_probe(self.history, list(found), self.now, SETTINGS)
        return self.fault

    def miss(self, times=1):
        for _ in range(times):
            self.history = history.apply_silent_probe(self.history, "hung", SETTINGS)

    def rest(self):
        """Reads well for far longer than the clean period."""
        return self.probe(times=2, after=HOUR)

    def restart_agent(self):
        self.history = History(Health.model_validate(self.history.health.dump()))

    def say(self, **words):
        names = {"released": RELEASED, "was_reset": WAS_RESET}
        self.history = history.apply_release(
            self.history, {names[word]: value for word, value in words.items()}
        )


def test_a_sensor_must_fail_three_times_in_a_row_and_a_hard_fault_once():
    gpu = Gpu()
    assert not any(
        [gpu.probe(POWER, times=2), gpu.probe(), gpu.probe(POWER, times=2), gpu.probe(FAN, times=9)]
    )
    assert gpu.probe(POWER, times=3).message == "power"
    assert Gpu().probe(LOST).awaits_reset


def test_probes_that_say_nothing_neither_cordon_nor_clear():
    gpu = Gpu()
    gpu.miss(2)
    assert gpu.history.health == Health()
    gpu.miss(100)
    assert (gpu.fault, gpu.history.health.unobserved) == (None, "hung")
    gpu.probe(POWER, times=3)
    gpu.probe()
    gpu.miss()
    assert gpu.probe(after=HOUR)
    assert (gpu.probe(after=300), gpu.history.health.unobserved) == (None, None)


def test_it_returns_after_a_clean_period_that_any_fault_begins_again():
    gpu = Gpu()
    gpu.probe(POWER, times=3)
    assert not gpu.probe(times=60).showing
    assert gpu.probe(POWER).showing
    assert gpu.probe(FAN, times=60)
    assert gpu.probe() is None
    assert gpu.history.health.warning == "fan"
    gpu.rest()
    assert (gpu.history.health.warning, gpu.history.health.faults) == (None, 1)


def test_a_hard_fault_stays_until_a_reboot_through_restarts_and_a_plain_uncordon():
    gpu = Gpu()
    gpu.probe(LOST)
    gpu.probe(POWER)
    gpu.restart_agent()
    gpu.say(released="1")
    assert gpu.rest().reason == "Lost"
    gpu.boot = "second"
    assert not gpu.probe().awaits_reset
    assert gpu.rest() is None


def test_a_fault_that_outlasts_a_reboot_needs_another():
    gpu = Gpu()
    gpu.probe(LOST)
    gpu.boot = "second"
    gpu.probe(LOST)
    assert gpu.rest().awaits_reset


def test_a_reset_is_known_from_the_driver_or_from_a_person():
    gpu = Gpu()
    gpu.history = history.apply_findings(gpu.history, [LOST], gpu.now, SETTINGS)
    assert gpu.rest()
    gpu.probe(ASKS_FOR_RESET)
    assert gpu.probe(POWER).awaits_reset
    assert gpu.rest() is None

    gpu = Gpu()
    gpu.say(was_reset="before the fault")
    gpu.probe(LOST)
    gpu.say(was_reset="before the fault")
    assert gpu.rest()
    gpu.say(was_reset="while it still shows")
    gpu.probe(LOST)
    assert gpu.rest()
    gpu.say(was_reset="after it")
    assert gpu.probe() is None


def test_the_second_relapse_waits_for_a_person():
    gpu = Gpu()
    for returns in (True, True, False):
        gpu.probe(POWER, times=3)
        gpu.restart_agent()
        assert (gpu.rest() is None) == returns
    gpu.boot = "second"
    assert gpu.rest().awaits_person
    gpu.say(released="1")
    assert (gpu.probe(), gpu.history.health.faults) == (None, 3)


def test_faults_that_are_days_apart_are_no_relapses():
    gpu = Gpu()
    for _ in range(4):
        gpu.probe(after=25 * HOUR)
        assert gpu.probe(POWER, times=3)
        assert gpu.rest() is None


def test_a_fabric_that_joins_after_each_boot_is_never_a_fault_and_costs_no_clean_period():
    gpu = Gpu()
    for boot in range(4):
        gpu.boot = str(boot)
        assert gpu.probe(JOINING, times=50) is None
        assert gpu.history.health.unconfirmed.reason == "FabricNotJoined"
        gpu.probe()
        assert gpu.history.health == Health()


def test_a_fabric_that_never_joins_is_a_fault_until_it_has_read_well():
    gpu = Gpu()
    assert gpu.probe(JOINING, times=60) is None
    assert gpu.probe(JOINING, times=3).reason == "FabricNotJoined"
    assert gpu.history.health.unconfirmed is None
    gpu.restart_agent()
    assert gpu.probe(JOINING, times=60).showing
    assert not gpu.probe().showing
    assert (gpu.rest(), gpu.history.health.faults) == (None, 1)


def test_the_wait_for_the_fabric_is_no_part_of_another_faults_clean_period():
    gpu = Gpu()
    gpu.probe(LOST)
    gpu.boot = "second"
    assert gpu.probe(JOINING, times=50).reason == "Lost"
    assert gpu.probe(times=60)
    assert gpu.probe() is None


def test_uncorrected_errors_keep_replicas_away_at_once_and_a_sensors_glitch_does_not():
    gpu = Gpu()
    gpu.probe(POWER)
    assert gpu.history.health.unconfirmed is None
    gpu.probe()
    assert (gpu.probe(ECC), gpu.history.health.unconfirmed.message) == (None, "ecc")
    assert gpu.probe(ECC, times=2).reason == "UncorrectedECC"
    assert gpu.rest() is None, "a reset clears the count, so nobody has to report it"
