#include "shoal/io/text/jinja/evaluator.h"

#include "shoal/io/text/jinja/interpreter.h"
#include "shoal/io/text/jinja/print.h"

namespace shoal::text::jinja {
namespace {

Items globals_of(const Program& program, const Entries& variables) {
  Items globals;
  globals.reserve(program.names.size());
  for (const std::string& name : program.names) {
    const Value* given = find_entry(variables, std::string_view(name));
    const Builtin* function = given ? nullptr : find_global(name);
    globals.push_back(given ? *given : (function ? Value(function) : Value::Undefined{&name}));
  }
  return globals;
}

}  // namespace

const Value& Variables::look_up(Slot slot, Budget& budget) const {
  size_t num_passed = 0;
  for (size_t index = scopes_.size() - 1; index != 0; index = scopes_[index].outer) {
    const size_t begin = scopes_[index].first_local;
    const size_t end = index + 1 < scopes_.size() ? scopes_[index + 1].first_local : locals_.size();
    num_passed += 1 + end - begin;
    for (size_t at = end; at > begin; --at) {
      if (locals_[at - 1].first != slot) continue;
      budget.scan(num_passed);
      return locals_[at - 1].second;
    }
  }
  budget.scan(num_passed);
  return globals_[slot];
}

// A scope runs each of its statements at most once, so a second assignment can simply hide the first.
void Variables::bind(Slot slot, Value value) {
  if (scopes_.size() == 1) {
    globals_[slot] = std::move(value);
  } else {
    locals_.emplace_back(slot, std::move(value));
  }
}

void Variables::open(ScopeId outer) {
  if (outer.index >= scopes_.size() || scopes_[outer.index].serial != outer.serial) {
    unsupported("calling a macro after the block that defined it has ended");
  }
  scopes_.push_back({++num_opened_, outer.index, locals_.size(), scopes_[outer.index].autoescape});
}

Interpreter::Interpreter(const Program& program, const Entries& variables, const std::tm& now)
    : program_(program),
      runtime_{.now = now},
      budget_(runtime_.budget),
      variables_(globals_of(program, variables)) {}

Rendering Interpreter::run() && {
  try {
    execute(program_.body);
  } catch (const InputError& error) {
    reject(program_.origin, " line ", line_, ": ", error.what());
  }
  return std::move(result_);
}

Interpreter::Flow Interpreter::execute(const Body& body) {
  const Nesting nesting(runtime_.depth, kMaxEvaluationDepth);
  for (const Statement& statement : body) {
    line_ = statement.line;
    budget_.spend(1);
    if (const Flow flow = execute(statement); flow != Flow::Next) return flow;
  }
  return Flow::Next;
}

Interpreter::Flow Interpreter::execute(const Statement& statement) {
  using Kind = Statement::Kind;
  switch (statement.kind) {
    case Kind::Text:
    case Kind::Output: {
      Value value = evaluate(*statement.value);
      if (statement.kind == Kind::Output && variables_.autoescape()) value = escape(value, budget_);
      print(value, *out_, budget_);
      break;
    }
    case Kind::If:
      for (const Branch& branch : statement.branches) {
        if (evaluate(branch.condition).truthy()) return execute(branch.body);
      }
      return execute(statement.otherwise);
    case Kind::For:
      return execute_loop(statement, evaluate(*statement.value), variables_.scope(), 0);
    case Kind::Set:
      assign(statement.target, evaluate(*statement.value));
      break;
    case Kind::SetBlock:
    case Kind::Filter:
      return execute_filtered(statement);
    case Kind::Macro:
      assign(statement.target, Value::Macro{&statement, variables_.scope()});
      break;
    case Kind::Call:
      print(call(*statement.value, &statement), *out_, budget_);
      break;
    case Kind::With:
    case Kind::Block:
    case Kind::Autoescape:
      return execute_scoped(statement);
    case Kind::Generation:
      execute_generation(statement.body);
      break;
    case Kind::Import:
      reject("'", statement.name, "' needs another file, but a chat template stands alone");
    case Kind::Break:
      return Flow::Break;
    case Kind::Continue:
      return Flow::Continue;
  }
  return Flow::Next;
}

Interpreter::Flow Interpreter::execute_scoped(const Statement& statement) {
  const Value value = statement.value ? evaluate(*statement.value) : Value();
  const ScopeId outer = statement.kind == Statement::Kind::Block ? Variables::kTopLevel : variables_.scope();
  return variables_.in_scope(outer, [&] {
    if (statement.kind == Statement::Kind::Autoescape) {
      variables_.autoescape() = value.truthy();
    } else if (statement.value) {
      assign(statement.target, value);
    }
    return execute(statement.body);
  });
}

Interpreter::Flow Interpreter::execute_filtered(const Statement& statement) {
  Flow flow = Flow::Next;
  Value value = variables_.in_scope(variables_.scope(), [&] {
    Value text = capture([&] { flow = execute(statement.body); });
    if (!statement.filter || flow != Flow::Next) return text;
    variables_.bind(Program::kBodySlot, std::move(text));
    return evaluate(*statement.filter);
  });
  if (flow != Flow::Next) return flow;
  if (statement.kind == Statement::Kind::Filter) {
    print(value, *out_, budget_);
  } else {
    assign(statement.target, std::move(value));
  }
  return flow;
}

Interpreter::Flow Interpreter::execute_loop(const Statement& statement, const Value& items, ScopeId outer,
                                            int64_t depth) {
  // Both are called from inside the loop's body, but must not see its variables.
  const auto filter = [this, &statement, outer](const Value& item) {
    return variables_.in_scope(outer, [&] {
      assign(statement.target, item);
      return evaluate(*statement.filter).truthy();
    });
  };
  const auto recursion = [this, &statement, outer, depth](const Value& inner) {
    return capture([&] { execute_loop(statement, inner, outer, depth + 1); });
  };
  budget_.spend(6);  // The Loop is kept until the rendering ends.
  Loop& loop = loops_.emplace_back(iterate(items, budget_), statement.filter ? Loop::Filter(filter) : nullptr,
                                   statement.is_recursive ? Loop::Recursion(recursion) : nullptr, depth);
  bool completed_one = false;
  for (Flow flow = Flow::Next; flow != Flow::Break && loop.advance();) {
    const Value item = loop.current();
    const size_t begin = out_->size();
    flow = variables_.in_scope(outer, [&] {
      assign(statement.target, item);
      variables_.bind(Program::kLoopSlot, &loop);
      return execute(statement.body);
    });
    completed_one |= flow == Flow::Next;
    if (item.mapping() && !is_capturing() && out_->size() > begin) {
      result_.iterations.push_back({item.mapping(), {begin, out_->size()}});
    }
  }
  loop.finish();
  // Jinja also runs `else` when every iteration ended in `break` or `continue`.
  return completed_one ? Flow::Next
                       : variables_.in_scope(outer, [&] { return execute(statement.otherwise); });
}

void Interpreter::execute_generation(const Body& body) {
  const size_t begin = out_->size();
  variables_.in_scope(variables_.scope(), [&] { return execute(body); });
  if (is_capturing()) {
    result_.captured_generation = true;
  } else {
    result_.generations.emplace_back(begin, out_->size());
  }
}

void Interpreter::assign(const Target& target, Value value) {
  if (!target.attribute.empty()) {
    const Value& owner = variables_.look_up(target.slot, budget_);
    if (!owner.is<Namespace*>())
      reject("cannot set an attribute of ", owner.describe(), ", only of a namespace");
    set_entry((*owner.get<Namespace*>())->entries, Value::borrow(target.attribute), std::move(value),
              budget_);
  } else if (target.unpacks) {
    Items items = iterate(value, budget_);
    const size_t count = target.parts.size();
    require(items.size() == count, "cannot unpack ", items.size(), " values into ", count, " names");
    for (size_t index = 0; index < count; ++index) assign(target.parts[index], std::move(items[index]));
  } else {
    variables_.bind(target.slot, std::move(value));
  }
}

Rendering render(const Program& program, const Entries& variables, const std::tm& now) {
  return Interpreter(program, variables, now).run();
}

}  // namespace shoal::text::jinja
