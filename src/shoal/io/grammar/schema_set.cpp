#include "shoal/io/grammar/schema_set.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"

namespace shoal::grammar {
namespace {

// They depend on what a value does not contain, or compare its parts, which no grammar of bounded size can.
constexpr std::string_view kUnenforceable[] = {
    "not",          "if",          "contains",      "dependentRequired", "dependentSchemas",
    "dependencies", "$dynamicRef", "$recursiveRef", "unevaluatedItems",  "unevaluatedProperties",
    "uniqueItems"};

constexpr std::pair<std::string_view, unsigned> kTypeNames[] = {
    {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kInteger | kFractional},
    {"string", kString}, {"array", kArray},     {"object", kObject}};

// A schema without "type" allows values of any type, but these keywords show which one its author meant.
constexpr std::pair<const char*, unsigned> kImpliedTypes[] = {
    {"properties", kObject}, {"additionalProperties", kObject}, {"required", kObject},
    {"items", kArray},       {"prefixItems", kArray},           {"pattern", kString}};

// The keywords that may_admit() does not evaluate, with the types that they constrain.
constexpr std::pair<const char*, unsigned> kNotForListedValues[] = {
    {"pattern", kString},      {"multipleOf", kInteger | kFractional},
    {"items", kArray},         {"prefixItems", kArray},
    {"properties", kObject},   {"additionalProperties", kObject},
    {"required", kObject},     {"patternProperties", kObject},
    {"propertyNames", kObject}};

constexpr size_t kLongestReferenceChain = 64;
constexpr int kDeepestProof = 3;

long double exact_number(const Json& number) {
  if (number.is_number_unsigned()) return number.get<uint64_t>();
  if (number.is_number_integer()) return number.get<int64_t>();
  return number.get<double>();
}

unsigned type_of(const Json& value) {
  if (value.is_number())
    return std::floor(exact_number(value)) == exact_number(value) ? kInteger : kFractional;
  if (value.is_null()) return kNull;
  if (value.is_boolean()) return kBoolean;
  if (value.is_string()) return kString;
  return value.is_array() ? kArray : kObject;
}

// Equal exactly when JSON Schema calls the values equal, which ignores the order of keys.
bool are_equal(const Json& one, const Json& other) {
  Budget::spend();
  return one.is_structured() && other.is_structured() ? LargeJson(one) == LargeJson(other) : one == other;
}

// Shoal's parser also accepts NaN, huge integers and lone surrogates.
bool is_plain_json(const Json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), is_plain_json);
  return !value.is_binary() && !value.is_discarded();
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view digits = text.substr(at + 1, 2);
    unsigned char byte = 0;
    const bool is_escape = text[at] == '%' && digits.size() == 2 &&
                           std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    decoded += is_escape ? static_cast<char>(byte) : text[at];
    if (is_escape) at += 2;
  }
  return decoded;
}

// zod writes `false` as {"not": {}}.
bool rejects_all(const Json& schema) {
  const auto negated = schema.find("not");
  return negated == schema.end() ? schema == false : *negated == true || *negated == Json::object();
}

void check_keywords(const Place& schema) {
  if (!schema->is_object()) schema.refuse("a schema must be an object, true or false");
  for (const auto& [key, value] : schema->items()) {
    if (std::ranges::count(kUnenforceable, key) > 0 && !(key == "uniqueItems" && value == false)) {
      schema.find(key)->refuse("this keyword cannot be enforced; remove it");
    }
    if (key == "$id" && !schema.pointer.empty() && value.dump().rfind("\"#", 0) != 0) {
      schema.find(key)->refuse("a schema within another cannot have its own URI; remove it");
    }
  }
}

// The outermost number that the schema allows at one end. `inwards` is 1 at the lower end, and -1 at the
// upper.
long double bound_of(const Place& schema, const char* inclusive, const char* exclusive, int inwards) {
  const auto distance_of = [&](const std::optional<Place>& bound) {
    if (bound && !(*bound)->is_number()) bound->refuse("it must be a number of at most 64 bits");
    return bound ? inwards * exact_number(**bound) : -HUGE_VALL;
  };
  const std::optional<Place> included = schema.find(inclusive);
  std::optional<Place> excluded = schema.find(exclusive);
  // In draft 4 and OpenAPI 3.0, it says whether the other keyword's number is excluded.
  if (excluded && (*excluded)->is_boolean()) excluded = **excluded == true ? included : std::nullopt;
  const long double beyond = excluded ? std::nextafter(distance_of(excluded), HUGE_VALL) : -HUGE_VALL;
  return inwards * std::max(distance_of(included), beyond);
}

