// Searching the text for a tool's name or for an answer proves nothing, since they may occur elsewhere too.
// So each part gets a marker of its own, and the conversation is rendered again.
#include <algorithm>
#include <charconv>
#include <map>
#include <optional>

#include "shoal/core/error.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/data/messages.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::data {
namespace {

using text::jinja::find_text;

constexpr std::string_view kMarkerEdge = "4019273658";
constexpr const char* kOtherTemplate = "give --chat-template a template that prints it";

// A field such as "thinking": true has no text to carry a marker.
bool has_text(const Json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), has_text);
  return value.is_string() && !is_blank(value);
}

// Appends the marker to each string that has text.
void append_marker(Json& value, const std::string& marker) {
  if (value.is_structured()) {
    for (Json& item : value) append_marker(item, marker);
  } else if (value.is_string() && !is_blank(value)) {
    value.get_ref<std::string&>() += marker;
  }
}

// A copy of a conversation in which each part that must be printed has its marker.
class Probe {
 public:
  struct Part {
    size_t message;
    std::string name;  // For error messages.
    std::string remedy;
    bool is_reasoning = false;
  };

  Probe(text::Conversation conversation, const std::vector<bool>& trained, bool marks_tool_replies)
      : conversation_(std::move(conversation)) {
    auto turns_left = std::ranges::count(trained, true);
    for (size_t index = 0, turn = 0; turns_left > 0; ++index) {
      Json& message = conversation_.messages[index];
      const std::string role = message["role"];
      if (role == "assistant") {
        if (!trained[turn++]) continue;
        --turns_left;
        mark_reply(message, index);
      } else if (!is_blank(message["content"]) &&
                 (marks_tool_replies || (role != "tool" && role != "ipython"))) {
        append_marker(message["content"], add({index, concat("the ", role, " message")}));
      }
    }
  }

  // Renders only the first `messages` messages, and returns their parts that the template drops.
  std::vector<Part> dropped(const text::ChatTemplate& chat_template, size_t messages) const {
    std::optional<text::Conversation> first;
    if (messages < conversation_.messages.size()) {
      first.emplace(conversation_).messages.get_ref<Json::array_t&>().resize(messages);
    }
    const std::string text =
        chat_template.render(first ? *first : conversation_, /*add_generation_prompt=*/false);
    std::vector<bool> is_shown(parts_.size());
    for (size_t at = find_text(text, kMarkerEdge); at != std::string::npos;
         at = find_text(text, kMarkerEdge, at + 1)) {
      size_t part = parts_.size();
      std::from_chars(text.data() + at + kMarkerEdge.size(), text.data() + text.size(), part);
      if (part < parts_.size()) is_shown[part] = true;
    }
    std::vector<Part> dropped;
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (!is_shown[part] && parts_[part].message < messages) dropped.push_back(parts_[part]);
    }
    return dropped;
  }

 private:
  std::string add(Part part) {
    parts_.push_back(std::move(part));
    return concat(kMarkerEdge, parts_.size() - 1, ".");
  }

  void mark_reply(Json& message, size_t index) {
    std::optional<std::string> marker;  // One for all names, since a message may repeat its reasoning.
    for (const std::string_view name : kReasoningFields) {
      if (!message.contains(name) || !has_text(message[name])) continue;
      if (!marker) {
        marker = add(
            {index, concat('"', name, '"'), concat(", or train without it: --ignore-fields ", name), true});
      }
      append_marker(message[name], *marker);
    }
    // Only a few templates know these other ways to call a tool or to answer.
    for (const char* name : {"function_calls", "tool_call", "refusal"}) {
      if (!message.contains(name) || !has_text(message[name])) continue;
      append_marker(message[name],
                    add({index, concat('"', name, '"'), R"(, or give that turn "weight": 0)"}));
    }
    const bool has_calls = message.contains("tool_calls");
    if (!is_blank(message["content"]))
      mark_content(message["content"].get_ref<std::string&>(), index, has_calls);
    if (!has_calls) return;
    for (Json& call : message["tool_calls"]) {
      Json& function = find_field(call, "function") != nullptr ? call["function"] : call;
      require(function.is_object(), "a tool call must be an object, not ", excerpt(function));
      mark_arguments(function["arguments"],
                     add({index, "a tool call (\"tool_calls\")", R"(, or give that turn "weight": 0)"}));
    }
  }

  // Some templates take the text beside a tool call for reasoning.
  void mark_content(std::string& content, size_t index, bool has_calls) {
    const size_t end = find_text(content, "</think>");
    if (end != std::string::npos) {
      const std::string_view thought = text::jinja::trim(std::string_view(content).substr(0, end));
      if (!thought.empty() && thought != "<think>") {
        content.insert(end, add({index, "the reasoning before </think>", "", true}));
      }
    }
    content += add({index, "the assistant's \"content\"", "", has_calls});
  }

  // A template may print all the arguments, or pick one by its name.
  static void mark_arguments(Json& arguments, const std::string& marker) {
    if (arguments.is_string() && !is_blank(arguments)) {
      arguments = parse_json(arguments.get_ref<const std::string&>(), "\"arguments\"");
    }
    append_marker(arguments, marker);
    if (!arguments.is_object()) arguments = Json::object();
    arguments[marker] = marker;
  }

  text::Conversation conversation_;
  std::vector<Part> parts_;
};

