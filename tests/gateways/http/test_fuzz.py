"""Requests made up from the OpenAPI document. `FUZZ_EXAMPLES` is the number for each route."""

import asyncio
import contextlib
import http.client
import json
import os
import urllib.parse

import hypothesis
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 8))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
ANYTHING = st.recursive(SCALARS, lambda one: st.lists(one) | st.dictionaries(st.text(), one), max_leaves=5)
HEADER = st.text(st.characters(min_codepoint=33, max_codepoint=255, exclude_characters="\x7f"))


def resolved(schema, document):
    if isinstance(schema, list):
        return [resolved(one, document) for one in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return resolved(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    return {key: resolved(value, document) for key, value in schema.items()}


def valid(schema):
    """The gateway's unions are tagged, so each choice can be drawn alone, which is far quicker."""
    if "oneOf" in schema:
        return st.one_of(*map(valid, schema["oneOf"]))
    return from_schema(schema | {"additionalProperties": False} if "properties" in schema else schema)


@st.composite
def spoilt(draw, bodies):
    body = draw(bodies)
    return body | {draw(st.sampled_from(sorted(body))): draw(ANYTHING)} if isinstance(body, dict) and body else body


def requests_for(operation, document):
    parts = {"path": {}, "query": {}, "header": {"Accept": st.sampled_from(["*/*", "text/event-stream"])}}
    for one in operation.get("parameters", ()):
        values = HEADER if one["in"] == "header" else valid(resolved(one["schema"], document)) | SCALARS
        parts[one["in"]][one["name"]] = values
    body = st.binary()
    if content := operation.get("requestBody", {}).get("content", {}).get("application/json"):
        bodies = valid(resolved(content["schema"], document))
        body = st.one_of(*(one.map(json.dumps) for one in (bodies, spoilt(bodies), ANYTHING)), body)
    optional = [st.fixed_dictionaries({}, optional=parts[place]) for place in ("query", "header")]
    return st.tuples(st.fixed_dictionaries(parts["path"]), *optional, body)


def fuzz(host, method, path, requests, token):
    """The statuses. A stream is left once it has begun."""
    statuses = set()

    @hypothesis.settings(max_examples=EXAMPLES, suppress_health_check=list(hypothesis.HealthCheck), phases=["generate"])
    @hypothesis.given(requests)
    def send(request):
        ids, query, headers, body = request
        ids = {name: urllib.parse.quote(str(one), safe="", errors="surrogatepass") for name, one in ids.items()}
        url = f"{path.format(**ids)}?{urllib.parse.urlencode(query, errors='surrogatepass')}"
        with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as connection:
            connection.request(method, url, body, headers | {"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                statuses.add(response.status)
                if response.status >= 400:
                    error = json.load(response)["error"]
                    # The scripted model's answer fits hardly any `output_schema`.
                    assert response.status < 500 or error["code"] == "invalid_output", (url, body, error)

    send()
    return statuses


async def test_no_request_gets_a_server_error(rig, door):
    await rig.start(agent={"client_tools": True}, limits={"messages_per_minute": 100_000})
    await door.start(reply_timeout_s=2, keep_alive_s=0.5)
    document = (await door.request("GET", "/openapi.json", None)).body
    host, token = door.url.removeprefix("http://"), door.token("ann", scope="natter:operate", exp=2**32)
    statuses = set()

    for path, operations in document["paths"].items():
        for method, operation in operations.items() if path.startswith("/v1/") else ():
            requests = requests_for(operation, document)
            statuses |= await asyncio.to_thread(fuzz, host, method.upper(), path, requests, token)

    assert {200, 400} <= statuses and 401 not in statuses
