"""llama-server's /tokenize, /detokenize and /apply-template."""

from typing import Any

from fastapi import Response
from pydantic import Field

from ....chat.turn import Turn
from ... import fields, prompts
from ...generation import check_total
from ...http.context import Body, ContextDependency, Items, Json, Objects, make_router

router = make_router()


class TokenizeBody(Body):
    """A text to tokenize."""

    content: str | list[Any] = Field("", examples=["Hello"])
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    """Token ids to turn into text."""

    tokens: Items[int] = []


class TemplateBody(Body):
    """Messages to render with the chat template."""

    messages: Objects = Field(examples=[[{"role": "user", "content": "Hello"}]])


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    served = await ctx.borrow(body.model, working=False)
    model = served.model

    def described(token: int) -> dict[str, Any]:
        piece = model.tokenizer.piece(token, special=True)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def respond() -> Response:
        ctx.check_text(served, body.content)
        tokens = prompts.mixed_tokens(
            model, body.content, add_special=body.add_special, special=body.parse_special
        )
        check_total(len(tokens) if body.with_pieces else 0)
        return Json({"tokens": list(map(described, tokens)) if body.with_pieces else tokens})

    return await ctx.prepare(respond)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    check_total(len(body.tokens))
    model = (await ctx.borrow(body.model, working=False)).model
    text = await ctx.prepare(lambda: model.pieces(body.tokens, special=True))
    return Json({"content": text.decode(errors="replace")})


@router.post("/apply-template")
async def apply_template(body: TemplateBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, working=False)

    def respond() -> Response:
        given = {k: v for k, v in body.rest.items() if k not in fields.GenerationBody.model_fields}
        prompt, _ = prompts.read_chat(ctx, served, body.messages, given)
        assert isinstance(prompt.reply, Turn)
        return Json({"prompt": prompt.reply.render()})

    return await ctx.prepare(respond)
