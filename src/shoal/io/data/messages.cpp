#include "shoal/io/data/messages.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/fields.h"

namespace shoal::data {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 14> kRoles = {{
    {"system", "system"},
    {"developer", "developer"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"model", "assistant"},
    {"function_call", "assistant"},
    {"tool_call", "assistant"},
    {"tool", "tool"},
    {"observation", "tool"},
    {"function", "tool"},
    {"tool_response", "tool"},
    {"ipython", "ipython"},
}};

// Most templates print any role, so a misspelled "assistant" would silently go untrained.
std::string_view standard_role(const std::string& spelling) {
  for (const auto& [known, role] : kRoles) {
    if (known == spelling) return role;
  }
  reject("the role ", excerpt(spelling), R"( is unknown; use "system", "user", "assistant" or "tool")");
}

// `value` is one bare call or a list of them, perhaps as a string of JSON.
void add_calls(Json& message, const Json& value, std::string_view name) {
  const Json given = parse_if_string(value, name);
  for (const Json& call : given.is_array() ? given : Json::array({given})) {
    if (find_field(call, "name") == nullptr)
      reject("a function call needs a \"name\", but is ", excerpt(call));
    message["tool_calls"].push_back(as_function(call));
  }
}

void add_parts(Json& message, const Json& parts, std::string_view separator) {
  std::vector<std::string_view> texts, thoughts;
  for (const Json& part : parts) {
    if (part.is_string()) {
      texts.emplace_back(part.get_ref<const std::string&>());
      continue;
    }
    const std::string type = optional_string_field(part, "type");
    const char* field = "text";
    for (const char* other : {"value", "content", "thinking"}) {
      if (find_field(part, field) == nullptr) field = other;
    }
    const bool is_text = type.empty() || type == "text" || type == "input_text" || type == "output_text";
    const bool is_thought = type == "reasoning" || type == "thinking";
    if (find_field(part, field) == nullptr || !(is_text || is_thought || type == "tool_call")) {
      reject("only text can be used, not ", excerpt(part));
    }
    require(!is_excluded(part), "a part of a message cannot be left out of the loss; mark the whole message");
    if (type == "tool_call") {
      add_calls(message, part[field], field);
    } else {
      (is_text ? texts : thoughts).emplace_back(string_field(part, field));
    }
  }
  message["content"] = join(texts, separator);
  if (!thoughts.empty()) message["reasoning_content"] = join(thoughts, separator);
}

// A switch may be written as a boolean, or as a weight of 0 or 1.
std::optional<bool> switch_field(const Json& message, std::string_view name) {
  const Json* value = find_field(message, name);
  if (value == nullptr) return std::nullopt;
  if (value->is_boolean()) return value->get<bool>();
  if (*value != 0 && *value != 1) {
    reject('"', name, "\" must be 0 or 1, or true or false, not ", excerpt(*value),
           "; a message is either trained or not. To train it anyway, add --ignore-fields ", name);
  }
  return *value == 1;
}

}  // namespace

Json read_message(const Json& given, std::string_view part_separator) {
  if (!given.is_object()) reject("expected an object with \"role\" and \"content\", not ", excerpt(given));
  refuse_media(given);
  const bool share_gpt = find_field(given, "from") != nullptr;
  const char* role_field = share_gpt ? "from" : "role";
  const char* content_field = share_gpt ? "value" : "content";
  const std::string spelling = to_lower(string_field(given, role_field));

  Json message = {{"role", standard_role(spelling)}, {"content", nullptr}};
  for (const auto& [name, value] : given.items()) {
    // Tables pad messages with empty fields, but templates ask `"tool_calls" in message`.
    if (value.empty() || is_absent(value) || name == role_field || name == content_field) continue;
    if (name != "tool_calls") {
      message.emplace(name, Json(value));
    } else if (Json calls = parse_if_string(value, name); !calls.empty()) {
      if (!calls.is_array()) reject("\"tool_calls\" must be a list, not ", excerpt(calls));
      message[name] = std::move(calls);
    }
  }
  // OpenAI's older spelling of one call.
  if (has_content(given, "function_call") && !message.contains("tool_calls")) {
    add_calls(message, given["function_call"], "function_call");
  }

  const Json* content = find_field(given, content_field);
  if (content != nullptr && (spelling == "function_call" || spelling == "tool_call")) {
    add_calls(message, *content, content_field);
    message["content"] = "";
  } else if (content != nullptr && content->is_array()) {
    add_parts(message, *content, part_separator);
  } else if (content != nullptr || !message.contains("tool_calls")) {
    message["content"] = string_field(given, content_field);
  }
  return message;
}

bool is_excluded(const Json& message) {
  for (const char* name : {"mask", "train_detail", "training_detail"}) {
    // Projects disagree on whether a true "mask" is trained, and the other two mark parts of a message.
    require(find_field(message, name) == nullptr, '"', name, R"(" is not supported; write "weight": 0 on )",
            "the messages that are not to be trained, and add --ignore-fields ", name);
  }
  bool excluded = false;
  for (const char* name :
       {"weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "has_loss",
        "compute_loss", "calculate_loss", "train", "training", "trainable", "train_on_turn", "learn"}) {
    if (switch_field(message, name) == false) excluded = true;
  }
  for (const char* name : {"masked", "ignore", "ignore_loss", "no_loss"}) {
    if (switch_field(message, name) == true) excluded = true;
  }
  const Json* label = find_field(message, "label");  // A label that is not a boolean is only metadata.
  return excluded || (label != nullptr && *label == false);
}

bool looks_like_messages(std::string_view text) {
  std::string start(text.substr(0, 64));
  std::erase_if(start,
                [](char letter) { return std::string_view(" \n\"'").find(letter) != std::string::npos; });
  if (start.starts_with("[{content:")) return text.find("role") != std::string::npos;
  if (start.starts_with('[')) start.erase(0, 1);
  // The speaker tells a message from other JSON, such as {"from": "Oslo", "to": "Bergen"}.
  return std::ranges::any_of(std::array{"{role:system", "{role:developer", "{role:user", "{role:assistant",
                                        "{from:system", "{from:human", "{from:gpt", "{from:function_call"},
                             [&](const std::string& form) {
                               return start.starts_with(form + ',') || start.starts_with(form + '}');
                             });
}

Json parse_if_string(const Json& value, std::string_view name) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return text.empty() ? Json::object() : parse_json(text, concat("the string in \"", name, '"'));
}

Json as_function(Json description) { return {{"type", "function"}, {"function", std::move(description)}}; }

}  // namespace shoal::data
