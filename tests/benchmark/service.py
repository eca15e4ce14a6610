"""One worker of the web service under load, with a model on loopback that takes one second."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from http.client import HTTPConnection
from statistics import median

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import Swarm
from loopback import ModelServer, completion
from workers import POSTGRES, Process, Worker, new_postgres

from state_persistence import build_agent, choose_model

MODEL_SECONDS = 1
model = cache(choose_model)


def lone():
    return build_agent(model())


def swarm():
    members = [AssistantAgent(a, model(), handoffs=[b, "user"]) for a, b in ("ab", "ba")]
    return Swarm(members, max_turns=1)


class SlowModel(ModelServer):
    def __init__(self):
        super().__init__()
        self.starts, self.answer = [], self.after_a_while

    def after_a_while(self, request):
        self.starts.append(time.perf_counter())
        time.sleep(MODEL_SECONDS)
        return completion("Fine.")


@contextmanager
def workers(count, build, url, server):
    command = ["-m", "recipes.web_service", "--build", build, "--port", 0]
    env = {"DATABASE_URL": url, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "not-needed"}
    processes = [Process(*command, **env) for _ in range(count)]
    try:
        yield [Worker(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.folder.cleanup()


def say(worker, chat, with_a_key=False):
    """With the lightest client, since it shares the machine with the worker."""
    headers = {"Content-Type": "application/json"}
    if with_a_key:
        headers["Idempotency-Key"] = os.urandom(16).hex()
    with closing(HTTPConnection("127.0.0.1", worker.base_url.port)) as connection:
        connection.request("POST", f"{chat}/messages", json.dumps({"content": "Hi."}), headers)
        answer = json.load(connection.getresponse())
    assert answer == {"reply": "Fine."}, answer


def seconds(turns):
    with ThreadPoolExecutor(len(turns)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda turn: say(*turn), turns))
        return time.perf_counter() - start


def measure(build, url, with_a_key, server, sessions=100, rounds=5):
    """Medians: one session's seconds, all sessions' seconds, and the wait between two turns."""
    with workers(2, build, url, server) as (one, two):
        turns = [(one, one.new(), with_a_key) for _ in range(sessions)]
        rivals = [turns[0], (two, *turns[0][1:])]
        seconds(rivals)  # Each worker's first turn makes its model client.
        samples = []
        for _ in range(rounds):
            alone, together = seconds(turns[:1]), seconds(turns)
            seconds(rivals)
            # From the first turn's reply to the second turn's request, so with a save and a load.
            samples.append((alone, together, server.starts[-1] - server.starts[-2] - MODEL_SECONDS))
    return [median(column) for column in zip(*samples, strict=True)]


def rows(folder, **options):
    def on(database, url):
        for name, build, with_a_key in [
            ("Agent", "service:lone", False),
            ("Agent, with keys", "service:lone", True),
            ("Swarm of two", "service:swarm", False),
        ]:
            alone, together, wait = measure(build, url, with_a_key, server, **options)
            figures = (alone, together, together / alone, wait)
            yield [f"{name}, {database}", *(f"{figure:.2f}" for figure in figures)]

    with SlowModel() as server, new_postgres() if POSTGRES else nullcontext() as url:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            if url:
                yield from on("PostgreSQL", url)
            yield from on("SQLite", f"sqlite:///{folder}/sessions.db")
        finally:
            server.shutdown()
