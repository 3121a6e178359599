#pragma once

#include <string>
#include <string_view>

#include "shoal/frontends/serve/format.h"

namespace shoal::serve::responses_api {

// Builds a response's list of output items, one item at a time. For a stream it also writes each change as an
// event, so the events always add up to the list.
class OutputItems {
 public:
  explicit OutputItems(bool streams) : streams_(streams) {}

  // Each continues the last item if that is of its kind, and otherwise begins a new one.
  void add_reasoning(std::string_view text);
  void add_text(std::string_view text, Json logprobs);

  void begin_call(const std::string& id, const std::string& name);
  void add_arguments(std::string_view text);

  // Ends the last item, unless it has ended.
  void close(bool is_whole);

  bool is_in_text() const { return open_ == Kind::Text; }
  bool is_in_call() const { return open_ == Kind::Call; }
  bool has_answer() const { return has_answer_; }  // Whether there is a message or a call.
  Json take_items();                               // An item that has not ended becomes "incomplete".

  // Adds an event with these members, its type and the next number. The type must have static lifetime.
  void announce(const char* type, Json members);
  Format::Events take_events() { return std::exchange(events_, {}); }

 private:
  enum class Kind { None, Reasoning, Text, Call };

  void open(Kind kind, std::string_view id_prefix, Json item);
  void open_part(Json part);
  Json& part() { return items_.back()["content"][0]; }
  void announce_item(const char* type);
  void announce_change(const char* type, Json members);

  bool streams_;
  Json items_ = Json::array();
  Kind open_ = Kind::None;
  bool has_answer_ = false;
  int64_t sequence_number_ = 0;
  Format::Events events_;
};

}  // namespace shoal::serve::responses_api
