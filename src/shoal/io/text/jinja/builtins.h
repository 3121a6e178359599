#pragma once

#include <array>
#include <ctime>
#include <deque>
#include <optional>
#include <span>

#include "shoal/io/text/jinja/value.h"

// How filters, tests, methods and global functions are looked up and called. They are defined in builtins/.
namespace shoal::text::jinja {

// The state that builtins share during one rendering.
struct Runtime {
  std::tm now;
  Budget budget;
  int depth = 0;            // The current depth of recursion.
  bool autoescape = false;  // Whether the current call is inside an autoescape block.
  uint64_t num_random_choices = 0;
  std::deque<Namespace> namespaces;
  std::deque<Cycler> cyclers;
};

struct Arguments {
  Items positional;
  Entries named;
};

inline constexpr size_t kMaxParameters = 5;

// One call of a builtin, with its arguments bound to its parameters by position.
struct Call {
  const Value& subject;  // Undefined for a global function.
  Runtime& runtime;
  Budget& budget;
  std::array<std::optional<Value>, kMaxParameters> bound;
  Arguments rest;  // Python's *args and **kwargs.

  const Value& operator[](size_t parameter) const { return *bound[parameter]; }
  bool has(size_t parameter) const { return bound[parameter] && !bound[parameter]->is<Value::None>(); }
  bool flag(size_t parameter, bool fallback = false) const {
    return bound[parameter] ? bound[parameter]->truthy() : fallback;
  }
  Value value_or_none(size_t parameter) const { return bound[parameter].value_or(Value::None{}); }
  int64_t integer_or(size_t parameter, int64_t fallback) const {
    return has(parameter) ? bound[parameter]->as_integer() : fallback;
  }
  std::string_view text_or(size_t parameter, std::string_view fallback) const {
    return has(parameter) ? bound[parameter]->as_string() : fallback;
  }

  // The subject as a string. Charges one step for each of its bytes.
  std::string_view characters() const {
    budget.spend(subject.extent());
    return subject.as_string();
  }

  // A new string that was made from the subject, and so is markup if the subject is.
  Value result(std::string_view text) const { return paid_like(subject, std::string(text), budget); }
};

// A filter, test, method or global function.
struct Builtin {
  std::string_view name;
  Value (*function)(Call&);
  std::array<std::string_view, kMaxParameters> parameters = {};
  size_t num_required = 0;
  bool takes_rest = false;
};

Value invoke(const Builtin& builtin, const Value& subject, Arguments arguments, Runtime& runtime);

// Calls a Python string method from another builtin. The method must exist.
Value invoke_string_method(std::string_view name, const Value& subject, Items arguments, Runtime& runtime);

// Null if there is none of that name.
const Builtin* find_global(std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(const Value& object, std::string_view name);

// The message for a filter, test or statement that does not exist.
std::string no_such(std::string_view kind, std::string_view name);

// Whether this is a mutating method, which Jinja's ImmutableSandboxedEnvironment forbids.
bool changes_a_mapping(std::string_view method);
bool changes_a_list(std::string_view method);

}  // namespace shoal::text::jinja
