from hotseat_engine.contract import Demand, Problem, demand_of
from hotseat_engine.front.outputs.row_stream import pack_texts
from hotseat_engine.front.requests.journal import Journal, Unread
from hotseat_engine.ipc.messages import Generate, Pooled, SamplingParams, Standing
from tests.operator.sizes import without_kv


def test_a_shorter_context_ends_requests_sooner_and_refuses_those_that_are_past_it():
    journal, sent, unread = Journal(lambda: None), [], Unread()

    def open_with(prompt, limit):
        return journal.open(Generate(0, [1] * prompt, limit, frozenset(), SamplingParams()), [], unread)

    for prompt, limit in ((5, 10), (5, 100), (50, 100)):
        open_with(prompt, limit)
    journal.shorten(50)
    # These two were checked against the context as it was before.
    open_with(6, 100)
    open_with(60, 100)
    journal.connect(sent.append)
    assert [(len(request.tokens), request.limit) for request in sent] == [(5, 10), (5, 50), (6, 50)]
    assert [unread.take().code for _ in range(2)] == ["model_changed"] * 2


def rows_for(entry, count):
    return [Pooled(entry.request.request_id, count, bytes(4 * count), 0.0)]


def test_a_new_worker_goes_on_after_the_last_result_and_the_demand_is_the_tokens_left():
    journal, sent, sizes = Journal(lambda: None), [], without_kv(50)
    entry = journal.open_texts(pack_texts([[1] * 100, [2] * 20, [3] * 4]), Unread(), Standing())
    journal.record_pooled(rows_for(entry, 1))
    journal.connect(sent.append)
    assert [message.first for message in sent] == [1]
    assert demand_of(sizes, journal.entries.values(), load=False, waited=0) == Demand(1, prefill=24)
    journal.record_pooled(rows_for(entry, 2))
    assert not journal.entries


def test_a_poison_text_deep_in_a_step_is_named_after_four_deaths_and_its_neighbour_completes():
    journal, deaths = Journal(lambda: None), 0
    bulk, query = (journal.open_texts(pack_texts([[1]] * count), Unread(), Standing()) for count in (1000, 1))
    while bulk.request.request_id in journal.entries:
        isolated = bulk.done < bulk.continuation().isolate_until
        end = bulk.done + (1 if isolated else 256)
        if end > 700:
            ends = {0: end} if isolated else {0: end, 1: 1}
            assert (
                journal.blame(list(ends), Problem("WorkerDied", "SIGSEGV"), list(ends.values())) or isolated
            )
            deaths += 1
        else:
            journal.record_pooled(rows_for(bulk, end - bulk.done))
    *_, refusal = iter(bulk.unread.take, None)
    assert (deaths, refusal.code) == (4, "poison")
    assert str(refusal).startswith("input 700 ends the worker")
    assert list(journal.entries.values()) == [query]
