#include "shoal/io/grammar/schema.h"

#include <algorithm>
#include <numeric>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/schema_set.h"

namespace shoal::grammar {
namespace {

constexpr int kDeepestSchema = 200;

// An expression, or nothing if no value of the type satisfies the schema.
using Expression = std::optional<std::string>;

// Adds a keyword's place to the errors of `work`.
template <typename Work>
auto at_place(const Place& place, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    place.refuse(error.what());
  }
}

class SchemaWriter {
 public:
  // Between tokens comes nothing, a space, or a line break with its indentation. A model could write freer
  // white space without end. The lookahead spares the matcher most of the tokens that start with a space.
  explicit SchemaWriter(Rules& rules)
      : rules_(rules),
        space_(" " + rules.add(R"x(Regex("( |\n[ \t]{0,40})?") (= ["{}\[\]0-9tfn\-]))x") + " "),
        comma_(R"( ",")" + space_) {}

  // Returns the name of the set's rule.
  Expression rule_for(const SchemaSet& set) {
    if (set.types() == 0) return std::nullopt;
    const auto [entry, is_new] = names_.try_emplace(set.identity());
    Named& named = entry->second;
    if (!is_new) {
      if (named.is_open && !named.name) named.name = rules_.new_name();
      return named.name;
    }
    if (++depth_ > kDeepestSchema) throw OverBudget();
    Budget::spend(2000);
    const std::vector<std::string> alternatives = alternatives_for(set);
    --depth_;
    named.is_open = false;
    if (named.name) {
      if (alternatives.empty()) set.refuse("no value satisfies the schema");
      rules_.define(*named.name, join(alternatives, " | "));
    } else if (!alternatives.empty()) {
      named.name = rules_.add(join(alternatives, " | "));
    }
    return named.name;
  }

 private:
  // A rule gets its name before its body only if it proves to be recursive. The others can share rules.
  struct Named {
    Expression name;
    bool is_open = true;
  };

  std::vector<std::string> alternatives_for(const SchemaSet& set) {
    std::vector<std::string> alternatives;
    const auto add = [&](const Expression& expression) {
      if (expression) alternatives.push_back(*expression);
    };
    if (const std::optional<Place> choice = set.open_choice()) {
      if (choice->pointer.ends_with("/oneOf")) require_exclusive(set, *choice);
      for (const Place& branch : choice->items()) add(rule_for(set.choosing(*choice, branch)));
    } else if (const auto values = set.listed_values()) {
      for (const Json* value : *values) add(quote(value->dump()));
    } else {
      const unsigned types = set.types_to_write();
      if ((types & kObject) != 0) add(object_for(set));
      if ((types & kArray) != 0) add(array_for(set));
      if ((types & kString) != 0) add(string_for(set));
      if ((types & kInteger) != 0) add(number_for(set));
      if ((types & kBoolean) != 0) add(R"("true" | "false")");
      if ((types & kNull) != 0) add(R"("null")");
    }
    return alternatives;
  }

  static void require_exclusive(const SchemaSet& set, const Place& choice) {
    std::vector<SchemaSet> branches;
    for (const Place& branch : choice.items()) branches.push_back(set.choosing(choice, branch));
    for (const SchemaSet& one : branches) {
      for (const SchemaSet& other : branches) {
        if (&one == &other || one.excludes(other)) continue;
        choice.refuse(
            R"(a value might match two of the branches, and that cannot be enforced; write "anyOf")");
      }
    }
  }

  Expression number_for(const SchemaSet& set) {
    const Interval interval = set.interval();
    const std::vector<Place> factors = set.all("multipleOf");
    if (factors.empty())
      return (set.types() & kFractional) != 0 ? json_number(interval) : json_integer(interval);
    int64_t common = 1;
    for (const Place& factor : factors) {
      const bool is_small =
          factor->is_number() && *factor >= 1 && *factor <= INT32_MAX && common <= INT32_MAX;
      if (!is_small || *factor != factor->get<int64_t>()) {
        factor.refuse("it can be enforced only if it is a whole number from 1 to 2147483647");
      }
      common = std::lcm(common, factor->get<int64_t>());
    }
    return at_place(factors.front(), [&] { return json_multiple(common, interval, rules_); });
  }

  // `key_pattern` is one more pattern that the string must match.
  Expression string_for(const SchemaSet& set,
                        const std::optional<std::pair<Place, std::string>>& key_pattern = {}) {
    const Counts length = set.counts("minLength", "maxLength");
    if (!length.contains(length.least)) return std::nullopt;
    std::optional<std::pair<Place, std::string>> pattern = key_pattern;
    for (const Place& place : set.all("pattern")) {
      if (!place->is_string()) place.refuse("it must be a string");
      if (pattern && *place != pattern->second) place.refuse("two patterns cannot be enforced together");
      pattern = {place, place->get<std::string>()};
    }
    // A format is only an annotation to a validator, so a pattern takes precedence.
    for (const Place& place : set.all("format")) {
      const std::string known =
          place->is_string() ? pattern_of_format(place->get<std::string>(), length) : "";
      if (!pattern && !known.empty()) pattern = {place, known};
    }
    if (!pattern) return json_string(length, rules_);
    return at_place(pattern->first, [&] { return json_string_matching(pattern->second, length); });
  }

