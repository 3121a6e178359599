#pragma once

#include <array>
#include <ctime>
#include <deque>
#include <optional>
#include <span>

#include "shoal/text/jinja/value.h"

namespace shoal::text::jinja {

// What builtins share during one rendering.
struct Runtime {
  std::tm now;
  Budget budget;
  std::deque<Namespace> namespaces;
};

struct Arguments {
  Items positional;
  Entries named;
};

inline constexpr size_t kMaxParameters = 4;

// One use of a builtin, with its arguments matched to its parameters.
struct Call {
  const Value& subject;  // Undefined for a global function.
  Runtime& runtime;
  Budget& budget;
  std::array<std::optional<Value>, kMaxParameters> bound;
  Arguments rest;  // What no parameter took.

  const Value& operator[](size_t parameter) const { return *bound[parameter]; }
  bool has(size_t parameter) const { return bound[parameter] && !bound[parameter]->is<Value::None>(); }
  bool flag(size_t parameter) const { return bound[parameter] && bound[parameter]->truthy(); }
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

// Null if there is none of that name.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_global(std::string_view name);
const Builtin* find_method(std::string_view name);

// An unknown name is an InputError.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);

// Whether `object.name` is a method, which in Jinja hides a key of the same name.
bool has_method(const Value& object, std::string_view name);

}  // namespace shoal::text::jinja
