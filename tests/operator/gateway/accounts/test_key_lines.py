"""Lines of keys as people type them, and the accounts that they make."""

import hashlib

import pytest

from hotseat_operator.gateway.accounts.key_lines import Key, RateLimits, digest_of
from hotseat_operator.gateway.keys import ANONYMOUS, EVERYWHERE, Callers, FolderKeys
from tests.operator.gateway.test_keys import keyed

WHOLE = Key(digest_of(b"k"), frozenset("ab"), "ann", RateLimits(60, 100_000, 4))


def caller(keys, token):
    return Callers(keys).presenting({"Authorization": f"Bearer {token}"})


@pytest.mark.parametrize(
    "line",
    [
        "k name=ann namespaces=a,b rpm=60 tpm=100000 concurrency=4",
        "k\tconcurrency=4  tpm=100,000\trpm=60 namespaces=a, b name=ann",
        "k name='ann' namespaces=\"a,b\" rpm= 60 tpm=100_000 concurrency=4 # Ann's laptop",
        "k\xa0name=ann namespaces=a,b\xa0rpm=60 tpm=100000 concurrency=4",
    ],
)
def test_settings_come_in_any_order_and_with_any_blanks(line):
    assert Key.parse(line.encode()) == WHOLE


@pytest.mark.parametrize("line", [b"k", b"an old phrase", b"c2VjcmV0==", b"name=x", b"k rpm 60", b"k,rpm=5"])
def test_a_line_that_was_a_key_as_a_whole_still_is(line):
    assert Key.parse(line) == Key(digest_of(line))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("rpm=0", "rpm= that is not a whole number"),
        ("rpm=-1", "rpm= that is not"),
        ("tpm=1.5", "tpm= that is not"),
        ("tpm=100k", "tpm= that is not"),
        ("tpm=1,5", "tpm= that is not"),
        ("rpm=5,tpm=5", "rpm= that is not"),
        ("concurrency=", "not like those in"),
        ("rpm=1 rpm=2", "rpm= twice"),
        ("rmp=5", "not like those in"),
        ("name=Team A", "not like those in"),
        ("name= rpm=5", "not like those in"),
        ("name=a # rpm=5", "not like those in"),
        ("name=a,rpm=5", "parted by blanks"),
        ("name=a, rpm=5", "parted by blanks"),
        ('name=""', "printable characters"),
        ("name=a\x00", "printable characters"),
        ("name=" + "a" * 129, "printable characters"),
    ],
)
def test_a_doubtful_setting_is_refused_by_name_and_without_the_key(settings, cause):
    with pytest.raises(ValueError, match=cause) as error:
        Key.parse(f"sesame {settings}".encode())
    assert "sesame" not in str(error.value)


def test_a_line_whose_key_was_forgotten_does_not_make_a_key_of_its_name():
    with pytest.raises(ValueError, match="begins with a setting"):
        Key.parse(b"name=ann rpm=5")


@pytest.mark.parametrize(
    ("written", "name"),
    [('"Team A"', "Team A"), ("Jose\u0301", "Jos\xe9"), ("=1+1", "=1+1"), ("a@b.c", "a@b.c")],
)
def test_a_name_is_any_printable_text(written, name):
    assert Key.parse(f"k name={written}".encode()).name == name


def test_a_key_without_a_name_has_one_that_no_release_or_limit_changes():
    name = caller(keyed(b"sesame"), "sesame").name
    assert name == caller(keyed(b"other", b"sesame rpm=1"), "sesame").name == "key-05829f107333"
    assert name.removeprefix("key-") not in hashlib.sha256(b"sesame").hexdigest()


def test_keys_with_one_name_share_the_lowest_limits_and_each_keeps_its_reach():
    keys = keyed(b"old name=a rpm=5 tpm=9 namespaces=red", b"new name=a rpm=7 namespaces=blue", b"b name=b")
    old, new = caller(keys, "old"), caller(keys, "new")
    assert (old.rates, old.reach, new.rates, new.reach) == (
        RateLimits(5, 9),
        {"red"},
        RateLimits(5, 9),
        {"blue"},
    )
    assert Callers(keys).named("a").reach == {"red", "blue"}
    assert (old.limited, Callers(keys).named("b").limited) == (True, False)


def test_a_name_outlives_a_rotation_and_ends_with_its_last_key(tmp_path):
    callers, found = Callers(FolderKeys(tmp_path)), []
    for lines in ("old name=a", "old name=a\r\nnew name=a", "\ufeffnew name=a", "new name=b"):
        (tmp_path / "keys").write_text(lines)
        found.append(callers.named("a") is not None)
    assert found == [True, True, True, False]


def test_a_key_with_two_names_is_refused_and_its_lines_are_told(tmp_path, caplog):
    (tmp_path / "keys").write_text("sesame name=a\nother\nsesame name=b\nother name=c")
    keys = FolderKeys(tmp_path)
    assert (caller(keys, "sesame"), caller(keys, "other").name) == (None, "c")
    assert [f"line {n} of keys" in caplog.text for n in (1, 2, 3)] == [True, False, True]


def test_a_secret_that_was_saved_as_utf_16_has_the_same_keys(tmp_path):
    (tmp_path / "keys").write_text("k name=ann\r\n", "utf-16")
    assert caller(FolderKeys(tmp_path), "k").name == "ann"


def test_either_header_carries_a_key():
    callers = Callers(keyed(b"k name=a"))
    sent = [{"x-api-key": "k"}, {"x-api-key": "k", "Authorization": "Bearer no"}, {"x-api-key": "no"}, {}]
    assert [bool(callers.presenting(headers)) for headers in sent] == [True, True, False, False]


def test_a_server_without_keys_has_one_owner():
    callers = Callers(None)
    assert callers.presenting({"x-api-key": "any"}) == callers.named("anonymous") == ANONYMOUS
    assert (callers.named("a"), ANONYMOUS.reach, ANONYMOUS.limited) == (None, EVERYWHERE, False)
