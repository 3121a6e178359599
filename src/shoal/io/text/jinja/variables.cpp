#include "shoal/io/text/jinja/variables.h"

namespace shoal::text::jinja {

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

}  // namespace shoal::text::jinja
