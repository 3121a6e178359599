#include "shoal/text/jinja/evaluator.h"

#include <algorithm>

#include "shoal/text/jinja/builtins.h"
#include "shoal/text/jinja/loop.h"
#include "shoal/text/jinja/print.h"

namespace shoal::text::jinja {
namespace {

enum class Flow { Next, Break, Continue };

// Serves one rendering, and is dropped after any error, so nothing is restored on that path.
class Evaluator {
 public:
  Evaluator(const Program& program, const Entries& variables, const std::tm& now)
      : program_(program), runtime_{.now = now}, budget_(runtime_.budget) {
    globals_.reserve(program.names.size());
    for (const std::string& name : program.names) {
      const Value* given = find_entry(variables, std::string_view(name));
      const Builtin* function = given ? nullptr : find_global(name);
      globals_.push_back(given ? *given : (function ? Value(function) : Value::Undefined{&name}));
    }
  }

  Rendering run() && {
    try {
      execute(program_.body);
    } catch (const InputError& error) {
      reject(program_.origin, " line ", line_, ": ", error.what());
    }
    return std::move(result_);
  }

 private:
  // Variables

  const Value& look_up(Slot slot) {
    budget_.scan(locals_.size() - frame_);
    for (size_t at = locals_.size(); at > frame_; --at) {
      if (locals_[at - 1].first == slot) return locals_[at - 1].second;
    }
    return globals_[slot];
  }

  // A scope runs each of its statements at most once, so a second assignment can simply hide the first.
  void bind(Slot slot, Value value) {
    if (num_scopes_ == 0) {
      globals_[slot] = std::move(value);
    } else {
      locals_.emplace_back(slot, std::move(value));
    }
  }

  template <typename Work>
  auto in_scope(const Work& work) {
    const size_t num_outer = locals_.size();
    ++num_scopes_;
    auto result = work();
    --num_scopes_;
    locals_.resize(num_outer);
    return result;
  }

  void assign(const Target& target, Value value) {
    if (!target.attribute.empty()) {
      const Value& owner = look_up(target.slots[0]);
      if (!owner.is<Namespace*>()) {
        reject("cannot set an attribute of ", owner.describe(), ", only of a namespace");
      }
      set_entry((*owner.get<Namespace*>())->entries, Value::borrow(target.attribute), std::move(value),
                budget_);
    } else if (target.unpacks) {
      Items items = iterate(value, budget_);
      const size_t count = target.slots.size();
      require(items.size() == count, "cannot unpack ", items.size(), " values into ", count, " names");
      for (size_t index = 0; index < count; ++index) bind(target.slots[index], std::move(items[index]));
    } else {
      bind(target.slots[0], std::move(value));
    }
  }

  // Statements

  bool is_capturing() const { return out_ != &result_.text; }

