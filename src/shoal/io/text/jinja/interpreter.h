#pragma once

#include <deque>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/evaluator.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/jinja/variables.h"

namespace shoal::text::jinja {

// The tree-walking interpreter behind render(). It is discarded after an error, so errors restore no state.
class Interpreter {
 public:
  Interpreter(const Program& program, const Entries& variables, const std::tm& now);

  Rendering run() &&;

 private:
  enum class Flow { Next, Break, Continue };

  // Statements, in evaluator.cpp.
  Flow execute(const Body& body);
  Flow execute(const Statement& statement);
  Flow execute_scoped(const Statement& statement);
  Flow execute_filtered(const Statement& statement);
  Flow execute_loop(const Statement& statement, const Value& items, ScopeId outer, int64_t depth);
  void execute_generation(const Body& body);
  void assign(const Target& target, Value value);
  bool is_capturing() const { return out_ != &result_.text; }

  // What `work` prints, as a value. It is markup inside an `autoescape` block.
  template <typename Work>
  Value capture(const Work& work) {
    std::string text;
    std::string* const outer = std::exchange(out_, &text);
    work();
    out_ = outer;
    return paid(variables_.autoescape() ? Value::markup(std::move(text)) : std::move(text), budget_);
  }

  // Expressions and calls, in expressions.cpp.
  Value evaluate(const Expression& expression);
  Items evaluate_all(std::span<const Expression> expressions);
  Value apply_operators(const Expression& expression);
  Value make_collection(const Expression& expression);
  Value access(const Expression& expression);
  Arguments arguments_of(const Expression& expression);
  Value call(const Expression& expression, const Statement* call_block = nullptr);
  Value call_macro(const Value::Macro& macro, Arguments arguments);
  void bind_parameters(const Statement& macro, Arguments arguments);

  const Program& program_;
  Runtime runtime_;
  Budget& budget_;
  Variables variables_;
  Rendering result_;
  std::string* out_ = &result_.text;
  std::deque<Loop> loops_;  // Finished ones too, since a value may still point to one.
  int line_ = 1;
};

}  // namespace shoal::text::jinja
