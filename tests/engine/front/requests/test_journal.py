from hotseat_engine.front.requests.journal import Journal, Unread
from hotseat_engine.ipc.messages import Generate, SamplingParams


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
