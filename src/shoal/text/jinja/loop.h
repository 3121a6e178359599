#pragma once

#include <functional>

#include "shoal/text/jinja/value.h"

namespace shoal::text::jinja {

// A running `for`, which its body sees as `loop`. As in Jinja, the filter clause meets an item only when
// that item is needed, so it sees what the body has changed until then.
class Loop {
 public:
  using Filter = std::function<bool(const Value&)>;

  // `filter` may be empty.
  Loop(Items items, Filter filter) : items_(std::move(items)), filter_(std::move(filter)) {}

  // Moves to the next item, if there is one.
  bool advance();
  Value current() const { return items_[num_started_ - 1]; }
  Value attribute(std::string_view name);

  // Lets go of the items and the filter. A template may keep `loop` beyond this, but cannot use it.
  void finish();

 private:
  bool has_item(size_t index);

  Items items_;  // The first num_kept_ passed the filter; those from num_tested_ on have yet to meet it.
  Filter filter_;
  size_t num_kept_ = 0;
  size_t num_tested_ = 0;
  size_t num_started_ = 0;
};

}  // namespace shoal::text::jinja