std::optional<Place> tuple_of(const Place& schema) {
  const std::optional<Place> items = schema.find("items");
  return items && (*items)->is_array() ? items : schema.find("prefixItems");  // The first is draft 7's.
}

}  // namespace

std::optional<Place> Place::find(const std::string& key) const {
  Budget::spend(1 + value->size());
  const auto found = value->find(key);
  if (found == value->end()) return std::nullopt;
  Budget::spend(pointer.size());
  return Place{&*found, pointer + (Json::json_pointer() / key).to_string()};
}

std::vector<Place> Place::items() const {
  if (!value->is_array()) refuse("it must be a list");
  std::vector<Place> places;
  for (const Json& item : *value) {
    Budget::spend(1 + pointer.size());
    places.push_back({&item, pointer + "/" + std::to_string(places.size())});
  }
  return places;
}

void Place::refuse(std::string_view why) const { reject("at ", excerpt("#" + pointer), ", ", why); }

Place place_in(const Json& document, const std::string& pointer) {
  try {
    return {&document.at(Json::json_pointer(pointer)), pointer};
  } catch (const Json::exception&) {
    reject("the schema has nothing at ", excerpt("#" + pointer));
  }
}

void SchemaSet::add(const Place& schema, std::vector<const Json*> enclosing) {
  if (std::ranges::count(enclosing, schema.value) > 0 || enclosing.size() > kLongestReferenceChain) {
    schema.refuse(R"("$ref" leads round in a circle, or through too many schemas)");
  }
  Budget::spend(1 + schemas_.size());
  if (*schema == true || std::ranges::count(schemas_, schema.value, &Place::value) > 0) return;
  schemas_.push_back(schema);
  if (rejects_all(*schema)) return;
  check_keywords(schema);
  enclosing.push_back(schema.value);
  if (const std::optional<Place> reference = schema.find("$ref")) {
    const auto* target = (*reference)->get_ptr<const std::string*>();
    if (target == nullptr || (*target != "#" && !target->starts_with("#/"))) {
      reference->refuse(R"(it must point into this schema, as "#/$defs/Name" does)");
    }
    Budget::spend(1000);
    add(place_in(*document_, percent_decoded(target->substr(1))), enclosing);
  }
  if (const std::optional<Place> parts = schema.find("allOf")) {
    for (const Place& part : parts->items()) add(part, enclosing);
  }
}

std::optional<Place> SchemaSet::open_choice() const {
  for (const char* keyword : {"anyOf", "oneOf"}) {
    for (const Place& choice : all(keyword)) {
      if (std::ranges::count(chosen_, choice.value) == 0) return choice;
    }
  }
  return std::nullopt;
}

SchemaSet SchemaSet::choosing(const Place& choice, const Place& branch) const {
  SchemaSet chosen = *this;
  chosen.chosen_.push_back(choice.value);
  chosen.add(branch);
  return chosen;
}

std::vector<const Json*> SchemaSet::identity() const {
  std::vector<const Json*> identity = chosen_;
  for (const Place& schema : schemas_) {
    // A reference that only has annotations beside it shares the rule of its target.
    const auto is_idle = [](const auto& entry) {
      return entry.key() == "$ref" || entry.key() == "title" || entry.key() == "description";
    };
    const auto entries = schema->items();
    if (!schema->is_object() || !std::all_of(entries.begin(), entries.end(), is_idle)) {
      identity.push_back(schema.value);
    }
  }
  return identity;
}

std::vector<Place> SchemaSet::all(const std::string& keyword) const {
  std::vector<Place> places;
  for (const Place& schema : schemas_) {
    if (std::optional<Place> place = schema.find(keyword)) places.push_back(std::move(*place));
  }
  return places;
}

unsigned SchemaSet::types() const {
  Budget::spend(schemas_.size());
  if (std::ranges::any_of(schemas_, rejects_all, &Place::operator*)) return 0;
  unsigned common = ~0U;
  for (const Place& type : all("type")) {
    unsigned named = 0;
    for (const Place& name : type->is_array() ? type.items() : std::vector{type}) {
      const auto* known =
          std::ranges::find_if(kTypeNames, [&](const auto& entry) { return *name == entry.first; });
      if (known == std::end(kTypeNames)) name.refuse(concat(excerpt(*name), " is not a type of JSON Schema"));
      named |= known->second;
    }
    common &= named;
  }
  return common;
}

unsigned SchemaSet::types_to_write() const {
  unsigned implied = 0;
  for (const auto& [keyword, type] : kImpliedTypes) implied |= has(keyword) ? type : 0;
  return implied != 0 && !has("type") ? implied & types() : types();
}

Interval SchemaSet::interval() const {
  Interval interval;
  for (const Place& schema : schemas_) {
    interval.lowest = std::max(interval.lowest, bound_of(schema, "minimum", "exclusiveMinimum", 1));
    interval.highest = std::min(interval.highest, bound_of(schema, "maximum", "exclusiveMaximum", -1));
  }
  return interval;
}

Counts SchemaSet::counts(const std::string& least_keyword, const std::string& most_keyword) const {
  const auto count_at = [](const Place& place) {
    if (type_of(*place) != kInteger || *place < 0) place.refuse("it must be a whole number from 0");
    return static_cast<int64_t>(std::min<long double>(exact_number(*place), kLargestCount));
  };
  Counts counts;
  for (const Place& least : all(least_keyword)) {
    counts.least = std::max(counts.least, count_at(least));
    if (counts.least == kLargestCount) least.refuse("no reply is that long");
  }
  for (const Place& most : all(most_keyword)) {
    if (count_at(most) < counts.most.value_or(kLargestCount)) counts.most = count_at(most);
  }
  return counts;
}

bool SchemaSet::may_admit(const Json& value) const {
  if ((types() & type_of(value)) == 0) return false;
  const auto is_value = [&](const Json& other) { return &value == &other || are_equal(value, other); };
  for (const Place& constant : all("const")) {
    if (!is_value(*constant)) return false;
  }
  for (const Place& list : all("enum")) {
    const bool is_own_item =
        list->is_array() && !list->empty() && &value >= &list->front() && &value <= &list->back();
    if (!is_own_item && std::none_of(list->begin(), list->end(), is_value)) return false;
  }
  if (value.is_number()) {
    const Interval allowed = interval();
    return exact_number(value) >= allowed.lowest && exact_number(value) <= allowed.highest;
  }
  if (const auto* text = value.get_ptr<const std::string*>()) {
    const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    return counts("minLength", "maxLength").contains(std::ranges::count_if(*text, starts_character));
  }
  if (value.is_array()) return counts("minItems", "maxItems").contains(value.size());
  return !value.is_object() || counts("minProperties", "maxProperties").contains(value.size());
}

std::optional<std::vector<const Json*>> SchemaSet::listed_values() const {
  std::vector<Place> listed = all("const");
  if (listed.empty()) {
    if (!has("enum")) return std::nullopt;
    listed = all("enum").front().items();
  }
  std::vector<const Json*> values;
  for (const Place& value : listed) {
    if (!is_plain_json(*value))
      value.refuse("it has NaN, infinity, an integer beyond 64 bits or a lone surrogate");
    if (!may_admit(*value)) continue;
    for (const auto& [keyword, constrained] : kNotForListedValues) {
      if ((constrained & type_of(*value)) != 0 && has(keyword)) {
        all(keyword).front().refuse(R"(this keyword cannot be enforced together with "enum" or "const")");
      }
    }
    values.push_back(value.value);
  }
  return values;
}

std::vector<std::string> SchemaSet::property_names() const {
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const Place& properties : all("properties")) {
    if (!properties->is_object()) properties.refuse("it must be an object");
    for (const auto& [name, schema] : properties->get_ref<const Json::object_t&>()) {
      if (seen.insert(name).second) names.push_back(name);
    }
  }
  for (const Place& required : all("required")) {
    for (const Place& item : required.items()) {
      const auto* name = item->get_ptr<const std::string*>();
      if (name == nullptr) item.refuse("it must be a property's name");
      if (seen.insert(*name).second) names.push_back(*name);
    }
  }
  Budget::spend(100 * names.size());
  return names;
}