  Flow execute(const Body& body) {
    const Nesting nesting(depth_, kMaxEvaluationDepth);
    for (const Statement& statement : body) {
      line_ = statement.line;
      budget_.spend(1);
      if (const Flow flow = execute(statement); flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  Flow execute(const Statement& statement) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::Output:
        print(evaluate(*statement.value), *out_, budget_);
        break;
      case Kind::If:
        for (const Branch& branch : statement.branches) {
          if (evaluate(branch.condition).truthy()) return execute(branch.body);
        }
        return execute(statement.otherwise);
      case Kind::For:
        return execute_loop(statement);
      case Kind::Set:
        assign(statement.target, evaluate(*statement.value));
        break;
      case Kind::SetBlock:
        assign(statement.target, in_scope([&] { return capture(statement.body); }));
        break;
      case Kind::Macro:
        assign(statement.target, Value::Macro{&statement});
        break;
      case Kind::Generation:
        execute_generation(statement.body);
        break;
      case Kind::Break:
        return Flow::Break;
      case Kind::Continue:
        return Flow::Continue;
    }
    return Flow::Next;
  }

  Loop::Filter filter_of(const Statement& statement) {
    if (!statement.filter) return nullptr;
    return [this, &statement, frame = frame_, num_outer = locals_.size()](const Value& item) {
      // `loop.last` runs the filter from inside the body, whose variables it must not see.
      const size_t inner_frame = std::exchange(frame_, locals_.size());
      const bool keeps = in_scope([&] {
        budget_.scan(4 * (num_outer - frame));
        for (size_t at = frame; at < num_outer; ++at) bind(locals_[at].first, locals_[at].second);
        assign(statement.target, item);
        return evaluate(*statement.filter).truthy();
      });
      frame_ = inner_frame;
      return keeps;
    };
  }

  Flow execute_loop(const Statement& statement) {
    budget_.spend(3);  // The Loop is kept until the rendering ends.
    Loop& loop = loops_.emplace_back(iterate(evaluate(*statement.value), budget_), filter_of(statement));
    bool completed_a_pass = false;
    for (Flow flow = Flow::Next; flow != Flow::Break && loop.advance();) {
      const Value item = loop.current();
      const size_t begin = out_->size();
      flow = in_scope([&] {
        assign(statement.target, item);
        bind(Program::kLoopSlot, &loop);
        return execute(statement.body);
      });
      completed_a_pass |= flow == Flow::Next;
      if (item.mapping() && !is_capturing() && out_->size() > begin) {
        result_.passes.push_back({item.mapping(), {begin, out_->size()}});
      }
    }
    loop.finish();
    // Jinja also runs `else` when every pass left by `break` or `continue`.
    return completed_a_pass ? Flow::Next : in_scope([&] { return execute(statement.otherwise); });
  }

  void execute_generation(const Body& body) {
    const size_t begin = out_->size();
    in_scope([&] { return execute(body); });
    if (is_capturing()) {
      result_.captured_generation = true;
    } else {
      result_.generations.emplace_back(begin, out_->size());
    }
  }

  Value capture(const Body& body) {
    std::string text;
    std::string* const outer = std::exchange(out_, &text);
    execute(body);
    out_ = outer;
    return paid(std::move(text), budget_);
  }

  // Expressions

  Value evaluate(const Expression& expression) {
    using Kind = Expression::Kind;
    const Nesting nesting(depth_, kMaxEvaluationDepth);
    budget_.spend(1);
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Kind::Constant:
        return expression.constant;
      case Kind::String:
        return Value::borrow(expression.text);
      case Kind::Variable:
        return look_up(expression.slot);
      case Kind::List:
      case Kind::Tuple:
        return make_sequence(expression);
      case Kind::Mapping:
        return make_mapping(operands);
      case Kind::Attribute:
      case Kind::Item:
        return access(expression);
      case Kind::Slice:
        return slice(expression);
      case Kind::Not:
        return !evaluate(operands[0]).truthy();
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

  Value apply_operators(const Expression& expression) {
    Value left = evaluate(expression.operands[0]);
    for (size_t at = 0;; ++at) {
      Value right = evaluate(expression.operands[at + 1]);
      line_ = expression.line;
      Value result = operate(expression.operators[at], left, right, budget_);
      if (at + 1 == expression.operators.size() || !result.truthy()) return result;
      left = std::move(right);
    }
  }

  Items evaluate_all(std::span<const Expression> expressions) {
    Items values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression));
    return values;
  }

  Value make_sequence(const Expression& expression) {
    const Flavor flavor = expression.kind == Expression::Kind::List ? Flavor::List : Flavor::Tuple;
    return paid({evaluate_all(expression.operands), flavor}, budget_);
  }

  Value make_mapping(const std::vector<Expression>& operands) {
    const Items parts = evaluate_all(operands);
    Entries entries;
    for (size_t at = 0; at < parts.size(); at += 2) set_entry(entries, parts[at], parts[at + 1], budget_);
    return paid(std::move(entries), budget_);
  }

