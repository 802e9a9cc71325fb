import pytest

from hotseat_shared.http.cors import parse_origin


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("*", "*"),
        (" HTTPS://Chat.Example.com/ ", "https://chat.example.com"),
        ("https://a.example:443", "https://a.example"),
        ("http://localhost:443/", "http://localhost:443"),
        ("http://[::1]:80", "http://[::1]"),
        ("chrome-extension://abc", "chrome-extension://abc"),
    ],
)
def test_an_origin_is_spelt_as_a_browser_sends_it(typed, sent):
    assert parse_origin(typed) == sent


@pytest.mark.parametrize(
    "typed", ["", "localhost:3000", "https://a/chat", "https://*.a", "http://a,http://b"]
)
def test_an_origin_that_would_never_match_is_refused(typed):
    with pytest.raises(ValueError, match="is not an origin; write one like"):
        parse_origin(typed)