bool SchemaSet::is_required(const std::string& name) const {
  const Json wanted = name;
  return std::ranges::any_of(all("required"), [&](const Place& names) {
    Budget::spend(names->size());
    return names->is_array() && std::find(names->begin(), names->end(), wanted) != names->end();
  });
}

bool SchemaSet::is_always_written(const std::string& name) const {
  const auto names_it = [&](const Place& discriminator) {
    const std::optional<Place> tag = discriminator.find("propertyName");
    return tag && **tag == name;
  };
  return is_required(name) || std::ranges::any_of(all("discriminator"), names_it);
}

SchemaSet SchemaSet::of_property(const std::optional<std::string>& name) const {
  SchemaSet set(*document_);
  for (const Place& schema : schemas_) {
    const std::optional<Place> properties = schema.find("properties");
    std::optional<Place> own = name && properties ? properties->find(*name) : std::nullopt;
    // A name that is not declared is written so that it matches the one pattern.
    const std::optional<Place> patterns = schema.find("patternProperties");
    if (!name && patterns && (*patterns)->is_object() && !(*patterns)->empty()) {
      own = patterns->find((*patterns)->begin().key());
    }
    if (!own) own = schema.find("additionalProperties");
    if (own) set.add(*own);
  }
  return set;
}

SchemaSet SchemaSet::of_item(size_t index) const {
  SchemaSet set(*document_);
  for (const Place& schema : schemas_) {
    const std::optional<Place> tuple = tuple_of(schema);
    std::optional<Place> own = schema.find("items");
    if (own && (*own)->is_array()) own = schema.find("additionalItems");
    if (tuple && index < (*tuple)->size()) own = tuple->items()[index];
    if (own) set.add(*own);
  }
  return set;
}

