"""MODEL CASE...: an agent must call a tool to learn a number, and report it in a schema.

A case is CLIENT:ROUTE:STYLE.
"""

import asyncio
import os
import sys
from typing import Literal

import openai
import pydantic
from pydantic_ai import Agent, NativeOutput, ToolOutput, UsageLimits, capture_run_messages
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from servers import NAME, serving

INSTRUCTIONS = "Look the temperature up once, and then report it. /no_think"
QUESTION = "How warm is it in Oslo?"
GREEDY = {"model": NAME, "temperature": 0}


class Lookup(pydantic.BaseModel):
    """Gives the temperature in a city."""

    city: Literal["Lima", "Oslo"]


class Report(pydantic.BaseModel):
    """Reports a temperature that has been looked up."""

    city: str
    celsius: int


TOOLS = [openai.pydantic_function_tool(Lookup)]
lookups = []


def get_temperature(city: Literal["Lima", "Oslo"]) -> str:
    """Gives the temperature in a city."""
    lookups.append(city)
    return "17 degrees Celsius"


def ask(route, final, streams, **options):
    if not streams:
        return route.parse(**GREEDY, **options)
    with route.stream(**GREEDY, **options) as stream:
        assert sum(event.type.endswith(".delta") for event in stream) > 1
        return getattr(stream, final)()


def openai_chat(server, style):
    def reply(**options):
        route = server.client.chat.completions
        whole = ask(route, "get_final_completion", style == "streamed", messages=messages, **options)
        return whole.choices[0].message

    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    first = reply(tools=TOOLS, tool_choice="required")
    (call,) = first.tool_calls
    result = get_temperature(call.function.parsed_arguments.city)
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return reply(tools=TOOLS, response_format=Report).parsed


def openai_responses(server, style):
    def reply(**options):
        options |= {"instructions": INSTRUCTIONS, "input": items, "tools": TOOLS}
        return ask(server.client.responses, "get_final_response", style == "streamed", **options)

    items = [{"role": "user", "content": QUESTION}]
    first = reply(tool_choice="required")
    (call,) = first.output
    result = get_temperature(call.parsed_arguments.city)
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    return reply(text_format=Report).output_parsed


async def pydantic_ai(server, route, style):
    provider = OpenAICompatibleProvider("shoal", base_url=f"{server.url}/v1")
    agent = Agent(
        {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[route](NAME, provider=provider),
        instructions=INSTRUCTIONS,
        tools=[get_temperature],
        output_type=NativeOutput(Report) if style == "native_output" else ToolOutput(Report),
        model_settings={"temperature": 0, "max_tokens": 100},
        retries=0,
    )
    limits = UsageLimits(request_limit=3)
    with capture_run_messages() as messages:
        try:
            if style != "streamed":
                return (await agent.run(QUESTION, usage_limits=limits)).output
            async with agent.run_stream(QUESTION, usage_limits=limits) as run:
                return await run.get_output()
        finally:
            print(*(message.parts for message in messages), sep="\n", file=sys.stderr)


model, *cases = sys.argv[1:]
with serving(model, threads=len(os.sched_getaffinity(0))) as started:
    for case in cases:
        lookups.clear()
        client, route, style = case.split(":")
        if client == "openai":
            report = {"chat": openai_chat, "responses": openai_responses}[route](started, style)
        else:
            report = asyncio.run(pydantic_ai(started, route, style))
        assert (lookups, report) == (["Oslo"], Report(city="Oslo", celsius=17)), (lookups, report)
        print("passed", case, flush=True)
