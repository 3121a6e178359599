#include "shoal/io/text/jinja/loop.h"

namespace shoal::text::jinja {

bool Loop::has_item(size_t index) {
  while (num_kept_ <= index && num_tested_ < items_.size()) {
    Value item = std::move(items_[num_tested_++]);
    if (!filter_ || filter_(item)) items_[num_kept_++] = std::move(item);
  }
  return index < num_kept_;
}

bool Loop::advance() {
  if (!has_item(num_started_)) return false;
  ++num_started_;
  return true;
}

Value Loop::attribute(std::string_view name) {
  if (num_started_ == 0) unsupported("using 'loop' after its loop has ended");
  const auto index = static_cast<int64_t>(num_started_);
  if (name == "index") return index;
  if (name == "index0") return index - 1;
  if (name == "first") return index == 1;
  if (name == "last") return !has_item(num_started_);
  if (name == "previtem") return index > 1 ? items_[num_started_ - 2] : Value();
  if (name == "nextitem") return has_item(num_started_) ? items_[num_started_] : Value();
  if (name == "depth") return depth_ + 1;
  if (name == "depth0") return depth_;
  if (name != "length" && name != "revindex" && name != "revindex0") return {};
  has_item(items_.size());
  const auto length = static_cast<int64_t>(num_kept_);
  if (name == "length") return length;
  return length - index + (name == "revindex" ? 1 : 0);
}

Value Loop::recurse(const Value& items) const {
  require(recursion_ != nullptr, "only a running loop that is marked 'recursive' can be called");
  return recursion_(items);
}

bool Loop::changed(Value value, Budget& budget) {
  if (last_seen_ && equal(*last_seen_, value, budget)) return false;
  last_seen_ = std::move(value);
  return true;
}

void Loop::finish() { *this = Loop({}, nullptr, nullptr, 0); }

}  // namespace shoal::text::jinja
