"""Formats a completion as the Responses API's output items and events."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....api.openai.responses import describe_tokens
from ....engine.results import Chunk, Completion, TokenLogprob
from ...content_blocks import ContentBlock, ContentBlocks
from ...generation import GenerationCall, ResponseFormatter
from .tools import SEARCH, CustomInput, ToolName

_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
"""The start of the names of the events that fill an item, by its type."""


class ResponsesFormatter(ResponseFormatter):
    """Fills in an empty `response`. `store` takes it when finished, and returns what to send."""

    named = True

    def __init__(
        self,
        answers: GenerationCall,
        response: dict[str, Any],
        tools: Mapping[str, ToolName],
        store: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        super().__init__(answers)
        self._response, self._tools, self._store = response, tools, store
        self._numbers, self._begun = itertools.count(), False
        self._blocks, self._input = ContentBlocks(), CustomInput()

    def whole(self) -> Any:
        return self._final(ContentBlocks.of(self.answers.completions[0]))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        yield from self._begin()
        for change, block, text in self._blocks.changes(chunk):
            if change == "start":
                yield from self._started(block)
            elif change == "more":
                yield from self._delta(block, text, chunk.logprobs)
            else:
                yield from self._stopped(block, chunk.completion)

    def keep_alive(self) -> list[Any]:
        """Codex times the gaps between events, so a comment would not do."""
        if events := self._begin():
            return events
        if (block := self._blocks.open) and self._type(block) in _EVENTS:
            return [self._delta_event(block, "", None)]
        output = [self._item(one, "start" if one is block else "stop") for one in self._blocks.all]
        return [self._event("in_progress", response=self._response | {"output": output})]

    def last_events(self) -> Iterator[Any]:
        response = self._final(self._blocks.all)
        yield self._event(response["status"], response=response, timings=self.answers.timings(0))

    def failure(self, body: dict[str, Any]) -> Iterator[Any]:
        """Some clients read only the event `error`, and others only `response.failed`."""
        yield from self._begin()
        error = body["error"]
        cause = {"code": error["code"] or "server_error", "message": error["message"]}
        yield self._event("", **cause, param=error["param"], error=error) | {"type": "error"}
        yield self._event("failed", response=self._response | {"status": "failed", "error": cause})

    def _event(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _begin(self) -> list[Any]:
        """The opening events, unless they have been sent."""
        kinds, self._begun = () if self._begun else ("created", "in_progress"), True
        return [self._event(kind, response=self._response) for kind in kinds]

    def _started(self, block: ContentBlock) -> Iterator[Any]:
        self._input = CustomInput()
        item = self._item(block, "start")
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            part = self._part(block, "start")
            yield self._event("content_part.added", **self._place(block), part=part)

    def _delta(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprob] | None
    ) -> Iterator[Any]:
        if (kind := self._type(block)) == "custom_tool_call":
            text = self._input.add(text)
        if text and kind in _EVENTS:
            yield self._delta_event(block, text, logprobs)

    def _delta_event(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprob] | None
    ) -> dict[str, Any]:
        more = {"logprobs": self._logprobs(logprobs)} if block.kind == "text" else {}
        name = _EVENTS[self._type(block)]
        return self._event(f"{name}.delta", **self._place(block), delta=text, **more)

    def _stopped(self, block: ContentBlock, completion: Completion | None) -> Iterator[Any]:
        item, at = self._item(block, "stop"), self._place(block)
        filled = item if block.call else item["content"][0]
        if name := _EVENTS.get(item["type"]):
            keys = "text", "logprobs", "name", "arguments", "input"
            yield self._event(f"{name}.done", **at, **{k: filled[k] for k in keys if k in filled})
        if not block.call:
            yield self._event("content_part.done", **at, part=filled)
        if completion and block.last:
            item["status"] = _status(completion)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _type(self, block: ContentBlock) -> str:
        if not block.call:
            return "reasoning" if block.kind == "reasoning" else "message"
        kind = self._tools[block.call.name].kind
        return "custom_tool_call" if kind == "custom" else f"{kind}_call"

    def _id(self, block: ContentBlock) -> str:
        prefixes = {"reasoning": "rs", "message": "msg", "custom_tool_call": "ctc"}
        return f"{prefixes.get(self._type(block), 'fc')}_{block.id}"

    def _place(self, block: ContentBlock) -> dict[str, Any]:
        at = {"item_id": self._id(block), "output_index": block.index}
        return at if block.call else at | {"content_index": 0}

    def _item(self, block: ContentBlock, change: str) -> dict[str, Any]:
        status = "completed" if change == "stop" else "in_progress"
        item: dict[str, Any] = {"type": self._type(block), "id": self._id(block), "status": status}
        if not block.call:
            item["content"] = [self._part(block, change)] if change == "stop" else []
            if block.kind == "reasoning":
                return item | {"summary": []}
            return item | {"role": "assistant"}
        tool, item["call_id"] = self._tools[block.call.name], block.call.id
        if tool.kind == SEARCH:
            return item | {"execution": "client", "arguments": block.arguments}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return item | {"input": CustomInput().add(block.text)}
        return item | {"arguments": block.text}

    def _part(self, block: ContentBlock, change: str) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        whole = getattr(self.answers.requests[0], "completion", None)
        logprobs = self._logprobs(whole.logprobs if whole and change == "stop" else None)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, entries: list[TokenLogprob] | None) -> list[Any]:
        return describe_tokens(self.answers.served.model.tokenizer, entries or (), ids=False)

    def _final(self, blocks: list[ContentBlock]) -> dict[str, Any]:
        [whole], usage = self.answers.completions, self.answers.usage()
        output = [self._item(block, "stop") for block in blocks]
        output[-1]["status"] = status = _status(whole)
        cut = status == "incomplete"
        outcome = {
            "status": status,
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.answers.reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        return self._store(self._response | outcome)


def _status(whole: Completion) -> str:
    return "incomplete" if whole.finish_reason == "length" else "completed"