[[noreturn]] void refuse_dropped(const Probe::Part& part) {
  reject("message ", part.message + 1, ": the chat template leaves out ", part.name,
         ", so the row would not be trained as written; ", kOtherTemplate, part.remedy);
}

// Some data sets repeat in "tools" what their system prompt spells out.
bool system_prompt_lists_tools(const text::Conversation& conversation) {
  const Json& first = conversation.messages.front();
  return first["role"] == "system" && std::ranges::all_of(conversation.tools, [&](const Json& tool) {
           const Json* function = find_field(tool, "function");
           const Json* name = find_field(function != nullptr ? *function : tool, "name");
           return name != nullptr && occurs_in(*name, first["content"]);
         });
}

bool ignores_tools(const text::ChatTemplate& chat_template, text::Conversation conversation,
                   const std::string& text) {
  conversation.tools = nullptr;
  try {
    return chat_template.render(conversation, /*add_generation_prompt=*/false) == text;
  } catch (const InputError&) {
    return false;  // The template fails without the tools, so it uses them.
  }
}

}  // namespace

bool check_dropped_fields(const text::ChatTemplate& chat_template, const text::Conversation& conversation,
                          const std::string& text, const std::vector<bool>& trained) {
  Probe probe(conversation, trained, /*marks_tool_replies=*/true);
  std::vector<Probe::Part> dropped;
  try {
    dropped = probe.dropped(chat_template, conversation.messages.size());
  } catch (const InputError&) {
    // A template may parse a tool's reply as JSON, which the marker spoils.
    probe = Probe(conversation, trained, /*marks_tool_replies=*/false);
    dropped = probe.dropped(chat_template, conversation.messages.size());
  }

  std::map<std::string, size_t> last_message;  // Trying one turn for each kind of part keeps the time linear.
  for (const Probe::Part& part : dropped) {
    if (!part.is_reasoning) refuse_dropped(part);
    last_message[part.name] = part.message;
  }
  for (const auto& [name, message] : last_message) {
    for (const Probe::Part& part : probe.dropped(chat_template, message + 1)) {
      if (part.message == message) refuse_dropped(part);
    }
  }
  require(conversation.tools.is_null() || system_prompt_lists_tools(conversation) ||
              !ignores_tools(chat_template, conversation, text),
          "the chat template leaves out \"tools\", so the model would not see that list; ", kOtherTemplate,
          ", or train without it: --ignore-fields tools");
  return !dropped.empty();
}

}  // namespace shoal::data
