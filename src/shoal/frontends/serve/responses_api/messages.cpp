#include <set>

#include "shoal/core/strings.h"
#include "shoal/frontends/serve/api_error.h"
#include "shoal/frontends/serve/responses_api/input.h"
#include "shoal/io/data/fields.h"

namespace shoal::serve::responses_api {
namespace {

using data::find_field;
using data::optional_string_field;
using data::string_field;

// The field is a string or a list of parts, which a newline joins as in the chat protocol.
std::string text_in(const Json& item, const char* field) {
  constexpr std::array<std::string_view, 5> kTextTypes = {"input_text", "output_text", "text",
                                                          "reasoning_text", "summary_text"};
  if (!data::required_field(item, field).is_array()) return string_field(item, field);
  std::vector<std::string_view> texts;
  for (const Json& part : data::list_field(item, field)) {
    const std::string type = optional_string_field(part, "type");
    require(type == "refusal" || std::ranges::count(kTextTypes, type) > 0, "only text can be used, not ",
            excerpt(part));
    texts.emplace_back(string_field(part, type == "refusal" ? "refusal" : "text"));
  }
  return join(texts, "\n");
}

void append_text(Json& text, std::string_view more) {
  if (text.is_null()) text = "";
  text.get_ref<std::string&>() += more;
}

// Collects items into messages. One reply is several items, for its reasoning, its text and each call, but a
// chat template expects them in one message.
class MessageList {
 public:
  void add_message(const std::string& role, std::string text) {
    if (role == "assistant") {
      if (std::exchange(ends_with_text_, true)) begin_message(role, "");
      return append_text(reply()["content"], text);
    }
    const bool is_system = role == "system" || role == "developer";
    require(is_system || role == "user", "the role ", excerpt(role),
            " is unknown; use system, developer, user or assistant");
    ends_with_text_ = false;
    // Many templates print only one system message, so those at the start are joined.
    if (is_system && messages_.size() == 1 && messages_.front()["role"] == "system") {
      return append_text(messages_.front()["content"], "\n\n" + text);
    }
    begin_message(is_system ? "system" : role, std::move(text));
  }

  void add_item(const Json& item) {
    require(item.is_object(), "it must be an object, not ", excerpt(item));
    const std::string type = optional_string_field(item, "type");
    const bool has_role = find_field(item, "role") != nullptr;
    if (type == "item_reference" || (type.empty() && !has_role && item.contains("id"))) {
      reject("an \"item_reference\" is not supported, as this server stores nothing; send the item itself, ",
             "which clients do under \"store\": false");
    }
    if (type.empty() || type == "message") {
      require(item.value("tool_calls", Json()).empty(),
              R"("tool_calls" is the chat route's field; here each call is a "function_call" item)");
      return add_message(string_field(item, "role"), text_in(item, "content"));
    }
    ends_with_text_ = false;
    if (type == "reasoning") return add_reasoning(item);
    if (type == "function_call") return add_call(item);
    if (type == "function_call_output") return add_result(item);
    reject("the type ", excerpt(type),
           " is not supported; use message, reasoning, function_call or function_call_output");
  }

  Json take() { return std::move(messages_); }

 private:
  void begin_message(const std::string& role, std::string text) {
    messages_.push_back({{"role", role}, {"content", std::move(text)}});
  }

  Json& reply() {
    if (messages_.empty() || messages_.back()["role"] != "assistant") begin_message("assistant", "");
    return messages_.back();
  }

  // Some clients keep reasoning only in the summary.
  void add_reasoning(const Json& item) {
    for (const char* field : {"content", "summary"}) {
      const std::string text = find_field(item, field) != nullptr ? text_in(item, field) : "";
      if (!text.empty()) return append_text(reply()["reasoning_content"], text);
    }
    require(optional_string_field(item, "encrypted_content").empty(),
            "its \"encrypted_content\" is another server's and cannot be read; leave the item out");
  }

  void add_call(const Json& item) {
    const std::string& id = string_field(item, "call_id");
    call_ids_.insert(id);
    const Json function = {{"name", string_field(item, "name")},
                           {"arguments", string_field(item, "arguments")}};
    reply()["tool_calls"].push_back({{"id", id}, {"type", "function"}, {"function", function}});
  }

  void add_result(const Json& item) {
    const std::string& id = string_field(item, "call_id");
    require(call_ids_.contains(id), "no earlier \"function_call\" has the \"call_id\" ", excerpt(id),
            "; this server stores nothing, so send the call too");
    begin_message("tool", text_in(item, "output"));
    messages_.back()["tool_call_id"] = id;
  }

  Json messages_ = Json::array();
  std::set<std::string> call_ids_;
  bool ends_with_text_ = false;  // The last item was the assistant's text, so another is a new message.
};

}  // namespace

Json read_input(const Body& body) {
  MessageList list;
  if (const Json* instructions = body.find("instructions"); instructions != nullptr && *instructions != "") {
    if (!instructions->is_string()) body.refuse("instructions", "it must be a string");
    list.add_message("system", *instructions);
  }
  const Json& input = body.get("input");
  if (input.is_string()) {
    list.add_message("user", input);
    return list.take();
  }
  if (!input.is_array()) body.refuse("input", "it must be a string or a list of items");
  for (size_t index = 0; index < input.size(); ++index) {
    try {
      list.add_item(input[index]);
    } catch (const InputError& error) {
      throw ApiError(400, concat("item ", index + 1, " of \"input\": ", error.what()), "input");
    }
  }
  Json messages = list.take();
  if (messages.empty()) body.refuse("input", "it must hold at least one message");
  return messages;
}

}  // namespace shoal::serve::responses_api
