#include "shoal/io/text/chat/fitting.h"

#include <algorithm>
#include <map>

#include "shoal/core/error.h"
#include "shoal/io/text/chat/input.h"
#include "shoal/io/text/jinja/print.h"

namespace shoal::text::chat {
namespace {

using jinja::Entries;
using jinja::Items;
using jinja::Value;

// Returns an empty text unless the field is a string.
std::string text_field(const Value& object, std::string_view name) {
  const Value field = field_of(object, name);
  return field.string() != nullptr ? *field.string() : "";
}

Items calls_of(const Value& message) {
  const Value calls = field_of(message, "tool_calls");
  return calls.sequence() != nullptr ? calls.sequence()->items : Items();
}

Value without_fields(const Value& object, std::initializer_list<std::string_view> names) {
  Entries entries = object.mapping()->entries;
  std::erase_if(entries,
                [&](const auto& entry) { return std::ranges::count(names, entry.first.as_string()) > 0; });
  return entries;
}

Value without_reasoning(const Value& message) {
  return without_fields(message, {"reasoning_content", "reasoning", "thinking"});
}

// Replaces an id of another length by digits of its FNV-1a hash, so that a call and its result still agree.
Value with_short_id(const Value& object, std::string_view field) {
  const std::string id = text_field(object, field);
  if (id.empty() || id.size() == kShortIdSize) return object;
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : id) hash = (hash ^ byte) * 0x100000001B3;
  std::string digits;
  for (; digits.size() < kShortIdSize; hash /= 36)
    digits += "0123456789abcdefghijklmnopqrstuvwxyz"[hash % 36];
  return with_field(object, field, std::move(digits));
}

Value arguments_of(const Value& call) {
  const Value arguments = field_of(function_of(call), "arguments");
  return arguments.mapping() != nullptr ? arguments : Value(Entries());
}

// The template prints one call for a message. Any that follow a text or another call are written into the
// content with their own headers, so that the message stays one turn.
Value with_calls_as_metadata(Value message) {
  std::string content = text_field(message, "content");
  jinja::Budget budget;
  for (const Value& call : calls_of(message)) {
    const std::string name = text_field(function_of(call), "name");
    if (content.empty()) {
      message = with_field(message, "metadata", name);
    } else {
      content += concat(kGlmHeader, name, '\n');
    }
    content += to_json(arguments_of(call), {}, budget);
  }
  return with_field(message, "content", std::move(content));
}

Value with_calls_in_content(const Value& message, const ToolCallFormat& format) {
  std::string content = text_field(message, "content");
  jinja::Budget budget;
  for (const Value& call : calls_of(message)) {
    const Entries object = {{format.name_key, field_of(function_of(call), "name")},
                            {format.arguments_key, arguments_of(call)}};
    content += concat(content.empty() ? "" : "\n", format.block.begin, '\n', to_json(object, {}, budget),
                      '\n', format.block.end);
  }
  return with_field(without_fields(message, {"tool_calls"}), "content", std::move(content));
}

Value with_reasoning_in_place(const Value& message, const Conventions& conventions) {
  const std::string reasoning = text_field(message, "reasoning_content");
  const std::string content = text_field(message, "content");
  if (reasoning.empty() || field_of(message, "content").sequence() != nullptr) return message;
  if (conventions.has_one_text_beside_calls && !content.empty() && !calls_of(message).empty()) {
    const Value both = concat(reasoning, "\n\n", content);
    return with_field(with_field(with_field(message, "content", ""), "thinking", both), "reasoning_content",
                      both);
  }
  switch (conventions.reasoning) {
    case Conventions::Reasoning::Field:
      return message;
    case Conventions::Reasoning::Plan:
      return field_of(message, "tool_plan").truthy() ? message : with_field(message, "tool_plan", reasoning);
    case Conventions::Reasoning::Part: {
      Items parts = {Entries{{"type", "thinking"}, {"thinking", reasoning}}};
      if (!content.empty()) parts.emplace_back(Entries{{"type", "text"}, {"text", content}});
      return with_field(without_reasoning(message), "content", std::move(parts));
    }
    case Conventions::Reasoning::Content:
      if (content.find(kThinkTags.end) != std::string::npos) return message;
      return with_field(without_reasoning(message), "content",
                        concat(kThinkTags.begin, '\n', reasoning, '\n', kThinkTags.end, '\n', content));
  }
  return message;
}

Items with_content_apart(const Items& messages) {
  Items split;
  for (const Value& message : messages) {
    const Items calls = calls_of(message);
    const bool has_both = !calls.empty() && field_of(message, "content").truthy();
    split.push_back(has_both ? without_fields(message, {"tool_calls"}) : message);
    if (has_both) split.emplace_back(Entries{{"role", "assistant"}, {"tool_calls", calls}});
  }
  return split;
}

// Gives each call a message of its own, which its result follows.
Items with_calls_apart(const Items& messages) {
  Items split;
  for (auto message = messages.begin(); message != messages.end();) {
    const Value& whole = *message++;
    const Items calls = calls_of(whole);
    if (calls.size() < 2) {
      split.push_back(whole);
      continue;
    }
    // Results with the same id, or with none, stay in their order.
    std::multimap<std::string, Value> results;
    for (; message != messages.end() && role_of(*message) == "tool"; ++message) {
      results.emplace(text_field(*message, "tool_call_id"), *message);
    }
    for (const Value& call : calls) {
      const Value rest = &call == calls.data() ? whole : Value(Entries{{"role", "assistant"}});
      split.push_back(with_field(rest, "tool_calls", Items{call}));
      const std::string id = text_field(call, "id");
      const auto result = results.lower_bound(results.contains(id) ? id : "");
      if (result == results.end() || (result->first != id && !result->first.empty())) continue;
      split.push_back(result->second);
      results.erase(result);
    }
    for (const auto& [id, result] : results) split.push_back(result);
  }
  return split;
}

std::string paragraphs(std::string_view first, std::string_view second) {
  return concat(first, first.empty() ? "" : "\n\n", second);
}

// The headings are those that DeepSeek documents for its models.
std::string description_of(const Value& tools, const ToolCallFormat& format) {
  std::string text = "## Tools\nYou can call these tools.";
  jinja::Budget budget;
  for (const Value& tool : tools.sequence()->items) {
    const Value function = function_of(tool), parameters = field_of(function, "parameters");
    text += concat("\n\n### ", text_field(function, "name"),
                   "\nDescription: ", text_field(function, "description"),
                   "\n\nParameters: ", parameters.truthy() ? to_json(parameters, {}, budget) : "{}");
  }
  if (!format.example.empty()) {
    text += concat("\n\nWrite a call in exactly this form, with the tool's NAME and its ARGUMENTS as JSON:\n",
                   format.example);
  }
  return text;
}

}  // namespace

