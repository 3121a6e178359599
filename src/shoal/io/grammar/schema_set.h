#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/grammar/numbers.h"
#include "shoal/io/grammar/strings.h"

namespace shoal::grammar {

// A value within a schema's document, and the JSON pointer to it.
struct Place {
  const Json* value;
  std::string pointer;

  const Json& operator*() const { return *value; }
  const Json* operator->() const { return value; }

  // The member of an object, if there is one, and the items of an array.
  std::optional<Place> find(const std::string& key) const;
  std::vector<Place> items() const;

  [[noreturn]] void refuse(std::string_view why) const;
};

// The kinds of JSON value, as bits. JSON Schema's "number" is kInteger | kFractional.
inline constexpr unsigned kNull = 1, kBoolean = 2, kInteger = 4, kFractional = 8, kString = 16, kArray = 32,
                          kObject = 64;

// The schemas that one value must all satisfy. "$ref", "allOf" and the keywords beside them need no merging
// this way. Whatever is malformed or cannot be enforced is an InputError that gives its place.
class SchemaSet {
 public:
  // Starts with no schema, so any value satisfies it. The document outlives it.
  explicit SchemaSet(const Json& document) : document_(&document) {}

  // Adds a schema, along with those that it takes in through "$ref" and "allOf".
  void add(const Place& schema) { add(schema, {}); }

  // The first "anyOf" or "oneOf" for which no branch has been chosen, and the set with that choice made.
  std::optional<Place> open_choice() const;
  SchemaSet choosing(const Place& choice, const Place& branch) const;

  // Equal for sets of the same schemas and choices.
  std::vector<const Json*> identity() const;

  // Every value of a keyword.
  std::vector<Place> all(const std::string& keyword) const;
  bool has(const std::string& keyword) const { return !all(keyword).empty(); }

  unsigned types() const;
  unsigned types_to_write() const;  // Without "type", only those that the other keywords imply.
  Interval interval() const;
  Counts counts(const std::string& least_keyword, const std::string& most_keyword) const;

  // Evaluates types, listed values, bounds and counts, and no other keyword. So only `false` is certain.
  bool may_admit(const Json& value) const;

  // The values that "const" and "enum" leave, if either is there.
  std::optional<std::vector<const Json*>> listed_values() const;

  // The names under "properties", in order, and then any others that are required.
  std::vector<std::string> property_names() const;
  bool is_required(const std::string& name) const;

  // Also true of an OpenAPI "discriminator", without which pydantic cannot tell a union's members apart.
  bool is_always_written(const std::string& name) const;

  // What applies to a part of the value. Without a name, it is a property that no schema declares.
  SchemaSet of_property(const std::optional<std::string>& name) const;
  SchemaSet of_item(size_t index) const;
  SchemaSet of_keyword(const std::string& keyword) const;

  // How many items of an array have schemas of their own.
  size_t tuple_size() const;

  // Whether it is certain that no value which Shoal writes for this set satisfies `other`.
  bool excludes(const SchemaSet& other, int depth = 0) const;

  [[noreturn]] void refuse(std::string_view why) const;

 private:
  void add(const Place& schema, std::vector<const Json*> enclosing);

  const Json* document_;
  std::vector<Place> schemas_;
  std::vector<const Json*> chosen_;
};

// The part of the document at a JSON pointer. It is an InputError if there is none.
Place place_in(const Json& document, const std::string& pointer);

}  // namespace shoal::grammar
