import gzip
import json

import pytest

from hotseat_operator.gateway.batches import input_file
from hotseat_operator.gateway.batches.input_file import InputFile

URL = "/v1/completions"
BODIES = [{"model": "a", "prompt": "naïve\u2028日本\x85🙂\0"}, {"model": "b", "prompt": "two\r\nlines"}]
LINES = [
    json.dumps({"custom_id": f"é{index}", "method": "POST", "url": URL, "body": body}, ensure_ascii=False)
    for index, body in enumerate(BODIES)
]
CLEAN = "\n".join(LINES) + "\n"


def read(content, chunk=2**20):
    file, requests = InputFile(URL), []
    for start in range(0, len(content) + chunk, chunk):
        requests += file.read(content[start : start + chunk])
        if file.abandoned or start >= len(content):
            break
    return requests, file.faults


def line(**fields):
    return json.dumps({"custom_id": "x", "body": {"model": "a"}} | fields).encode()


@pytest.mark.parametrize("chunk", [5, 2**20])
@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.rstrip("\n").encode(), id="no last line break"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(CLEAN.replace("\n", "\r").encode(), id="carriage returns"),
        pytest.param(("\n  " + CLEAN.replace("\n", " \t\n\n")).encode(), id="blank lines and indents"),
        pytest.param(b"".join(f"{each}\n".encode("utf-8-sig") for each in LINES), id="joined files"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_requests(content, chunk):
    requests, faults = read(content, chunk)
    assert faults == []
    assert [(json.loads(each.custom_id), each.model, json.loads(each.body)) for each in requests] == [
        ("é0", "a", BODIES[0]),
        ("é1", "b", BODIES[1]),
    ]


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (line()[:-1], "invalid_json_line", "truncated"),
        (line() + b",", "invalid_json_line", "trailing"),
        (b"{'custom_id': 'x'}", "invalid_json_line", "malformed"),
        (line().replace(b"x", b"\xe9"), "invalid_encoding", "UTF-8"),
        (line(body={"prompt": "🙂 \ud83d"}), "invalid_encoding", "\\ud83d is only half"),
        (line(custom_id=None), "missing_required_parameter", "custom_id"),
        (line(custom_id=["x"]), "invalid_request", "custom_id"),
        (line(custom_id="x" * 2000), "invalid_request", "longer than"),
        (line(custom_id="é0"), "duplicate_custom_id", "also that of line 1"),
        (line(method="GET"), "invalid_method", "POST"),
        (line(url="/v1/embeddings"), "url_mismatch", URL),
        (line(body=None), "missing_required_parameter", "body"),
        (line(body="{}"), "invalid_request", "JSON object"),
        (line(body={"model": 7}), "invalid_request", "model"),
        (b'{"body": ' + b"[" * 100000, "invalid_json_line", "recursion"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_by_its_number_in_an_editor(bad, code, words):
    _, (fault,) = read(f"{LINES[0]}\r\n\r\n".encode() + bad + f"\r\n{LINES[1]}".encode())
    assert (fault.line, fault.code) == (3, code)
    assert fault.message.startswith("line 3: ")
    assert words in fault.message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (json.dumps([json.loads(each) for each in LINES], indent=2).encode(), "not JSONL"),
        (json.dumps(json.loads(LINES[0]), indent=2).encode(), "not JSONL"),
        (b"\r\n \n", "no request"),
        (CLEAN.encode("utf-16")[:-1], "UTF-8"),
        (gzip.compress(b"{}", mtime=0), "uncompressed"),
    ],
)
def test_a_file_of_another_kind_gets_one_message(content, words):
    _, (fault,) = read(content)
    assert words in fault.message


def test_a_line_may_have_a_number_for_its_id_and_leave_out_its_route():
    (request,), faults = read(line(custom_id=0, body={"model": "a", "stream": True, "stream_options": {}}))
    assert (faults, request.custom_id) == ([], "0")
    assert json.loads(request.body) == {"model": "a", "stream": False, "stream_options": None}


def test_reading_stops_at_its_limits(monkeypatch):
    assert len(read(b"?\n" * 1000)[1]) == input_file.MAX_FAULTS
    monkeypatch.setattr(input_file, "MAX_LINES", 2)
    monkeypatch.setattr(input_file, "MAX_BODY_BYTES", 100)
    _, (fault,) = read(b"\n".join(line(custom_id=index) for index in range(5)))
    assert (fault.code, fault.line) == ("too_many_tasks", 3)
    for chunk in (10, 2**20):
        _, (fault,) = read(line() + b"\n" + line(custom_id="y" * 200) + b"\n", chunk)
        assert (fault.code, fault.line) == ("request_too_large", 2)