void fit_messages(Items& messages, const Conventions& conventions) {
  std::map<std::string, Value> names;  // Of the tools that have been called, by the ids of the calls.
  for (Value& message : messages) {
    if (conventions.has_short_ids) message = with_short_id(message, "tool_call_id");
    if (conventions.needs_result_names && role_of(message) == "tool" && !field_of(message, "name").truthy()) {
      const auto name = names.find(text_field(message, "tool_call_id"));
      if (name != names.end()) message = with_field(message, "name", name->second);
    }
    if (role_of(message) == "tool") message = with_field(message, "role", conventions.result_role());
    if (!is_assistant(message)) continue;
    if (Items calls = calls_of(message); !calls.empty()) {
      for (Value& call : calls) {
        if (conventions.has_short_ids) call = with_short_id(call, "id");
        names[text_field(call, "id")] = field_of(function_of(call), "name");
      }
      message = with_field(message, "tool_calls", std::move(calls));
      if (conventions.calls_are_content) message = with_calls_in_content(message, *conventions.calls);
      if (conventions.calls_are_metadata) message = with_calls_as_metadata(message);
    }
    message = with_reasoning_in_place(message, conventions);
  }
}

Value fit_tools(const Value& tools, const Conventions& conventions) {
  if (!conventions.needs_descriptions || tools.sequence() == nullptr) return tools;
  Items fitted = tools.sequence()->items;
  for (Value& tool : fitted) {
    const Value function = field_of(tool, "function");
    if (function.mapping() != nullptr && field_of(function, "description").string() == nullptr) {
      tool = with_field(tool, "function", with_field(function, "description", ""));
    }
  }
  return fitted;
}

void describe_tools(Items& messages, const Value& tools, const ToolCallFormat& format) {
  if (role_of(messages[0]) != "system") messages.insert(messages.begin(), Entries{{"role", "system"}});
  const std::string own = text_field(messages[0], "content");
  messages[0] = with_field(messages[0], "content", paragraphs(own, description_of(tools, format)));
}

// Some of these templates refuse a system message, or two of the user's in a row.
Items with_tools_in_content(const Items& messages, const Value& tools) {
  Items plain;
  std::string results;
  for (size_t at = 0; at < messages.size(); ++at) {
    const Value& message = messages[at];
    const std::string next_role = at + 1 < messages.size() ? role_of(messages[at + 1]) : "";
    if (role_of(message) == "tool") {
      results += concat(results.empty() ? "" : "\n", "<tool_response>\n", text_field(message, "content"),
                        "\n</tool_response>");
      if (next_role == "tool" || next_role == "user") continue;
      plain.emplace_back(Entries{{"role", "user"}, {"content", results}});
    } else if (!results.empty()) {
      plain.push_back(with_field(message, "content", paragraphs(results, text_field(message, "content"))));
    } else {
      plain.push_back(calls_of(message).empty() ? message : with_calls_in_content(message, kFallbackCalls));
    }
    results.clear();
  }
  const std::string own = text_field(plain[0], "content"), added = description_of(tools, kFallbackCalls);
  const bool is_system = role_of(plain[0]) == "system";
  plain[0] = with_field(plain[0], "content", is_system ? paragraphs(own, added) : paragraphs(added, own));
  return plain;
}

Items split_messages(Items messages, const Conventions& conventions) {
  if (conventions.prints_content_last) messages = with_content_apart(messages);
  return conventions.has_one_call_per_message ? with_calls_apart(messages) : std::move(messages);
}

}  // namespace shoal::text::chat
