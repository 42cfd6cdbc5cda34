"""The operators' routes, under `/v1/admin`. Each docstring is its route's description in the OpenAPI document."""

from typing import Any

from litestar import Response, Router, post
from litestar.params import FromPath, JSONBody

from natter.gateways.http import replies
from natter.gateways.http.bodies import CommandBody, as_input
from natter.gateways.http.gateway import Calling
from natter.protocol.inputs import Append, Approve


@post("/senders/{sender:str}/threads/{thread:str}/commands", status_code=200, responses=replies.RESPONSES)
async def send_operator_command(
    caller: Calling, sender: FromPath[str], thread: FromPath[str], data: JSONBody[CommandBody]
) -> Response[Any]:
    """Takes a command, with an operator's rights. `by` is always the operator whom the token names."""
    body = as_input(data)
    if isinstance(data, Approve | Append):
        body["by"] = caller.user.sender_id
    return await replies.answer(caller, caller.operate(sender, thread), body)


router = Router("/", tags=["Operators"], route_handlers=[send_operator_command])
