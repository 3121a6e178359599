#include "shoal/io/text/jinja/builtins.h"

#include <algorithm>

#include "shoal/io/text/jinja/builtins/tables.h"

namespace shoal::text::jinja {
namespace {

const Builtin* find_in(std::initializer_list<Table> tables, std::string_view name) {
  for (const Table table : tables) {
    const auto found = std::ranges::find(table, name, &Builtin::name);
    if (found != table.end()) return &*found;
  }
  return nullptr;
}

const Builtin* find_string_method(std::string_view name) {
  return find_in({splitting_methods(), searching_methods(), layout_methods(), character_methods()}, name);
}

}  // namespace

Value invoke(const Builtin& builtin, const Value& subject, Arguments arguments, Runtime& runtime) {
  const Nesting nesting(runtime.depth, kMaxEvaluationDepth);
  runtime.budget.spend(1 + arguments.positional.size() + arguments.named.size());
  Call call{.subject = subject, .runtime = runtime, .budget = runtime.budget};
  const auto& parameters = builtin.parameters;
  size_t position = 0;
  for (Value& argument : arguments.positional) {
    if (position < kMaxParameters && !parameters[position].empty()) {
      call.bound[position++] = std::move(argument);
    } else {
      require(builtin.takes_rest, "'", builtin.name, "' takes at most ", position, " arguments");
      call.rest.positional.push_back(std::move(argument));
    }
  }
  for (auto& [name, argument] : arguments.named) {
    const size_t index = std::ranges::find(parameters, name.as_string()) - parameters.begin();
    if (index < kMaxParameters && !parameters[index].empty()) {
      require(!call.bound[index], "'", builtin.name, "' is given '", parameters[index], "' twice");
      call.bound[index] = std::move(argument);
    } else {
      require(builtin.takes_rest, "'", builtin.name, "' has no argument '", name.as_string(), "'");
      call.rest.named.emplace_back(std::move(name), std::move(argument));
    }
  }
  for (size_t index = 0; index < builtin.num_required; ++index) {
    require(call.bound[index].has_value(), "'", builtin.name, "' needs the argument '", parameters[index],
            "'");
  }
  return builtin.function(call);
}

Value invoke_string_method(std::string_view name, const Value& subject, Items arguments, Runtime& runtime) {
  return invoke(*find_string_method(name), subject, {.positional = std::move(arguments)}, runtime);
}

const Builtin* find_global(std::string_view name) { return find_in({global_functions()}, name); }

const Builtin* find_filter(std::string_view name) {
  return find_in({sequence_filters(), sorting_filters(), text_filters(), number_filters(), html_filters()},
                 name);
}

const Builtin* find_test(std::string_view name) { return find_in({predicates()}, name); }

const Builtin* find_method(const Value& object, std::string_view name) {
  return object.string() ? find_string_method(name) : find_in({methods_of(object)}, name);
}

std::string no_such(std::string_view kind, std::string_view name) {
  return concat("neither Jinja nor transformers has the ", kind, " '", name, "'");
}

bool changes_a_mapping(std::string_view method) {
  constexpr std::string_view kMethods[] = {"clear", "pop", "popitem", "setdefault", "update"};
  return std::ranges::count(kMethods, method) > 0;
}

bool changes_a_list(std::string_view method) {
  constexpr std::string_view kMethods[] = {"append", "clear",  "extend",  "insert",
                                           "pop",    "remove", "reverse", "sort"};
  return std::ranges::count(kMethods, method) > 0;
}

}  // namespace shoal::text::jinja
