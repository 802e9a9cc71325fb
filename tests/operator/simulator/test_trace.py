import pytest

from hotseat_operator.simulator.trace import Request, Unusable, read_trace

HEADER = "time,model,prompt_tokens,output_tokens\n"
PLAIN = HEADER + "0,a,1200,7\n1.5,b,30,9\n"


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        f"```csv\n{PLAIN}```\n".encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        b"Export\n\nTime;Model;Prompt Tokens;Output Tokens;\n0;a;1.200;7;\n;;;;\n1,5; b ;30;9,0;\n",
        b'model,id,output_tokens,input_tokens,time\nb,2,9,30,1700000001.5\na,1,7,"1,200",1700000000\n',
        f"{HEADER}2025-01-31T23:59:59Z,a,1200,7\n{HEADER}2025-02-01T01:00:00.5+01:00,b,30,9".encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(data):
    assert read_trace(data) == [Request(0, "a", 1200, 7), Request(1.5, "b", 30, 9)]


def test_times_in_nanoseconds_lose_nothing():
    data = f"{HEADER}1700000000000000001,a,1,1\n1700000000000001001,a,1,1".encode()
    assert read_trace(data, "ns")[1].time == 1e-6


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        (HEADER, "no request"),
        ("0,a,1,1\n", "no header"),
        ("time,model,prompt_tokens\n0,a,1\n", "line 1: the header has no output_tokens"),
        (PLAIN + "2,,1,1\n", "line 4: '2,,1,1' has no model"),
        (PLAIN + "2,5,a,1,1\n", "line 4: '2,5,a,1,1' has more cells"),
        (PLAIN + "nan,a,1,1\n", "line 4: time is 'nan'. Write seconds"),
        (PLAIN + '"1,234",a,1,1\n', "could be 1.234 or 1234"),
        (PLAIN + "01/02/2024 10:00,a,1,1\n", "line 4: time is '01/02/2024 10:00'"),
        (PLAIN + "2024-02-01 10:00,a,1,1\n", "in one way"),
        (PLAIN + "1700000000000,a,1,1\n", "--time-unit"),
        (PLAIN + "1700000000,a,1,1\n", "lines 2 and 4 are 19,676 days apart"),
        (PLAIN + "2,a\0,1,1\n", "control character"),
        (PLAIN + "2,a,-1,1\n", "line 4: prompt_tokens is '-1'"),
        (PLAIN + "2,a,1,2.5\n", "output_tokens is '2.5'"),
        (PLAIN + "2,a,1,2.000\n", "could be 2 or 2000"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line_and_a_fix(text, words):
    with pytest.raises(Unusable) as refusal:
        read_trace(text.encode())
    assert words in str(refusal.value)
