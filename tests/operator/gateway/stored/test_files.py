import asyncio
import hashlib
import random
import time
import tracemalloc

import aiohttp
import openai
import pytest
import sqlalchemy as sa

from hotseat_operator.gateway.stored import files as routes
from hotseat_operator.store import files, tables
from hotseat_operator.store.database import Database
from hotseat_operator.store.retention import sweep
from tests.operator.gateway.fleet import running
from tests.operator.gateway.stored.clients import KEYS, client

HEAD = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
TAIL = b'\r\n--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--x--\r\n'
FORM = {"Content-Type": "multipart/form-data; boundary=x", "Authorization": "Bearer bob"}


def chunks(connection):
    return connection.scalar(sa.select(sa.func.count()).select_from(tables.file_chunks))


@pytest.fixture
def sqlite(tmp_path):
    return Database.sqlite(tmp_path / "store")


async def posted(fleet, data, headers=FORM):
    async with aiohttp.request("POST", f"{fleet.url}/v1/files", data=data, headers=headers) as answer:
        return answer.status, await answer.json()


async def test_a_file_belongs_to_its_keys_name_and_comes_back_as_it_was_sent(database):
    content = random.Random(0).randbytes(2**21)
    async with running(lambda: KEYS, database=database) as fleet:
        ann, rotated, bob = client(fleet), client(fleet, "ann-new"), client(fleet, "bob")
        file = await ann.files.create(file=("<b>größe; 1.jsonl", content), purpose="batch")
        assert (file.filename, file.bytes, file.purpose) == ("<b>größe; 1.jsonl", len(content), "batch")
        assert await rotated.files.retrieve(file.id) == file
        assert (await rotated.files.content(file.id)).content == content
        assert (await bob.files.list()).data == []
        for call in (bob.files.retrieve, bob.files.content, bob.files.delete):
            with pytest.raises(openai.NotFoundError):
                await call(file.id)
        assert (await fleet.call("/v1/files/%00", "bob"))[0] == 404
        assert (await ann.files.delete(file.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await ann.files.retrieve(file.id)
        assert await database.run(chunks) == 0


async def test_pages_have_each_file_once_even_for_a_client_that_deletes_as_it_goes(database):
    async with running(database=database) as fleet:
        api = client(fleet)
        made = [(await api.files.create(file=b"{}", purpose="batch")).id for _ in range(5)]
        assert [file.id async for file in api.files.list(limit=2, order="asc")] == made
        assert (await api.files.list(purpose="batch_output")).data == []
        assert [(await api.files.delete(file.id)).id async for file in api.files.list(limit=2)] == made[::-1]


async def test_a_sweep_removes_expired_files_and_the_draft_of_a_dead_gateway(database):
    await files.Draft(database, "ann").write(bytes(2**21))
    async with running(database=database) as fleet:
        api, hour = client(fleet), {"anchor": "created_at", "seconds": 3600}
        brief = await api.files.create(file=b"{}", purpose="batch", expires_after=hour)
        kept = await api.files.create(file=b"{}", purpose="batch")
        assert (brief.expires_at - brief.created_at, kept.expires_at - kept.created_at) == (3600, 30 * 86400)
        await sweep(database, time.time() + 3601)
        assert (await api.files.list()).data == [kept]
        assert await database.run(chunks) == 1


async def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(sqlite, monkeypatch):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 2**21)

    async def endless():
        yield HEAD
        for _ in range(40):
            yield bytes(2**16)

    async with running(database=sqlite) as fleet:
        for data, status, cause in [
            (HEAD + TAIL, 400, "is empty"),
            (HEAD + bytes(2**21) + TAIL.replace(b"batch", b"fine-tune"), 400, "purpose must be batch"),
            (HEAD + b"{}\r\n" + HEAD + b"{}" + TAIL, 400, "several files"),
            (TAIL[2:], 400, "has no file"),
            (HEAD + b"{}", 400, "cut short"),
            (b"{}", 400, "malformed"),
            (endless(), 413, "is larger than"),
        ]:
            got, answer = await posted(fleet, data)
            assert (got, cause in answer["error"]["message"]) == (status, True), answer
        assert "curl -F" in (await posted(fleet, b"{}", {}))[1]["error"]["message"]
        assert await sqlite.run(chunks) == 0


async def test_a_large_file_passes_through_in_flat_memory(sqlite):
    piece, sent, got = random.Random(0).randbytes(2**20), hashlib.sha256(), hashlib.sha256()

    async def form():
        yield HEAD
        for _ in range(32):
            sent.update(piece)
            yield piece
        yield TAIL

    async with running(database=sqlite) as fleet:
        await sqlite.run(chunks)
        tracemalloc.start()
        try:
            _, file = await posted(fleet, form())
            async with aiohttp.request("GET", f"{fleet.url}/v1/files/{file['id']}/content") as answer:
                async for data in answer.content.iter_any():
                    got.update(data)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert got.digest() == sent.digest()
    assert peak < 12 * 2**20


async def test_a_download_whose_file_is_deleted_fails_and_is_not_just_short(sqlite):
    async with running(database=sqlite) as fleet:
        _, file = await posted(fleet, HEAD + bytes(2**24) + TAIL)
        async with aiohttp.request("GET", f"{fleet.url}/v1/files/{file['id']}/content") as answer:
            await client(fleet).files.delete(file["id"])
            with pytest.raises(aiohttp.ClientPayloadError):
                await asyncio.wait_for(answer.read(), 30)


async def test_without_a_store_the_routes_say_how_to_get_one():
    async with running() as fleet:
        for path in ("/v1/files", "/v1/responses/resp_1"):
            status, text, headers = await fleet.call(path)
            assert (status, headers["x-should-retry"]) == (501, "false")
            assert "store.databaseSecret" in text
        assert (await fleet.call("/v1/responses/compact", body={}))[0] == 404


async def test_models_are_served_while_the_database_is_down(tmp_path):
    async with running(database=Database.sqlite(tmp_path / "missing" / "store")) as fleet:
        fleet.apply("a/chat")
        assert await fleet.reaches("chat") == "a/chat"
        status, text, _ = await fleet.call("/v1/files")
        assert (status, "store_unavailable" in text) == (503, True)


async def test_a_web_page_can_write_to_the_store_only_from_an_allowed_origin(sqlite):
    form, page = {"Content-Type": FORM["Content-Type"]}, "https://chat.example"
    async with running(database=sqlite, origins=[page]) as fleet:
        for path in ("/v1/files", "/v1/batches", "/v1/responses"):
            headers = form | {"Origin": "https://other.example"}
            async with aiohttp.request(
                "POST", fleet.url + path, data=HEAD + b"{}" + TAIL, headers=headers
            ) as answer:
                assert (answer.status, "--allowed-origins" in await answer.text()) == (403, True)
        assert await sqlite.run(chunks) == 0
        # A desktop app may state an origin too. No page could send its key without a preflight.
        for headers in (form | {"Origin": page}, FORM | {"Origin": "app://notes"}):
            assert (await posted(fleet, HEAD + b"{}" + TAIL, headers))[0] == 200
