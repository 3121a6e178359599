#pragma once

#include <optional>
#include <string_view>

// The ways in which models write their reasoning and their tool calls. Each is only data: one parser reads
// them all, and formats.cpp has an example of each.
namespace shoal::text {

struct Markers {
  std::string_view begin, end;
};

// In gpt-oss's harmony format, a reply is a series of messages. Each has a header, which names its channel
// and, for a tool call, its recipient.
struct Channels {
  std::string_view start;         // Opens a header. The prompt has opened the first one.
  std::string_view channel;       // Precedes the channel's name.
  std::string_view recipient;     // Precedes the recipient's name.
  std::string_view reasoning;     // The name of the channel that is not meant for the user.
  std::string_view calls;         // The name of the channel for tool calls.
  std::string_view content_type;  // May precede "json" at the end of a call's header.
  Markers body;
  std::string_view last_end;  // The model ends its answer with this, but a later prompt has `body.end` there.
};

// How a reply sets its reasoning apart from its answer.
struct ReplyFormat {
  Markers reasoning;
  bool reasons_anywhere = false;  // Otherwise the markers count only at the start of a reply.
  Markers answer;                 // Most formats have none.
  std::optional<Channels> channels;
};

enum class ArgumentSyntax {
  Json,      // {"city": "Oslo"}
  Literal,   // {city:"Oslo"}, with the format's own `value` markers as quotes.
  Keywords,  // (city="Oslo"), as in Python.
  Tags,      // Each key and each value between markers. Strings have no quotes, so the schema gives the type.
};

// A block of tool calls is the following, with any white space between the parts. Many parts are empty.
//   block.begin list.begin CALL [separator CALL]... list.end block.end
// A CALL is a JSON object if the format has a `name_key`, and otherwise
//   call.begin NAME [before_id ID] before_arguments ARGUMENTS call.end
struct ToolCallFormat {
  std::string_view name;
  std::string_view signature;  // Part of a template's text for the call called_7(x=1).
  std::string_view example;    // Shown to a model whose template leaves out the tools.

  Markers block;                 // With no end, it runs to the next block or to the end of the reply.
  bool is_whole_reply = false;   // The reply has nothing else, and may leave out `block.begin`.
  bool opens_with_name = false;  // The prompt ends with `block.begin`, so a tool's name may start a call.
  bool has_all_calls = false;    // Otherwise the model gives each call a block of its own.
  Markers list;
  std::string_view separator;

  std::string_view name_key, arguments_key;

  Markers call;
  std::string_view before_id, before_arguments;
  ArgumentSyntax arguments = ArgumentSyntax::Json;
  Markers key, value;
  std::string_view padding;  // Stands on both sides of a value, and is no part of it.

  std::string_view stop;  // The token with which the model waits for results, if it does not end its turn.
  Markers result;         // Around a result, if that stands inside the assistant's turn.

  // Whether only the block's end shows that a call has no more arguments.
  bool is_open_ended() const { return arguments == ArgumentSyntax::Tags && call.end.empty(); }

  // The marker with which `value.end` pairs.
  std::string_view value_opener() const { return value.begin.empty() ? key.begin : value.begin; }

  // For ArgumentSyntax::Literal and ArgumentSyntax::Keywords.
  Markers brackets() const {
    return arguments == ArgumentSyntax::Keywords ? Markers{"(", ")"} : Markers{"{", "}"};
  }
  std::string_view assignment() const { return arguments == ArgumentSyntax::Keywords ? "=" : ":"; }
};

// The format that a model is asked to use if its template has none that is known.
inline constexpr ToolCallFormat kFallbackCalls{
    .name = "fallback",
    .example = R"(<tool_call>{"name": "NAME", "arguments": ARGUMENTS}</tool_call>)",
    .block = {"<tool_call>", "</tool_call>"},
    .name_key = "name",
    .arguments_key = "arguments"};

// What one chat template expects of a conversation, and how its model replies. Templates disagree on where
// a message keeps its parts, so each message is changed to fit before it is rendered.
struct Conventions {
  enum class Reasoning {
    Field,    // "reasoning_content" or "thinking". Also for a template that never prints reasoning.
    Plan,     // Cohere's "tool_plan".
    Part,     // A part of the content, of the type "thinking".
    Content,  // <think> tags at the start of the content.
  };

  const ReplyFormat* reply;
  const ToolCallFormat* calls = nullptr;  // Null if the format is unknown.
  bool prints_tools = false;

  Reasoning reasoning = Reasoning::Field;
  bool arguments_are_text = false;
  bool calls_are_content = false;   // The template asks for calls, but does not print "tool_calls".
  bool calls_are_metadata = false;  // A message's "metadata" names a tool, and its content is the arguments.
  bool has_short_ids = false;       // An id has kShortIdSize characters.
  bool needs_result_names = false;
  bool needs_descriptions = false;
  bool has_one_text_beside_calls = false;  // Reasoning or content, but not both.
  bool has_one_call_per_message = false;
  bool prints_content_last = false;  // It would follow the calls' results, unless it is a message of its own.

  const char* result_role() const { return calls_are_metadata ? "observation" : "tool"; }
};

inline constexpr size_t kShortIdSize = 9;

inline constexpr Markers kThinkTags{"<think>", "</think>"};

// GLM-4-0414 writes each call as a message of its own, which starts with this.
inline constexpr std::string_view kGlmHeader = "<|assistant|>";

// Returns the format whose markers the source of a chat template spells, or else that of <think> tags.
const ReplyFormat& find_reply_format(std::string_view template_source);

// `rendered` is a template's text for the call called_7(x=1). Returns null if the format is unknown.
const ToolCallFormat* find_tool_call_format(std::string_view rendered);

}  // namespace shoal::text
