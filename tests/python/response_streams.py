"""Reads /v1/responses strictly: by the types of the `openai` package, and by the order of the events."""

import json

import pydantic
from openai.types import responses
from servers import message, response

RESPONSES = "/v1/responses"
EVENT_TYPES = {
    "error": responses.ResponseErrorEvent,
    "response.created": responses.ResponseCreatedEvent,
    "response.in_progress": responses.ResponseInProgressEvent,
    "response.completed": responses.ResponseCompletedEvent,
    "response.incomplete": responses.ResponseIncompleteEvent,
    "response.failed": responses.ResponseFailedEvent,
    "response.output_item.added": responses.ResponseOutputItemAddedEvent,
    "response.output_item.done": responses.ResponseOutputItemDoneEvent,
    "response.content_part.added": responses.ResponseContentPartAddedEvent,
    "response.content_part.done": responses.ResponseContentPartDoneEvent,
    "response.output_text.delta": responses.ResponseTextDeltaEvent,
    "response.output_text.done": responses.ResponseTextDoneEvent,
    "response.reasoning_text.delta": responses.ResponseReasoningTextDeltaEvent,
    "response.reasoning_text.done": responses.ResponseReasoningTextDoneEvent,
    "response.function_call_arguments.delta": responses.ResponseFunctionCallArgumentsDeltaEvent,
    "response.function_call_arguments.done": responses.ResponseFunctionCallArgumentsDoneEvent,
}
ITEM_OF = {
    "output_text": "message",
    "reasoning_text": "reasoning",
    "function_call_arguments": "function_call",
}


def validated(model: type[pydantic.BaseModel], value):
    """The client itself builds its objects without checking them."""
    model.model_validate(value, strict=True)
    return value


def named_events(reply):
    while line := reply.readline():
        event = json.loads(reply.readline().removeprefix(b"data: "))
        assert line.decode() == f"event: {event['type']}\n" and reply.readline() == b"\n"
        yield validated(EVENT_TYPES[event["type"]], event)


def apply(event, item):
    """Applies an event to the item that is being written."""
    _, subject, step = event["type"].split(".")
    assert event["item_id"] == item["id"] and ITEM_OF.get(subject, item["type"]) == item["type"]
    if event["type"] == "response.content_part.added":
        return item["content"].append(event["part"])
    is_call = item["type"] == "function_call"
    target, field = (item, "arguments") if is_call else (item["content"][event["content_index"]], "text")
    if subject == "content_part":
        assert event["part"] == target
    elif step == "delta":
        assert event["delta"]
        target[field] += event["delta"]
        target.get("logprobs", []).extend(event.get("logprobs", []))
    else:
        assert (event[field], event.get("logprobs")) == (target[field], target.get("logprobs"))


def replay(events):
    """The last event's response, which must be what the others add up to."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, begun, *changes, last = json.loads(json.dumps(events))
    assert (created["type"], begun["type"]) == ("response.created", "response.in_progress")
    whole, items, is_open = last["response"], [], False
    assert last["type"] == f"response.{whole['status']}" and whole["id"] == created["response"]["id"]
    if whole["status"] == "failed":
        assert changes.pop()["message"] == whole["error"]["message"]
    for event in changes:
        assert is_open == (event["type"] != "response.output_item.added")
        if not is_open:
            items.append(event["item"])
        elif event["type"] == "response.output_item.done":
            assert items[-1]["status"] == "in_progress" != event["item"]["status"]
            items[-1]["status"] = event["item"]["status"]
            assert items[-1] == event["item"]
        else:
            apply(event, items[-1])
        assert event["output_index"] == len(items) - 1
        is_open = event["type"] != "response.output_item.done"
    if is_open:
        assert whole["status"] == "failed"
        items[-1]["status"] = "incomplete"
    assert whole["output"] == items
    return whole


def stream_of(server, body):
    with (
        server.send(message(RESPONSES, body | {"stream": True})) as connection,
        response(connection) as reply,
    ):
        assert reply.status == 200, reply.read()
        return list(named_events(reply))


def parts_in(whole):
    """The reasoning, the text, and each call's name and arguments."""

    def text_of(kind):
        items = [item for item in whole["output"] if item["type"] == kind]
        return "".join(part["text"] for item in items for part in item["content"])

    calls = [(item["name"], item["arguments"]) for item in whole["output"] if item["type"] == "function_call"]
    return text_of("reasoning"), text_of("message"), calls
