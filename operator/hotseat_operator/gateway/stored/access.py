"""Gives a route the gateway's database."""

from aiohttp import web

from hotseat_operator.store.database import Database
from hotseat_shared.http.refusal import Refusal

DATABASE = web.AppKey("database", Database)


def no_store(what: str) -> Refusal:
    way_out = "set the chart's store.databaseSecret to a Secret whose `url` is a PostgreSQL URL"
    return Refusal(
        501, f"{what} needs a store, and this gateway has none; {way_out}", code="no_store", lasting=True
    )


def database_of(request: web.Request) -> Database:
    if database := request.app.get(DATABASE):
        return database
    raise no_store("/".join(request.path.split("/")[:3]))
