#pragma once

#include <functional>
#include <optional>

#include "shoal/io/text/jinja/value.h"

namespace shoal::text::jinja {

// Jinja's `loop` variable. As in Jinja, the `if` clause tests an item only when that item is needed, so it
// sees the changes that the body has made so far.
class Loop {
 public:
  using Filter = std::function<bool(const Value&)>;
  using Recursion = std::function<Value(const Value& items)>;

  // Either function may be empty. `depth` counts the recursive calls that led to this loop.
  Loop(Items items, Filter filter, Recursion recursion, int64_t depth)
      : items_(std::move(items)),
        filter_(std::move(filter)),
        recursion_(std::move(recursion)),
        depth_(depth) {}

  // Moves to the next item, if there is one.
  bool advance();
  Value current() const { return items_[num_started_ - 1]; }
  Value attribute(std::string_view name);
  Value recurse(const Value& items) const;

  // Whether the value differs from that of the last call.
  bool changed(Value value, Budget& budget);

  // Frees the items and the filter. A template may keep `loop` after this, but using it is an error.
  void finish();

 private:
  bool has_item(size_t index);

  Items items_;  // The first num_kept_ passed the filter. Those from num_tested_ on are untested.
  Filter filter_;
  Recursion recursion_;
  int64_t depth_;
  std::optional<Value> last_seen_;
  size_t num_kept_ = 0;
  size_t num_tested_ = 0;
  size_t num_started_ = 0;
};

}  // namespace shoal::text::jinja
