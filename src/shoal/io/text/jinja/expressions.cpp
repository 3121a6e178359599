// The interpreter's expressions and calls.

#include <algorithm>

#include "shoal/io/text/jinja/interpreter.h"
#include "shoal/io/text/jinja/operators.h"
#include "shoal/io/text/jinja/print.h"

namespace shoal::text::jinja {
namespace {

[[noreturn]] void refuse_call(const Value& function) {
  const auto* undefined = function.get<Value::Undefined>();
  const std::string_view name = undefined && undefined->name ? *undefined->name : std::string_view();
  require(!changes_a_list(name) && !changes_a_mapping(name), "cannot call '", name,
          "': as in transformers, a template cannot change a list or a mapping");
  reject("cannot call ", function.describe());
}

// Removes the argument of that name, if there is one.
std::optional<Value> take_named(Entries& named, const std::string& name, Budget& budget) {
  const auto has_name = [&](const auto& entry) { return equal(entry.first, Value::borrow(name), budget); };
  const auto found = std::ranges::find_if(named, has_name);
  if (found == named.end()) return std::nullopt;
  Value value = std::move(found->second);
  budget.spend(named.size());
  named.erase(found);
  return value;
}

}  // namespace

Value Interpreter::evaluate(const Expression& expression) {
  using Kind = Expression::Kind;
  const Nesting nesting(runtime_.depth, kMaxEvaluationDepth);
  budget_.spend(1);
  const std::vector<Expression>& operands = expression.operands;
  switch (expression.kind) {
    case Kind::Constant:
      return expression.constant;
    case Kind::String:
      return Value::borrow(expression.text);
    case Kind::Variable:
      return variables_.look_up(expression.slot, budget_);
    case Kind::List:
    case Kind::Tuple:
    case Kind::Mapping:
      return make_collection(expression);
    case Kind::Attribute:
    case Kind::Item:
      return access(expression);
    case Kind::Slice: {
      const Items parts = evaluate_all(operands);
      line_ = expression.line;
      return slice_of(parts[0], parts[1], parts[2], parts[3], budget_);
    }
    case Kind::Not:
      return !evaluate(operands[0]).truthy();
    case Kind::Negative:
      return negate(evaluate(operands[0]), budget_);
    case Kind::And:
    case Kind::Or: {
      Value left = evaluate(operands[0]);
      return left.truthy() == (expression.kind == Kind::Or) ? std::move(left) : evaluate(operands[1]);
    }
    case Kind::Operation:
      return apply_operators(expression);
    case Kind::Conditional:
      return evaluate(operands[evaluate(operands[0]).truthy() ? 1 : 2]);
    default:
      return call(expression);
  }
}

Items Interpreter::evaluate_all(std::span<const Expression> expressions) {
  Items values;
  values.reserve(expressions.size());
  for (const Expression& expression : expressions) values.push_back(evaluate(expression));
  return values;
}

Value Interpreter::apply_operators(const Expression& expression) {
  Value left = evaluate(expression.operands[0]);
  for (size_t at = 0;; ++at) {
    Value right = evaluate(expression.operands[at + 1]);
    line_ = expression.line;
    const Operator operation = expression.operators[at];
    if (operation == Operator::Concatenate && variables_.autoescape() &&
        (left.is_markup() || right.is_markup())) {
      return operate(Operator::Add, escape(left, budget_), escape(right, budget_), budget_);
    }
    Value result = operate(operation, left, right, budget_);
    if (at + 1 == expression.operators.size() || !result.truthy()) return result;
    left = std::move(right);
  }
}

Value Interpreter::make_collection(const Expression& expression) {
  Items parts = evaluate_all(expression.operands);
  if (expression.kind != Expression::Kind::Mapping) {
    const Flavor flavor = expression.kind == Expression::Kind::List ? Flavor::List : Flavor::Tuple;
    return paid({std::move(parts), flavor}, budget_);
  }
  Entries entries;
  for (size_t at = 0; at < parts.size(); at += 2) set_entry(entries, parts[at], parts[at + 1], budget_);
  return paid(std::move(entries), budget_);
}

Value Interpreter::access(const Expression& expression) {
  const bool is_dot = expression.kind == Expression::Kind::Attribute;
  const Expression& naming = is_dot ? expression : expression.operands[1];
  const Value object = evaluate(expression.operands[0]);
  const Value key = is_dot ? Value::borrow(expression.text) : evaluate(naming);
  line_ = expression.line;
  Value found = (is_dot ? attribute_of : subscript_of)(object, key, budget_);
  if (found.is<Value::Undefined>() && (is_dot || naming.kind == Expression::Kind::String)) {
    return Value::Undefined{&naming.text};
  }
  return found;
}

Arguments Interpreter::arguments_of(const Expression& expression) {
  Arguments arguments;
  for (size_t at = 0; at < expression.keywords.size(); ++at) {
    const std::string& keyword = expression.keywords[at];
    Value value = evaluate(expression.operands[at + 1]);
    if (keyword.empty()) {
      arguments.positional.push_back(std::move(value));
    } else if (keyword == "*") {
      for (Value& item : iterate(value, budget_)) arguments.positional.push_back(std::move(item));
    } else if (keyword == "**") {
      if (!value.mapping()) reject("expected a mapping after '**' but got ", value.describe());
      for (const auto& [name, item] : value.mapping()->entries) {
        budget_.spend(2);
        const std::string& word = name.as_string();
        require(!find_entry(arguments.named, name, budget_), "the argument '", word, "' is given twice");
        arguments.named.emplace_back(name, item);
      }
    } else {
      arguments.named.emplace_back(Value::borrow(keyword), std::move(value));
    }
  }
  return arguments;
}

Value Interpreter::call(const Expression& expression, const Statement* call_block) {
  const Value first = evaluate(expression.operands[0]);
  Arguments arguments = arguments_of(expression);
  if (call_block) arguments.named.emplace_back("caller", Value::Macro{call_block, variables_.scope()});
  line_ = expression.line;
  runtime_.autoescape = variables_.autoescape();
  if (expression.kind == Expression::Kind::Builtin) {
    require(expression.builtin != nullptr, expression.text);
    return invoke(*expression.builtin, first, std::move(arguments), runtime_);
  }
  if (const auto* method = first.get<Value::Method>()) {
    return invoke(*method->function, *method->subject, std::move(arguments), runtime_);
  }
  if (const auto* function = first.get<const Builtin*>()) {
    return invoke(**function, {}, std::move(arguments), runtime_);
  }
  if (const auto* macro = first.get<Value::Macro>()) return call_macro(*macro, std::move(arguments));
  if (!first.is<Loop*>()) refuse_call(first);
  require(arguments.positional.size() == 1 && arguments.named.empty(), "'loop' takes one argument");
  return (*first.get<Loop*>())->recurse(arguments.positional[0]);
}

Value Interpreter::call_macro(const Value::Macro& macro, Arguments arguments) {
  return capture([&] {
    variables_.in_scope(macro.scope, [&] {
      bind_parameters(*macro.definition, std::move(arguments));
      return execute(macro.definition->body);
    });
  });
}

void Interpreter::bind_parameters(const Statement& macro, Arguments arguments) {
  auto& [positional, named] = arguments;
  const auto bind_named = [&](Slot slot, const std::optional<Expression>& fallback) {
    const std::string& name = program_.names[slot];
    std::optional<Value> given = take_named(named, name, budget_);
    variables_.bind(slot,
                    given ? *std::move(given) : (fallback ? evaluate(*fallback) : Value::Undefined{&name}));
  };
  auto next = positional.begin();
  for (const Parameter& parameter : macro.parameters) {
    budget_.spend(1);
    if (next != positional.end()) {
      variables_.bind(parameter.slot, std::move(*next++));
    } else {
      bind_named(parameter.slot, parameter.fallback);
    }
  }
  if (macro.takes_caller) bind_named(Program::kCallerSlot, std::nullopt);
  require((macro.takes_varargs || next == positional.end()) && (macro.takes_kwargs || named.empty()),
          "the macro '", macro.name, "' is given an argument that it does not take");
  if (macro.takes_varargs) {
    variables_.bind(Program::kVarargsSlot, paid({Items(next, positional.end()), Flavor::Tuple}, budget_));
  }
  if (macro.takes_kwargs) variables_.bind(Program::kKwargsSlot, paid(std::move(named), budget_));
}

}  // namespace shoal::text::jinja
