"""The two scenes, on the stand-in and through the real client."""

from support import call, run


def test_the_recipe_resumes_a_group_chat_and_a_swarm_with_no_key():
    done = call("recipes.resume_team")
    notice, *scenes = done.stdout.split("\n--- ")
    speakers = [[line.split(":")[0] for line in s.strip().splitlines()[1:]] for s in scenes]

    assert (done.returncode, done.stderr) == (0, "") and "stand-in" in notice
    assert speakers[:2] == [["user", "writer", "critic"], ["editor", "writer"]]
    assert "Transferred to user" in scenes[2]
    assert "vermilion. I have ordered a scarf." in scenes[3]


def test_the_recipe_hands_off_through_the_real_client(server):
    def answer(request):
        message = {"role": "assistant", "content": "Fine."}
        if request.get("tools") and len(request["messages"]) == 2:
            function = {"name": "transfer_to_user", "arguments": "{}"}
            message["tool_calls"] = [{"id": "c1", "type": "function", "function": function}]
        reason = "tool_calls" if "tool_calls" in message else "stop"
        return 200, {"model": "m", "choices": [{"finish_reason": reason, "message": message}]}

    server.answer = answer
    done = call("recipes.resume_team", OPENAI_BASE_URL=server.url)
    assert (done.returncode, done.stderr) == (0, "")
    assert server.requests[-1]["reasoning_effort"] == "none"
    roles = [message["role"] for message in server.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "user"]


def test_a_model_error_in_the_recipe_is_one_line_without_the_key(server):
    server.answer = lambda request: (401, {"error": {"message": "Bad key sk-123"}})
    done = run("-m", "recipes.resume_team", OPENAI_BASE_URL=server.url, OPENAI_API_KEY="sk-123")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "Bad key" in line
    assert "sk-123" not in line and "Traceback" not in line
