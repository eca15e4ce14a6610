"""A turn with an Idempotency-Key is stored at most once."""

import pytest
from loopback import completion, recall
from workers import DEAF, execute, held_turn, overtakable_turn


def test_a_repeat_gets_the_first_reply_on_any_worker_with_no_model_call(database, launch, server):
    one, two = launch(database, 2)
    chat, other, key = one.new(), one.new(), "'; --" + "k" * 250
    server.answer = lambda request: completion(f"Reply {len(server.requests)} \0 世界")
    first = one.say(chat, "refund A1", key)
    assert one.say(chat, "Thanks.").status_code == 200
    assert two.say(chat, "refund A1", key).json() == first.json() == {"reply": "Reply 1 \0 世界"}
    assert len(server.requests) == 2 and two.said(chat) == ["refund A1", "Thanks."]

    assert two.say(other, "refund B2", key).status_code == 200  # Keys are a session's own.
    assert two.delete(chat).status_code == 204
    assert two.say(chat, "refund A1", key).status_code == 404
    assert execute(database, "SELECT count(*) FROM agent_replies") == [(1,)]


@pytest.mark.parametrize("slow", [completion("Too late."), (400, {})], ids=["answers", "fails"])
def test_the_slower_of_two_racing_tries_gets_the_stored_reply(database, launch, server, slow):
    one, two = launch(database, 2, DEAF)
    hold = server.hold
    server.hold = lambda request: hold(request) and slow
    turn = overtakable_turn(database, server, one, chat := one.new(), key="k")
    assert two.say(chat, "held", "k").json() == {"reply": "No idea."}
    server.release.set()
    assert turn.result().json() == {"reply": "No idea."} and one.said(chat) == ["held"]


def test_a_key_with_other_content_or_of_a_wrong_length_is_refused(database, launch, server):
    worker, slow = launch(database, 2, DEAF)
    turn = overtakable_turn(database, server, slow, chat := worker.new(), key="k")
    assert worker.say(chat, "refund A1", "k").status_code == 200
    server.release.set()
    for answer, cause in [
        (turn.result(), "other content"),
        (worker.say(chat, "refund B2", "k"), "other content"),
        (worker.say(chat, "Hi", "k" * 256), "1 to 255 characters"),
        (worker.say(chat, "Hi", ""), "1 to 255 characters"),
    ]:
        assert answer.status_code == 422 and cause in answer.json()["detail"]
    assert worker.said(chat) == ["refund A1"]


def test_a_failed_or_beaten_turn_does_not_use_up_its_key(database, launch, server):
    worker, slow = launch(database, 2, DEAF)
    server.answer = lambda request: (400, {})
    assert worker.say(chat := worker.new(), "held", "k").status_code == 502
    turn = overtakable_turn(database, server, slow, chat, key="k")
    assert worker.say(chat, "winner").status_code == 200
    server.release.set()
    assert turn.result().status_code == 409
    server.answer = recall
    assert worker.say(chat, "held", "k").status_code == 200
    assert worker.said(chat) == ["winner", "held"]


def test_a_turn_whose_key_cannot_be_stored_is_not_stored_either(database, launch, server):
    [worker] = launch(database)
    turn = held_turn(server, worker, worker.new(), key="k")
    execute(database, "DROP TABLE agent_replies")
    server.release.set()
    assert turn.result().status_code >= 500
    assert execute(database, "SELECT revision FROM agent_sessions") == [(0,)]
