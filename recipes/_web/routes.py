"""The routes. Each is one call of Chats."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Query, params

from _state_persistence.errors import LOG

from .._chats.chat_errors import OUR_FAULT, ChatError, no_such_chat
from .bodies import DecisionsBody, MessageBody
from .responses import AnyTextResponse, view_response
from .web_chats import WebChats

Dependency = Callable[..., Any]
_IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key")]
_Accept = Annotated[str, Header()]


def add_routes(
    app: FastAPI, chats: WebChats, user: Dependency | None, approvers: Sequence[params.Depends]
) -> None:
    """Add the service's routes. `user` names the person who is logged in."""
    owner = _nobody if user is None else _checked(user)
    owner_of_a_decision = _named_in_the_query if user and approvers else owner
    _add_sessions(app, chats, owner)
    _add_decisions(app, chats, owner_of_a_decision, approvers)
    _add_turns(app, chats, owner)
    if user:
        _add_lists(app, chats, owner, approvers)


def _add_sessions(app: FastAPI, chats: WebChats, owner: Dependency) -> None:
    @app.post("/sessions", status_code=201)
    async def create_session(name: Annotated[Any, Depends(owner)]) -> Any:
        return {"id": await chats.create(name)}

    @app.post("/sessions/{id}/messages")
    async def take_turn(
        id: str,
        name: Annotated[Any, Depends(owner)],
        body: MessageBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await chats.respond(id, name, body.as_request(key), accept)

    @app.get("/sessions/{id}")
    async def read_session(id: str, name: Annotated[Any, Depends(owner)]) -> Any:
        view = await chats.view(id, user=name)
        if view is None:
            raise no_such_chat()
        return view_response(view)

    @app.delete("/sessions/{id}", status_code=204)
    async def delete_session(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.delete_as_the_person(id, name)


def _add_decisions(
    app: FastAPI, chats: WebChats, owner: Dependency, approvers: Sequence[params.Depends]
) -> None:
    @app.post("/sessions/{id}/decisions", dependencies=approvers)
    async def decide(
        id: str,
        name: Annotated[Any, Depends(owner)],
        body: DecisionsBody,
        key: _IdempotencyKey = None,
        accept: _Accept = "",
    ) -> Any:
        return await chats.respond(id, name, body.as_request(key), accept)


def _add_turns(app: FastAPI, chats: WebChats, owner: Dependency) -> None:
    @app.post("/sessions/{id}/stop", status_code=204)
    async def stop(id: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.stop(id, user=name)

    @app.post("/sessions/{id}/turns/{turn}/retry")
    async def retry(
        id: str, turn: str, name: Annotated[Any, Depends(owner)], accept: _Accept = ""
    ) -> Any:
        return await chats.respond(id, name, turn, accept)

    @app.delete("/sessions/{id}/turns/{turn}", status_code=204)
    async def dismiss(id: str, turn: str, name: Annotated[Any, Depends(owner)]) -> None:
        await chats.dismiss(id, turn, user=name)


def _add_lists(
    app: FastAPI, chats: WebChats, owner: Dependency, approvers: Sequence[params.Depends]
) -> None:
    @app.get("/sessions")
    async def list_sessions(name: Annotated[Any, Depends(owner)]) -> Any:
        listed = await chats.list(name, limit=2**31 - 1)
        return AnyTextResponse({"sessions": [chat.id for chat in listed]})

    if approvers:

        @app.get("/pending", dependencies=approvers)
        async def list_pending() -> Any:
            return AnyTextResponse({"sessions": await chats.pending()})


# ---- Whose session it is ----


async def _nobody() -> None:
    return None


def _checked(user: Dependency) -> Dependency:
    async def owner(name: Annotated[Any, Depends(user)]) -> str:
        if not (isinstance(name, str) and name):  # All people without a name would share chats.
            LOG.error("The user dependency must return a name as a string that is not empty.")
            raise ChatError(500, OUR_FAULT, "The login gave no user's name.")
        return name

    return owner


async def _named_in_the_query(user: Annotated[str, Query(min_length=1)]) -> str:
    return user
