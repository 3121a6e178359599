#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/io/text/jinja/budget.h"

namespace shoal::text::jinja {

class Value;
class Loop;
struct Builtin;
struct Cycler;
struct Statement;

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // In insertion order.

// The Python type of a Sequence, which affects printing and comparing. Keys, Values and Pairs are dict views.
enum class Flavor { List, Tuple, Range, Bytes, Keys, Values, Pairs, Generator };

struct Sequence {
  Items items;
  Flavor flavor;
  int depth;
  bool is_group = false;         // A tuple from `groupby`, whose two items have names.
  mutable size_t num_taken = 0;  // A generator yields each item once.
};

struct Mapping {
  Entries entries;
  int depth;
};

// The Runtime owns namespaces and cyclers, and values only point to them, so a cycle leaks nothing.
struct Namespace {
  Entries entries;
};

struct Cycler {
  Items items;
  size_t position = 0;
};

// An index into the stack of scopes. The serial number detects that the scope there has since been closed.
struct ScopeId {
  uint32_t index = 0;
  uint32_t serial = 0;
};

// A Python value as a template sees it. Copies share their contents.
class Value {
 public:
  struct Undefined {
    const std::string* name;  // What was looked up, if the template spells it out.
  };
  struct None {};
  struct Method {
    std::shared_ptr<const Value> subject;
    const Builtin* function;
  };
  struct LongInteger {  // Over 64 bits. It can be printed and compared, but has no arithmetic.
    std::shared_ptr<const std::string> digits;
  };
  struct Macro {
    const Statement* definition;
    ScopeId scope;  // Where it was defined.
  };

  Value() = default;
  Value(Undefined undefined) : data_(undefined) {}
  Value(None none) : data_(none) {}
  Value(Method method) : data_(std::move(method)) {}
  Value(Macro macro) : data_(macro) {}
  Value(bool truth) : data_(truth) {}
  Value(int64_t integer) : data_(integer) {}
  Value(LongInteger integer) : data_(std::move(integer)) {}
  Value(double real) : data_(real) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Items items, Flavor flavor = Flavor::List);
  Value(Entries entries);
  Value(Namespace* space) : data_(space) {}
  Value(Cycler* cycler) : data_(cycler) {}
  Value(Loop* loop) : data_(loop) {}
  Value(const Builtin* function) : data_(function) {}

  // Refers to `text`, which must outlive it, without a copy or a reference count. Threads can share it.
  static Value borrow(const std::string& text);

  // markupsafe's Markup, as the `safe` filter makes it. It escapes the HTML in any text that is added to it.
  static Value markup(std::string text);

  static Value group(Value grouper, Items members);

  template <typename Kind>
  const Kind* get() const {
    return std::get_if<Kind>(&data_);
  }
  template <typename Kind>
  bool is() const {
    return get<Kind>() != nullptr;
  }

  // Null if the value is of another kind.
  const std::string* string() const { return is<Text>() ? get<Text>()->text.get() : nullptr; }
  const Sequence* sequence() const { return shared<Sequence>(); }
  const Mapping* mapping() const { return shared<Mapping>(); }

  // As in Python, a boolean counts as an integer.
  bool is_integral() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integral() || is<double>(); }
  bool is_any_number() const { return is_number() || is<LongInteger>(); }
  bool has_flavor(Flavor flavor) const { return sequence() && sequence()->flavor == flavor; }
  bool is_indexable() const { return string() || (sequence() && sequence()->flavor <= Flavor::Bytes); }
  bool is_iterable() const { return string() || sequence() || mapping() || is<Undefined>(); }
  bool is_list_or_tuple() const { return sequence() && sequence()->flavor <= Flavor::Tuple; }
  bool is_markup() const { return is<Text>() && get<Text>()->is_markup; }

  // These throw an InputError for a value of another kind.
  const Entries& as_entries() const;
  const std::string& as_string() const;
  int64_t as_integer() const;
  double as_real() const;

  bool truthy() const;

  // Python's id() of a container, namespace, loop or function. Null for other values.
  const void* identity() const;

  // Bytes of a string or a long integer, items of a container, else 0.
  size_t extent() const;

  // For messages: "a string", "the undefined value 'content'".
  std::string describe() const;

 private:
  struct Text {
    std::shared_ptr<const std::string> text;
    bool is_markup;
  };

  template <typename Contents>
  const Contents* shared() const {
    const auto* pointer = get<std::shared_ptr<const Contents>>();
    return pointer ? pointer->get() : nullptr;
  }

  std::variant<Undefined, None, bool, int64_t, double, Text, std::shared_ptr<const Sequence>,
               std::shared_ptr<const Mapping>, Namespace*, Cycler*, Loop*, Macro, const Builtin*, Method,
               LongInteger>
      data_;
};

bool equal(const Value& left, const Value& right, Budget& budget);
bool less(const Value& left, const Value& right, Budget& budget);

// Null if the key is absent.
const Value* find_entry(const Entries& entries, std::string_view key);
const Value* find_entry(const Entries& entries, const Value& key, Budget& budget);
void set_entry(Entries& entries, Value key, Value value, Budget& budget);

// Stable, like Python's sort.
Entries sorted_by_key(const Entries& entries, bool reverse, Budget& budget);

// What a loop over the value yields: items, a mapping's keys, a string's characters, nothing if undefined.
Items iterate(const Value& value, Budget& budget);

// Charges the budget for allocating a new value, and returns the value.
Value paid(Value value, Budget& budget);

// The same for a new string, which is markup if `model` is.
Value paid_like(const Value& model, std::string text, Budget& budget);

}  // namespace shoal::text::jinja
