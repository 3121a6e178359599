#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/evaluator.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/jinja/syntax.h"

namespace shoal::text::jinja {

// The variables of one rendering. Scopes open and close as a stack, but each sees only those that enclose it
// in the template's text, so a macro does not see its caller's.
class Variables {
 public:
  static constexpr ScopeId kTopLevel = {};

  // `globals` has the initial value of each slot.
  explicit Variables(Items globals) : globals_(std::move(globals)) {}

  const Value& look_up(Slot slot, Budget& budget) const;
  void bind(Slot slot, Value value);

  ScopeId scope() const { return {static_cast<uint32_t>(scopes_.size() - 1), scopes_.back().serial}; }

  // Whether printed values are escaped for HTML. A new scope inherits this from the enclosing one.
  bool& autoescape() { return scopes_.back().autoescape; }

  // Runs `work` in a new scope that is enclosed by `outer`.
  template <typename Work>
  auto in_scope(ScopeId outer, const Work& work) {
    open(outer);
    auto result = work();
    locals_.resize(scopes_.back().first_local);
    scopes_.pop_back();
    return result;
  }

 private:
  struct Scope {
    uint32_t serial = 0;
    uint32_t outer = 0;
    size_t first_local = 0;  // Its locals end where those of the next on the stack begin.
    bool autoescape = false;
  };

  void open(ScopeId outer);

  Items globals_;
  std::vector<std::pair<Slot, Value>> locals_;
  std::vector<Scope> scopes_ = {Scope{}};
  uint32_t num_opened_ = 0;
};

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