  Value slice(const Expression& expression) {
    const Items parts = evaluate_all(expression.operands);
    line_ = expression.line;
    return slice_of(parts[0], parts[1], parts[2], parts[3], budget_);
  }

  // `a.b` tries a method and then a key; `a['b']` tries them the other way round.
  Value access(const Expression& expression) {
    const bool is_dot = expression.kind == Expression::Kind::Attribute;
    const Expression& naming = is_dot ? expression : expression.operands[1];
    const Value object = evaluate(expression.operands[0]);
    const Value key = is_dot ? Value::borrow(expression.text) : evaluate(naming);
    line_ = expression.line;
    if (object.is<Loop*>()) return (*object.get<Loop*>())->attribute(key.as_string());
    Value found = item_of(object, key, budget_);
    const bool is_absent = found.is<Value::Undefined>();
    if ((is_dot || is_absent) && key.string() && has_method(object, *key.string())) return Value::Method{};
    if (is_absent && (is_dot || naming.kind == Expression::Kind::String)) {
      return Value::Undefined{&naming.text};
    }
    return found;
  }

  Value call(const Expression& expression) {
    const Value first = evaluate(expression.operands[0]);
    const std::span<const Expression> given = std::span(expression.operands).subspan(1);
    const size_t num_positional = given.size() - expression.keywords.size();
    Arguments arguments{.positional = evaluate_all(given.first(num_positional))};
    for (size_t at = num_positional; at < given.size(); ++at) {
      arguments.named.emplace_back(Value::borrow(expression.keywords[at - num_positional]),
                                   evaluate(given[at]));
    }
    line_ = expression.line;
    if (expression.kind == Expression::Kind::Method && !has_method(first, expression.text)) {
      if (!expression.builtin) unsupported("the method '", expression.text, "'");
      reject("cannot call '", expression.text, "' on ", first.describe());
    }
    if (expression.builtin) return invoke(*expression.builtin, first, std::move(arguments), runtime_);
    if (const auto* function = first.get<const Builtin*>()) {
      return invoke(**function, {}, std::move(arguments), runtime_);
    }
    if (!first.is<Value::Macro>()) unsupported("calling ", first.describe());
    return call_macro(*first.get<Value::Macro>()->definition, arguments);
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    const size_t outer_frame = std::exchange(frame_, locals_.size());
    Value text = in_scope([&] {
      bind_parameters(macro, arguments);
      return capture(macro.body);
    });
    frame_ = outer_frame;
    return text;
  }

  void bind_parameters(const Statement& macro, const Arguments& arguments) {
    size_t num_bound = 0;
    for (size_t index = 0; index < macro.parameters.size(); ++index) {
      const Parameter& parameter = macro.parameters[index];
      const std::string& name = program_.names[parameter.slot];
      budget_.spend(1);
      const Value* given = index < arguments.positional.size()
                               ? &arguments.positional[index]
                               : find_entry(arguments.named, Value::borrow(name), budget_);
      if (given) ++num_bound;
      bind(parameter.slot,
           given ? *given : (parameter.fallback ? evaluate(*parameter.fallback) : Value::Undefined{&name}));
    }
    require(num_bound == arguments.positional.size() + arguments.named.size(), "the macro '",
            program_.names[macro.target.slots[0]], "' is given an argument that it does not take");
  }

  const Program& program_;
  Runtime runtime_;
  Budget& budget_;
  Rendering result_;
  std::string* out_ = &result_.text;
  Items globals_;                               // By slot.
  std::vector<std::pair<Slot, Value>> locals_;  // Innermost last.
  size_t frame_ = 0;                            // A macro cannot see the locals below this, its caller's.
  int num_scopes_ = 0;
  std::deque<Loop> loops_;  // Finished ones too, since a value may still point to one.
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Rendering render(const Program& program, const Entries& variables, const std::tm& now) {
  return Evaluator(program, variables, now).run();
}

}  // namespace shoal::text::jinja
