"""For mypy, which also fails on an `ignore` that is not needed. Nothing runs this."""

from pathlib import Path

from typing_extensions import assert_type

from llamaloom import Completion, Engine, Stream, ToolRun


async def right_keywords_pass(engine: Engine) -> None:
    Engine("model.gguf", n_ctx=512, n_gpu_layers="all", mmproj=Path("mmproj.gguf"))
    Engine.from_config("models.toml", n_ctx=512, reasoning=False)
    assert_type(engine.generate("a", stop="\n", logit_bias={5: 1.0}), Completion)
    assert_type(engine.generate("a", n=2), list[Completion])
    assert_type(engine.chat("a", system="b", json_schema=list[int]), Completion)
    assert_type(engine.chat([{"role": "user", "content": "a"}], temperature=0), Completion)
    assert_type(await engine.achat(["a", "b"], tools=[len]), list[Completion])
    assert_type(engine.chat("a", stream=True), Stream)
    assert_type(await engine.arun_tools("a", tools=[len], max_rounds=2), ToolRun)


def wrong_keywords_fail(engine: Engine) -> None:
    Engine("model.gguf", nctx=512)  # type: ignore[call-arg]
    Engine("model.gguf", cache_type_k="q9")  # type: ignore[arg-type]
    engine.generate("a", tools=[])  # type: ignore[call-overload]
    engine.chat("a", temprature=0)  # type: ignore[call-overload]
    engine.stream("a", max_tokens="5")  # type: ignore[arg-type]
    engine.tokenize("a", temperature=0)  # type: ignore[call-arg]