  Expression array_for(const SchemaSet& set) {
    Counts size = set.counts("minItems", "maxItems");
    const auto tuple_size = static_cast<int64_t>(set.tuple_size());
    std::vector<std::string> items;  // After those of the tuple comes one for all the rest.
    while (std::ssize(items) <= tuple_size && size.most != std::ssize(items)) {
      if (const Expression item = rule_for(set.of_item(items.size()))) {
        items.push_back(*item);
      } else {
        size.most = std::ssize(items);
      }
    }
    if (!size.contains(size.least)) return std::nullopt;
    if (items.empty()) return R"("[]")";

    std::string list;
    for (int64_t index = std::ssize(items) - 1; index >= 0; --index) {
      if (index == tuple_size) {
        // xgrammar miscounts a long repetition of something that ends with a rule, so the comma comes last.
        list =
            repeated("(" + space_ + items[index] + R"( ","))", std::max<int64_t>(size.least - index - 1, 0),
                     size.most ? std::optional(*size.most - index - 1) : std::nullopt) +
            space_ + items[index];
      } else {
        const std::string rest = list.empty() ? "" : R"( "," )" + rules_.add(list);
        list = space_ + items[index] + (rest.empty() || index + 1 < size.least ? rest : " (" + rest + ")?");
      }
    }
    return concat(R"("[" )", list, space_, R"("]")", size.least == 0 ? R"( | "[]")" : "");
  }

  Expression object_for(const SchemaSet& set) {
    const std::vector<std::string> names = set.property_names();
    const bool is_open =
        !set.has("properties") || set.has("additionalProperties") || set.has("patternProperties");
    return names.empty() && is_open ? map_for(set) : record_for(set, names);
  }

  // An object with the named properties, in their order, and no others.
  Expression record_for(const SchemaSet& set, const std::vector<std::string>& names) {
    constexpr const char* kNotWithNames = "it cannot be enforced together with named properties";
    if (set.has("patternProperties")) set.all("patternProperties").front().refuse(kNotWithNames);
    const SchemaSet keys = set.of_keyword("propertyNames");
    if (keys.has("pattern") || keys.open_choice()) keys.refuse(kNotWithNames);
    std::string members;  // From the current property on, with at least one of them present.
    int64_t required = 0, possible = 0;
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      const bool is_required = set.is_always_written(*name);
      const Expression value = keys.may_admit(*name) ? rule_for(set.of_property(*name)) : std::nullopt;
      if (!value && is_required) return std::nullopt;
      if (!value) continue;
      Budget::spend(members.size() / 16);
      const std::string member = quote(Json(*name).dump() + ":") + space_ + *value;
      if (members.empty()) {
        members = member;
      } else if (is_required && required > 0) {
        members = concat(member, comma_, members);
      } else {
        const std::string rest = rules_.add(members);
        members = required > 0 ? concat(member, comma_, rest) : concat(member, " (", comma_, rest, ")?");
        if (!is_required) members = any_of({members, rest});
      }
      required += is_required ? 1 : 0;
      ++possible;
    }
    const Counts size = set.counts("minProperties", "maxProperties");
    if (size.least > std::max<int64_t>(required, 1) || !size.contains(possible)) {
      set.refuse(R"("minProperties" and "maxProperties" cannot be enforced on optional properties)");
    }
    return braced(members, required == 0 && size.least == 0);
  }

  // An object whose keys the model chooses.
  Expression map_for(const SchemaSet& set) {
    const Counts size = set.counts("minProperties", "maxProperties");
    if (size.least > 1)
      set.refuse(R"("minProperties" above 1 cannot be enforced, since a key might come twice)");
    const Expression value = rule_for(set.of_property(std::nullopt));
    const Expression key = key_for(set);
    if (!value || !key || size.most == 0) return size.least == 0 ? Expression(R"("{}")") : std::nullopt;
    const std::string member = rules_.add(*key + R"( ":")" + space_ + *value);
    const std::string others = repeated("(" + space_ + member + R"( ","))", 0,
                                        size.most ? std::optional(*size.most - 1) : std::nullopt);
    return concat(R"("{" )", others, space_, member, space_, R"("}")", size.least == 0 ? R"( | "{}")" : "");
  }

  Expression key_for(const SchemaSet& set) {
    std::optional<std::pair<Place, std::string>> pattern;
    for (const Place& patterns : set.all("patternProperties")) {
      if (!patterns->is_object() || patterns->size() > (pattern ? 0 : 1)) {
        patterns.refuse("it can be enforced only as an object with one pattern");
      }
      if (!patterns->empty()) pattern = {patterns, patterns->begin().key()};
    }
    const SchemaSet names = set.of_keyword("propertyNames");
    if ((names.types() & kString) == 0) return std::nullopt;
    const auto listed = names.listed_values();
    if (names.open_choice() || (listed && pattern))
      names.refuse("this combination cannot be enforced on keys");
    if (!listed) return string_for(names, pattern);
    std::vector<std::string> keys;
    for (const Json* name : *listed) {
      if (name->is_string()) keys.push_back(quote(name->dump()));
    }
    return keys.empty() ? std::nullopt : Expression(any_of(keys));
  }

  std::string braced(const std::string& members, bool may_be_empty) const {
    if (members.empty()) return R"("{}")";
    return concat(R"("{")", space_, members, space_, R"("}")", may_be_empty ? R"( | "{}")" : "");
  }

  Rules& rules_;
  std::string space_, comma_;
  std::map<std::vector<const Json*>, Named> names_;
  int depth_ = 0;
};

}  // namespace

std::string add_schema(const Json& document, const std::string& pointer, Rules& rules) {
  SchemaSet set(document);
  set.add(place_in(document, pointer));
  const Expression rule = SchemaWriter(rules).rule_for(set);
  require(rule.has_value(),
          "no value satisfies the schema; look for bounds or types that contradict each other");
  return *rule;
}

}  // namespace shoal::grammar
