#include "shoal/base/json.h"

#include <unordered_map>
#include <vector>

#include "shoal/base/error.h"

namespace shoal {
namespace {

// The library's own reader searches an ordered object for each new key, so a wide one could take hours.
class OrderedReader final : public Json::json_sax_t {
 public:
  Json take() { return std::move(values_.back()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool key(string_t& name) override { return add(std::move(name)); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool start_object(size_t /*size*/) override { return open(); }

  bool end_array() override {
    return close(Json::array_t(std::move_iterator(first_inside()), std::move_iterator(values_.end())));
  }

  // As in Python, a repeated key keeps its first place and its last value.
  bool end_object() override {
    Json::object_t object;
    object.reserve((values_.end() - first_inside()) / 2);
    std::unordered_map<std::string_view, size_t> places;
    for (auto key = first_inside(); key != values_.end(); key += 2) {
      const auto [place, is_new] = places.try_emplace(key->get_ref<const std::string&>(), object.size());
      if (is_new) object.emplace_back(place->first, nullptr);
      object.data()[place->second].second = std::move(key[1]);
    }
    return close(std::move(object));
  }

  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    throw error;
  }

 private:
  std::vector<Json>::iterator first_inside() { return values_.begin() + starts_.back(); }

  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool open() {
    starts_.push_back(std::ssize(values_));
    return true;
  }

  bool close(Json whole) {
    values_.erase(first_inside(), values_.end());
    starts_.pop_back();
    return add(std::move(whole));
  }

  std::vector<Json> values_;  // What the open arrays and objects hold so far, keys included.
  std::vector<int64_t> starts_;
};

}  // namespace

void require_within(const JsonLimits& limits, std::string_view text, std::string_view source) {
  std::vector<int64_t> keys;  // Of each open object or array.
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == '[' || letter == '{') {
      keys.push_back(0);
      require(std::ssize(keys) <= limits.depth, source, " nests more than ", limits.depth, " levels deep");
    } else if (!keys.empty() && (letter == ']' || letter == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && letter == ':') {
      require(++keys.back() <= limits.keys, source, " has an object with more than ", limits.keys, " keys");
    }
  }
}

template <typename Value>
Value parse_json(std::string_view text, std::string_view source, const JsonLimits& limits) {
  require_within(limits, text, source);
  try {
    if constexpr (std::is_same_v<Value, Json>) {
      OrderedReader reader;
      Json::sax_parse(text, &reader);
      return reader.take();
    } else {
      return Value::parse(text);
    }
  } catch (const nlohmann::json::exception& error) {
    // The library's text starts with its own tag, and may end by quoting any amount of the input.
    const std::string_view reason = error.what();
    reject(source, " is not valid JSON: ", reason.substr(reason.find("] ") + 2, 240));
  }
}

template <typename Value>
Value read_json_file(const fs::path& path) {
  return parse_json<Value>(read_text_file(path), concat(path));
}

template Json parse_json<Json>(std::string_view, std::string_view, const JsonLimits&);
template LargeJson parse_json<LargeJson>(std::string_view, std::string_view, const JsonLimits&);
template Json read_json_file<Json>(const fs::path&);
template LargeJson read_json_file<LargeJson>(const fs::path&);

}  // namespace shoal
