#include "shoal/core/strings.h"
#include "shoal/frontends/serve/api_error.h"
#include "shoal/frontends/serve/responses_api/input.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/data/messages.h"

namespace shoal::serve::responses_api {
namespace {

// Returns the value at a dotted path such as "text.format", or null if there is none.
Json setting_at(const Body& body, std::string_view path) {
  const size_t dot = path.find('.');
  const Json* value = data::find_field(body.json(), path.substr(0, dot));
  if (value != nullptr && dot != std::string_view::npos)
    value = data::find_field(*value, path.substr(dot + 1));
  return value != nullptr ? *value : Json();
}

// Every member of these objects changes the reply, so an unknown one is not ignored as a label would be.
void require_object(const Body& body, const char* name, std::initializer_list<std::string_view> members) {
  const Json* object = body.find(name);
  if (object == nullptr) return;
  if (!object->is_object()) body.refuse(name, "it must be an object");
  for (const auto& [member, value] : object->get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(members, member) > 0) continue;
    body.refuse(name, concat(excerpt(member), " is unknown; use any of ", join(members)));
  }
}

// Turns {"type": T, "name": "f"} into {"type": T, T: {"name": "f"}}, which is how the chat protocol writes
// tools, choices of tools and formats.
Json nested(const Json& flat) {
  Json members = Json::object();
  for (const auto& [name, value] : flat.items()) {
    if (name != "type" && !value.is_null()) members[name] = value;
  }
  const std::string type = flat.at("type");
  return {{"type", type}, {type, std::move(members)}};
}

bool has_type(const Json& value, std::string_view type) {
  const Json* given = data::find_field(value, "type");
  return given != nullptr && *given == type;
}

Json nested_functions(const Json& list, const char* field) {
  const auto refuse = [&](const Json& value, std::string_view why) {
    throw ApiError(400, concat('"', field, "\" has ", excerpt(value), ", but ", why), field);
  };
  if (!list.is_array()) refuse(list, "tools must be in a list");
  Json functions = Json::array();
  for (const Json& tool : list) {
    if (!has_type(tool, "function")) refuse(tool, R"(only tools of the "type" "function" are supported)");
    if (!tool.value("name", Json()).is_string())
      refuse(tool, R"(a function needs a "name" beside its "type")");
    for (const char* name : {"async", "defer_loading"}) {
      if (tool.value(name, Json()) == true) refuse(tool, concat('"', name, "\" is not supported"));
    }
    const Json callers = tool.value("allowed_callers", Json());
    if (!callers.is_null() && std::find(callers.begin(), callers.end(), "direct") == callers.end()) {
      refuse(tool, R"("allowed_callers" must have "direct", as only the model calls tools)");
    }
    functions.push_back(nested(tool));
  }
  return functions;
}

}  // namespace

Json read_tools(const Body& body) {
  const Json* tools = body.find("tools");
  return tools != nullptr ? nested_functions(*tools, "tools") : Json();
}

Json read_tool_choice(const Body& body) {
  const Json* choice = body.find("tool_choice");
  if (choice == nullptr) return nullptr;
  if (!choice->is_object()) return *choice;
  if (!has_type(*choice, "allowed_tools")) return nested_functions(Json::array({*choice}), "tool_choice")[0];
  Json allowed = *choice;
  allowed["tools"] = nested_functions(choice->value("tools", Json()), "tool_choice");
  return nested(allowed);
}

Json read_response_format(const Body& body) {
  require_object(body, "text", {"format", "verbosity"});
  Json format = setting_at(body, "text.format");
  if (!has_type(format, "json_schema")) return format;
  if (!format.value("schema", Json()).is_object())
    refuse_value("text.format", format, R"(it needs a "schema" beside its "type")");
  return nested(format);
}

Json read_reasoning_effort(const Body& body) {
  require_object(body, "reasoning",
                 {"effort", "summary", "context", "experimental", "generate_summary", "mode"});
  return setting_at(body, "reasoning.effort");
}

bool wants_logprobs(const Body& body) {
  constexpr std::string_view kLogprobs = "message.output_text.logprobs";
  // These belong to items that never occur here. Reasoning is sent as text, so it needs no encrypted copy.
  constexpr std::array<std::string_view, 7> kWithoutEffect = {
      "code_interpreter_call.outputs", "computer_call_output.output.image_url",
      "file_search_call.results",      "message.input_image.image_url",
      "reasoning.encrypted_content",   "web_search_call.action.sources",
      "web_search_call.results"};
  if (body.find("include") == nullptr) return false;
  const std::vector<std::string> names = body.strings("include");
  for (const std::string& name : names) {
    if (name != kLogprobs && std::ranges::count(kWithoutEffect, name) == 0) {
      body.refuse("include", concat(excerpt(name), " is not supported"));
    }
  }
  return std::ranges::count(names, kLogprobs) > 0;
}

void refuse_foreign_fields(const Body& body) {
  constexpr const char* kStateless = "this server stores nothing; send the whole conversation in \"input\"";
  constexpr const char* kUnsupported = "that is not supported; leave it out";
  constexpr const char* kNoSummary = "reasoning is sent whole, in its item's \"content\"; use \"auto\"";
  struct Field {
    const char* path;
    Json no_op;  // A value that asks for nothing, as null does.
    const char* why;
  };
  static const Field fields[] = {
      {"previous_response_id", "", kStateless},
      {"conversation", "", kStateless},
      {"previous_input_messages", Json::array(), "here they belong in \"input\""},
      {"prompt", {}, kStateless},
      {"store", false, "this server stores nothing; send false"},
      {"background", false, kUnsupported},
      {"context_management", Json::array(), kUnsupported},
      {"enable_response_messages", false, kUnsupported},
      {"moderation", {}, kUnsupported},
      {"prompt_cache_options.prewarm", false, kUnsupported},
      {"truncation", "disabled", "the input is never shortened; use \"disabled\""},
      {"text.verbosity", "medium", kUnsupported},
      {"reasoning.context", "auto", "the chat template decides which reasoning it prints; use \"auto\""},
      {"reasoning.experimental", Json::object(), kUnsupported},
      {"reasoning.generate_summary", "auto", kNoSummary},
      {"reasoning.mode", "standard", kUnsupported},
      {"reasoning.summary", "auto", kNoSummary},
      {"best_of", 1, "a response has one reply"},
      {"echo", false, "only /v1/completions supports that"},
      {"include_reasoning", true, "only /v1/chat/completions supports that"},
      {"logprobs", false, R"(here that is "include": ["message.output_text.logprobs"])"},
      {"max_completion_tokens", {}, "here that is \"max_output_tokens\""},
      {"max_new_tokens", {}, "here that is \"max_output_tokens\""},
      {"max_tokens", {}, "here that is \"max_output_tokens\""},
      {"messages", Json::array(), "here that is \"input\""},
      {"n", 1, "a response has one reply"},
      {"reasoning_effort", "", "here that is \"reasoning.effort\""},
      {"response_format", {}, "here that is \"text.format\""}};
  for (const auto& [path, no_op, why] : fields) {
    const Json value = setting_at(body, path);
    if (!value.is_null() && value != no_op) refuse_value(path, value, why);
  }
}

}  // namespace shoal::serve::responses_api
