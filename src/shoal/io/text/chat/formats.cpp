#include "shoal/io/text/chat/formats.h"

namespace shoal::text {
namespace {

constexpr ReplyFormat kThinkFormat{.reasoning = kThinkTags};

constexpr ReplyFormat kOtherReplyFormats[] = {
    {.reasoning = {"[THINK]", "[/THINK]"}},                                        // Mistral
    {.reasoning = {"<|channel>thought", "<channel|>"}, .reasons_anywhere = true},  // Gemma 4
    {.reasoning = {"<|START_THINKING|>", "<|END_THINKING|>"},                      // Cohere
     .answer = {"<|START_RESPONSE|>", "<|END_RESPONSE|>"}},
    // <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>
    {.channels = Channels{.start = "<|start|>",
                          .channel = "<|channel|>",
                          .recipient = "to=",
                          .reasoning = "analysis",
                          .calls = "commentary",
                          .content_type = "<|constrain|>",
                          .body = {"<|message|>", "<|end|>"},
                          .last_end = "<|return|>"}},
};

// The first that fits a template is chosen, so a format comes before any whose markers it shares.
constexpr ToolCallFormat kToolCallFormats[] = {
    // <tool_call><function=f><parameter=x>\n1\n</parameter></function></tool_call>
    {.name = "qwen3_xml",
     .signature = "<function=",
     .block = {"<tool_call>", "</tool_call>"},
     .call = {"<function=", "</function>"},
     .before_arguments = ">",
     .arguments = ArgumentSyntax::Tags,
     .key = {"<parameter=", ">"},
     .value = {"", "</parameter>"},
     .padding = "\n"},
    // <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
    {.name = "glm",
     .signature = "<arg_key>",
     .block = {"<tool_call>", "</tool_call>"},
     .arguments = ArgumentSyntax::Tags,
     .key = {"<arg_key>", "</arg_key>"},
     .value = {"<arg_value>", "</arg_value>"}},
    // <|assistant|>f\n{"x": 1}
    {.name = "glm_0414",
     .signature = "<|assistant|>called_7",
     .block = {kGlmHeader, ""},
     .opens_with_name = true},
    // <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    {.name = "hermes",
     .block = {"<tool_call>", "</tool_call>"},
     .name_key = "name",
     .arguments_key = "arguments"},
    // <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|><|tool_response>
    {.name = "gemma4",
     .block = {"<|tool_call>", "<tool_call|>"},
     .call = {"call:", ""},
     .arguments = ArgumentSyntax::Literal,
     .value = {"<|\"|>", "<|\"|>"},
     .stop = "<|tool_response>",
     .result = {"<|tool_response>", "<tool_response|>"}},
    {.name = "functiongemma",
     .block = {"<start_function_call>", "<end_function_call>"},
     .call = {"call:", ""},
     .arguments = ArgumentSyntax::Literal,
     .value = {"<escape>", "<escape>"},
     .stop = "<start_function_response>",
     .result = {"<start_function_response>", "<end_function_response>"}},
    // <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>
    // The name may stand anywhere in the message's header, and the body is the arguments.
    {.name = "harmony", .signature = "<|call|>", .block = {"to=functions.", "<|call|>"}, .stop = "<|call|>"},
    {.name = "deepseek_v3",
     .signature = "function<｜tool▁sep｜>called_7",
     .example = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
                "```json\nARGUMENTS\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
     .block = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
     .has_all_calls = true,
     .call = {"<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "```<｜tool▁call▁end｜>"},
     .before_arguments = "```json"},
    {.name = "deepseek_v31",
     .signature = "called_7<｜tool▁sep｜>",
     .example = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>"
                "ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
     .block = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
     .has_all_calls = true,
     .call = {"<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"},
     .before_arguments = "<｜tool▁sep｜>"},
    // [TOOL_CALLS]f[ARGS]{"x": 1}
    {.name = "mistral",
     .signature = "[ARGS]",
     .block = {"[TOOL_CALLS]", ""},
     .before_id = "[CALL_ID]",
     .before_arguments = "[ARGS]"},
    // [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    {.name = "mistral_list",
     .block = {"[TOOL_CALLS]", ""},
     .has_all_calls = true,
     .list = {"[", "]"},
     .separator = ",",
     .name_key = "name",
     .arguments_key = "arguments"},
    // <function_calls>f(x=1)\ng()</function_calls>
    {.name = "olmo3",
     .signature = "called_7(",
     .block = {"<function_calls>", "</function_calls>"},
     .has_all_calls = true,
     .arguments = ArgumentSyntax::Keywords},
    // <|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", "parameters": {"x": 1}}]<|END_ACTION|>
    {.name = "cohere",
     .block = {"<|START_ACTION|>", "<|END_ACTION|>"},
     .has_all_calls = true,
     .list = {"[", "]"},
     .separator = ",",
     .name_key = "tool_name",
     .arguments_key = "parameters"},
    // {"name": "f", "parameters": {"x": 1}}
    {.name = "llama3",
     .signature = R"("called_7", "parameters")",
     .block = {"<|python_tag|>", ""},
     .is_whole_reply = true,
     .has_all_calls = true,
     .separator = ";",
     .name_key = "name",
     .arguments_key = "parameters"},
};

bool spells(std::string_view text, std::string_view marker) {
  return !marker.empty() && text.find(marker) != std::string_view::npos;
}

}  // namespace

const ReplyFormat& find_reply_format(std::string_view template_source) {
  for (const ReplyFormat& format : kOtherReplyFormats) {
    if (spells(template_source, format.reasoning.begin) || spells(template_source, format.answer.begin) ||
        (format.channels && spells(template_source, format.channels->channel))) {
      return format;
    }
  }
  return kThinkFormat;
}

const ToolCallFormat* find_tool_call_format(std::string_view rendered) {
  for (const ToolCallFormat& format : kToolCallFormats) {
    if ((format.is_whole_reply || spells(rendered, format.block.begin)) &&
        (format.signature.empty() || spells(rendered, format.signature))) {
      return &format;
    }
  }
  return nullptr;
}

}  // namespace shoal::text
