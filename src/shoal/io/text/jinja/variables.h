#pragma once

#include <utility>
#include <vector>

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

}  // namespace shoal::text::jinja
