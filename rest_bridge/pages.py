"""The playground and the API's own description. They need no key and no other host."""

import json
from collections.abc import Mapping
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from rest_bridge import openapi
from scorer_service.formats.json_bodies import Format
from scorer_service.intake.limits import MAX_LEVELS, MAX_OPTIONS

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
FILES = {  # For each path, a package and a file in its `static` folder.
    "/": ("rest_bridge", "playground.html"),
    "/assets/playground.css": ("rest_bridge", "playground.css"),
    "/assets/playground.js": ("rest_bridge", "playground.js"),
    "/assets/cards.js": ("rest_bridge", "cards.js"),
    "/assets/problems.js": ("rest_bridge", "problems.js"),
    "/assets/snippets.js": ("rest_bridge", "snippets.js"),
    "/assets/spans.js": ("rest_bridge", "spans.js"),
    "/docs": ("rest_bridge", "docs.html"),
    "/assets/docs.js": ("rest_bridge", "docs.js"),
    "/assets/swagger-ui.css": ("swagger_ui", "swagger-ui.css"),
    "/assets/swagger-ui.js": ("swagger_ui", "swagger-ui-bundle.js"),
}


def routes(formats: Mapping[str, Format], grpc_port: str) -> list[web.RouteDef]:
    described = json.dumps(openapi.document(formats)).encode()
    found = [web.get("/openapi.json", _fixed(described, "application/json"))]
    most = {"choice": MAX_OPTIONS, "score": MAX_LEVELS}
    server = json.dumps({"grpcPort": grpc_port, "most": most}).encode()
    found.append(web.get("/assets/server.json", _fixed(server, "application/json")))
    for path, (package, name) in FILES.items():
        content = (files(package) / "static" / name).read_bytes()
        found.append(web.get(path, _fixed(content, TYPES[name.rpartition(".")[2]])))
    return found


def _fixed(content: bytes, content_type: str) -> Handler:
    async def respond(_: web.Request) -> web.Response:
        return web.Response(
            body=content, content_type=content_type, charset="utf-8", headers=HEADERS
        )

    return respond
