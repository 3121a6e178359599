#include "shoal/data/chat.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/strings.h"
#include "shoal/data/fields.h"

namespace shoal::data {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kRoles = {{
    {"system", "system"},
    {"developer", "developer"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"model", "assistant"},
    {"function_call", "assistant"},
    {"tool", "tool"},
    {"observation", "tool"},
    {"function", "tool"},
    {"ipython", "ipython"},
}};

// Most templates print any role, so a misspelled "assistant" would silently go untrained.
std::string_view standard_role(const std::string& spelling) {
  for (const auto& [known, role] : kRoles) {
    if (known == spelling) return role;
  }
  reject("the role ", excerpt(spelling), R"( is unknown; use "system", "user", "assistant" or "tool")");
}

// Tools and calls are often stored as JSON inside a string.
Json unpacked(const Json& value, std::string_view name) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return text.empty() ? Json::object() : parse_json(text, concat("the string in \"", name, '"'));
}

Json as_function(Json description) { return {{"type", "function"}, {"function", std::move(description)}}; }

Json read_tools(const Json& row) {
  const Json* field = find_field(row, "tools");
  if (field == nullptr) return nullptr;
  Json tools = unpacked(*field, "tools");
  if (tools.empty()) return nullptr;
  if (!tools.is_array() || !std::all_of(tools.begin(), tools.end(), std::mem_fn(&Json::is_object))) {
    reject("\"tools\" must be a list of objects, not ", excerpt(tools));
  }
  return tools;
}

// The value of ShareGPT's function_call turn: one call or a list of them.
Json read_calls(const Json& value) {
  Json calls = value.is_array() ? value : Json::array({value});
  for (Json& call : calls) {
    if (find_field(call, "name") == nullptr) {
      reject("a function call needs a \"name\", but is ", excerpt(call));
    }
    call = as_function(std::move(call));
  }
  return calls;
}

Json read_content(const Json& message, std::string_view name) {
  const Json* content = find_field(message, name);
  if (content == nullptr && find_field(message, "tool_calls") != nullptr) return nullptr;
  if (content == nullptr || !content->is_array()) return string_field(message, name);
  std::string text;
  for (const Json& part : *content) {
    if (find_field(part, "text") == nullptr) reject("only text can be used, not ", excerpt(part));
    text += string_field(part, "text");
  }
  return text;
}

// Other fields, such as tool_calls and reasoning_content, reach the template as they are.
Json read_message(const Json& given) {
  if (!given.is_object()) reject("expected an object with \"role\" and \"content\", not ", excerpt(given));
  const bool share_gpt = find_field(given, "from") != nullptr;
  const char* role_field = share_gpt ? "from" : "role";
  const char* content_field = share_gpt ? "value" : "content";
  const std::string spelling = to_lower(string_field(given, role_field));

  Json message = {{"role", standard_role(spelling)}, {"content", read_content(given, content_field)}};
  if (spelling == "function_call") {
    message["tool_calls"] = read_calls(unpacked(std::exchange(message["content"], ""), content_field));
  }
  for (const auto& [name, value] : given.items()) {
    // Tables pad messages with empty fields, but templates ask `"tool_calls" in message`.
    if (!value.empty() && name != role_field && name != content_field) message.emplace(name, Json(value));
  }
  return message;
}

// OpenAI's files say so with "weight", and axolotl's with "train".
bool is_excluded(const Json& message) {
  const Json* weight = find_field(message, "weight");
  const Json* train = find_field(message, "train");
  if (weight != nullptr && *weight != 0 && *weight != 1) {
    reject("\"weight\" must be 0 or 1, not ", excerpt(*weight));
  }
  if (train != nullptr && !train->is_boolean())
    reject("\"train\" must be true or false, not ", excerpt(*train));
  return (weight != nullptr && *weight == 0) || (train != nullptr && !train->get<bool>());
}

}  // namespace

Chat::Chat(const Json& row) {
  conversation_.tools = read_tools(row);
  if (const Json* extras = find_field(row, "chat_template_kwargs")) {
    if (!extras->is_object()) reject("\"chat_template_kwargs\" must be an object, not ", excerpt(*extras));
    conversation_.extras = *extras;
  }
  const std::string system = optional_string_field(row, "system");
  if (!system.empty()) add_turn("system", system, false);
}

void Chat::add_turn(std::string_view role, const std::string& content, bool train) {
  add({{"role", role}, {"content", content}}, {.is_response = train});
}

void Chat::add_messages(const Json& row, std::string_view field, bool train) {
  const Json& messages = list_field(row, field);
  for (size_t index = 0; index < messages.size(); ++index) {
    try {
      add(read_message(messages[index]), {.is_response = train, .is_excluded = is_excluded(messages[index])});
    } catch (const InputError& error) {
      reject("message ", index + 1, " of \"", field, "\": ", error.what());
    }
  }
}

void Chat::wrap_bare_tools() {
  for (Json& tool : conversation_.tools) {
    if (find_field(tool, "function") == nullptr) tool = as_function(std::move(tool));
  }
}

std::vector<bool> Chat::trained_turns(TrainOn train_on) const {
  require(train_on != TrainOn::All || !excludes_other_turn_,
          "--train-on all cannot leave out a message that is not the assistant's; ",
          R"(remove its "train" or "weight", or drop the flag)");
  std::vector<bool> trained(assistant_turns_.size());
  for (size_t turn = trained.size(); turn-- > 0;) {
    const auto [is_response, is_excluded] = assistant_turns_[turn];
    trained[turn] = !is_excluded && (is_response || train_on == TrainOn::All);
    if (trained[turn] && train_on == TrainOn::LastResponse) break;
  }
  return trained;
}

void Chat::add(Json message, AssistantTurn turn) {
  Json& messages = conversation_.messages;
  // Some files give the system prompt both as a field and as the first message.
  if (message["role"] == "system" && messages.size() == 1 && messages.front() == message) return;
  if (message["role"] == "assistant") {
    assistant_turns_.push_back(turn);
  } else if (turn.is_excluded) {
    excludes_other_turn_ = true;
  }
  messages.push_back(std::move(message));
}

}  // namespace shoal::data
