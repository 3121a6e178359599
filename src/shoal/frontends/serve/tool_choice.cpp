#include "shoal/frontends/serve/tool_choice.h"

#include <algorithm>
#include <set>

#include "shoal/frontends/serve/body.h"
#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::serve {
namespace {

using text::member;

const Json& name_of_tool(const Json& tool) { return member(member(tool, "function"), "name"); }

bool is_strict(const Json& tool) { return member(tool["function"], "strict") == true; }

void check_tools(const Json& tools) {
  if (!tools.is_null() && !tools.is_array()) refuse_value("tools", tools, "it must be a list");
  for (const Json& tool : tools) {
    if (!name_of_tool(tool).is_string()) {
      refuse_value("tools", tools, R"(each needs a "function" with a "name"; other kinds are not supported)");
    }
    const Json& strict = member(tool["function"], "strict");
    if (!strict.is_null() && !strict.is_boolean())
      refuse_value("tools", tools, R"("strict" must be true or false)");
  }
}

// Returns the tools that the references name, in the order of `tools`.
Json tools_named(const Json& tools, const Json& references, const Json& choice) {
  const std::vector<std::string_view> listed = text::tool_names(tools);
  const std::set<std::string_view> known(listed.begin(), listed.end());
  std::set<Json> names;
  for (const Json& reference : references) {
    const Json& name = name_of_tool(reference);
    if (!name.is_string()) {
      refuse_value("tool_choice", choice,
                   R"(a tool is named as in {"type": "function", "function": {"name": "f"}})");
    }
    if (!known.contains(name.get_ref<const std::string&>())) {
      refuse_value("tool_choice", choice, concat("\"tools\" has none named ", excerpt(name)));
    }
    names.insert(name);
  }
  Json named = Json::array();
  for (const Json& tool : tools) {
    if (names.contains(name_of_tool(tool))) named.push_back(tool);
  }
  return named;
}

}  // namespace

bool ToolChoice::are_all_strict() const { return std::all_of(allowed.begin(), allowed.end(), is_strict); }

bool ToolChoice::needs_grammar() const {
  return is_forced || allowed.size() < tools.size() || std::any_of(allowed.begin(), allowed.end(), is_strict);
}

ToolChoice read_tool_choice(Json tools, const Json& choice, bool allows_several) {
  if (choice == "none" && tools.is_array()) return {};
  check_tools(tools);
  ToolChoice read{.allowed = tools, .is_forced = choice == "required", .allows_several = allows_several};
  if (const Json& type = member(choice, "type"); type == "function") {
    read = {.allowed = tools_named(tools, Json::array({choice}), choice),
            .is_forced = true,
            .allows_several = false};
  } else if (type == "allowed_tools") {
    const Json &mode = member(member(choice, "allowed_tools"), "mode"),
               &references = member(member(choice, "allowed_tools"), "tools");
    if ((mode != "auto" && mode != "required") || !references.is_array()) {
      refuse_value("tool_choice", choice,
                   R"("allowed_tools" needs a list of "tools", and a "mode" of auto or required)");
    }
    read.allowed = tools_named(tools, references, choice);
    read.is_forced = mode == "required";
  } else if (!choice.is_null() && choice != "auto" && choice != "none" && choice != "required") {
    refuse_value("tool_choice", choice, "it must be none, auto, required, a function or allowed_tools");
  }
  if (read.allowed.empty()) {
    if (read.is_forced) refuse_value("tool_choice", choice, "there is no tool to call; list one");
    return {};
  }
  read.tools = std::move(tools);
  return read;
}

}  // namespace shoal::serve
