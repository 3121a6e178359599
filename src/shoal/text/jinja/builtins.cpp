#include "shoal/text/jinja/builtins.h"

#include <algorithm>

namespace shoal::text::jinja {

Value invoke(const Builtin& builtin, const Value& subject, Arguments arguments, Runtime& runtime) {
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
    if (index < kMaxParameters) {
      require(!call.bound[index], "'", builtin.name, "' is given '", parameters[index], "' twice");
      call.bound[index] = std::move(argument);
    } else {
      if (!builtin.takes_rest) unsupported("the argument '", name.as_string(), "' of '", builtin.name, "'");
      call.rest.named.emplace_back(std::move(name), std::move(argument));
    }
  }
  for (size_t index = 0; index < builtin.num_required; ++index) {
    require(call.bound[index].has_value(), "'", builtin.name, "' needs the argument '", parameters[index],
            "'");
  }
  runtime.budget.spend(1);
  return builtin.function(call);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace shoal::text::jinja
