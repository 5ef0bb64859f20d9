"""`POST /v1/translations`."""

from llamaloom.hookspecs import Route


class Translation(Route):
    """Translate a text."""

    text: str
    language: str = "French"
    model: str | None = None
    max_tokens: int = 256

    async def respond(self, context):
        request = f"Translate this into {self.language}: {self.text}"
        body = {"model": self.model, "max_tokens": self.max_tokens, "temperature": 0}
        body["messages"] = [{"role": "user", "content": request}]
        answer = await context.post("/v1/chat/completions", body)
        return {"translation": answer["choices"][0]["message"]["content"]}