SchemaSet SchemaSet::of_keyword(const std::string& keyword) const {
  SchemaSet set(*document_);
  for (const Place& schema : all(keyword)) set.add(schema);
  return set;
}

size_t SchemaSet::tuple_size() const {
  size_t size = 0;
  for (const Place& schema : schemas_) {
    if (const std::optional<Place> tuple = tuple_of(schema)) size = std::max(size, tuple->items().size());
  }
  return size;
}

bool SchemaSet::excludes(const SchemaSet& other, int depth) const {
  if ((types() & other.types()) == 0) return true;
  if (depth > kDeepestProof) return false;
  if (const std::optional<Place> choice = open_choice()) {
    return std::ranges::all_of(choice->items(), [&](const Place& branch) {
      return choosing(*choice, branch).excludes(other, depth + 1);
    });
  }
  if (const std::optional<Place> choice = other.open_choice()) {
    const auto is_excluded = [&](const Place& branch) {
      return excludes(other.choosing(*choice, branch), depth + 1);
    };
    if (std::ranges::all_of(choice->items(), is_excluded)) return true;
  }
  if (const auto values = listed_values()) {
    return std::ranges::none_of(*values, [&](const Json* value) { return other.may_admit(*value); });
  }
  if (const auto values = other.listed_values()) {
    return std::ranges::none_of(*values, [&](const Json* value) { return may_admit(*value); });
  }
  const unsigned common = types_to_write() & other.types();
  if (common == 0) return true;
  if ((common & ~(kInteger | kFractional)) == 0) {
    return interval().highest < other.interval().lowest || interval().lowest > other.interval().highest;
  }
  const std::vector<std::string> names = property_names();
  if (common != kObject || names.empty() || other.has("patternProperties")) return false;
  // An object that has declared properties is written with no others.
  const auto is_missing = [&](const std::string& name) {
    Budget::spend(names.size());
    return other.is_required(name) && std::ranges::count(names, name) == 0;
  };
  const auto differs = [&](const std::string& name) {
    return (is_always_written(name) || other.is_required(name)) &&
           of_property(name).excludes(other.of_property(name), depth + 1);
  };
  return std::ranges::any_of(other.property_names(), is_missing) || std::ranges::any_of(names, differs);
}

void SchemaSet::refuse(std::string_view why) const { schemas_.at(0).refuse(why); }

}  // namespace shoal::grammar
