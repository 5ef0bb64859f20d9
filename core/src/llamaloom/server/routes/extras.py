"""llama-cpp-python's /extras routes, for tokenizing."""

from fastapi import Response
from pydantic import Field

from .. import fields
from ..generation import check_total
from ..http.context import Body, ContextDependency, Items, Json, RequestContext, make_router

router = make_router()


class InputBody(Body):
    """A text to tokenize, with the model's BOS and with control tokens parsed."""

    input: str = Field(examples=["Hello"])


class TokensBody(Body):
    """Token ids to turn into text, without the control tokens."""

    tokens: Items[int]


@router.post("/extras/tokenize")
async def tokenize_input(body: InputBody, ctx: ContextDependency) -> Response:
    tokens = await _tokens(body, ctx)
    return await ctx.prepare(lambda: Json({"tokens": tokens}))


@router.post("/extras/tokenize/count")
async def count_input(body: InputBody, ctx: ContextDependency) -> Response:
    return Json({"count": len(await _tokens(body, ctx))})


@router.post("/extras/detokenize")
async def detokenize_tokens(body: TokensBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    check_total(len(body.tokens))
    model = (await ctx.borrow(body.model, working=False)).model
    # As in the original, only a text that starts with BOS loses its leading space.
    decode = model.decode if body.tokens[:1] == [model.tokenizer.bos] else model.pieces
    text = await ctx.prepare(lambda: decode(body.tokens))
    return Json({"text": text.decode(errors="replace")})


async def _tokens(body: InputBody, ctx: RequestContext) -> list[int]:
    fields.report_unread(body.rest)
    served = await ctx.borrow(body.model, working=False)
    ctx.check_text(served, body.input)
    return await ctx.prepare(lambda: served.model.encode(body.input, special=True))
