import asyncio

from hotseat_operator.local.model_log import MOST_LINES, ModelLog


async def test_a_follower_gets_each_line_once_and_ends_with_the_log():
    log = ModelLog()
    log.write("a", "one\ntwo")
    reader = log.read(follow=True)
    assert await anext(reader) == "[a] one\n[a] two\n"
    waiting = asyncio.ensure_future(anext(reader))
    await asyncio.sleep(0)
    log.write("b", "three")
    log.close()
    assert (await waiting, [each async for each in reader]) == ("[b] three\n", [])


async def test_only_the_latest_lines_are_kept_and_the_reader_is_told():
    log = ModelLog()
    for number in range(MOST_LINES + 3):
        log.write("a", str(number))
    (text,) = [each async for each in log.read(follow=False)]
    kept = [f"[a] {number}" for number in range(3, MOST_LINES + 3)]
    assert text.splitlines() == ["[hotseat] 3 earlier lines are no longer kept", *kept]
