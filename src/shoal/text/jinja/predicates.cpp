// What Jinja calls tests: `value is name`.

#include "shoal/text/jinja/builtins.h"
#include "shoal/text/jinja/operators.h"

namespace shoal::text::jinja {
namespace {

template <typename Kind>
Value is_kind(Call& call) {
  return call.subject.is<Kind>();
}

template <bool Truth>
Value is_boolean(Call& call) {
  return call.subject.is<bool>() && call.subject.truthy() == Truth;
}

template <Operator Operation>
Value compare(Call& call) {
  return operate(Operation, call.subject, call[0], call.budget);
}

Value has_remainder(Call& call, const Value& divisor, int64_t remainder) {
  return equal(operate(Operator::Modulo, call.subject, divisor, call.budget), remainder, call.budget);
}

Value is_iterable(Call& call) {
  const Value& value = call.subject;
  return value.string() || value.sequence() || value.mapping() || value.is<Value::Undefined>();
}

// Jinja asks only for a length and indexing, so mappings and undefined values pass.
Value is_sequence(Call& call) {
  return call.subject.sequence() ? Value(call.subject.is_list_or_tuple()) : is_iterable(call);
}

Value is_same(Call& call) {
  if (call[0].is<Value::None>()) return is_kind<Value::None>(call);
  if (!call[0].is<bool>()) unsupported("'sameas' with ", call[0].describe());
  return call[0].truthy() ? is_boolean<true>(call) : is_boolean<false>(call);
}

constexpr Builtin kTests[] = {
    {"defined", [](Call& call) { return Value(!call.subject.is<Value::Undefined>()); }},
    {"undefined", is_kind<Value::Undefined>},
    {"none", is_kind<Value::None>},
    {"boolean", is_kind<bool>},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"integer", is_kind<int64_t>},
    {"float", is_kind<double>},
    {"number", [](Call& call) { return Value(call.subject.is_number()); }},
    {"string", [](Call& call) { return Value(call.subject.string() != nullptr); }},
    {"mapping", [](Call& call) { return Value(call.subject.mapping() != nullptr); }},
    {"iterable", is_iterable},
    {"sequence", is_sequence},
    {"even", [](Call& call) { return has_remainder(call, int64_t{2}, 0); }},
    {"odd", [](Call& call) { return has_remainder(call, int64_t{2}, 1); }},
    {"divisibleby", [](Call& call) { return has_remainder(call, call[0], 0); }, {"num"}, 1},
    {"sameas", is_same, {"other"}, 1},
    {"in", compare<Operator::In>, {"seq"}, 1},
    {"equalto", compare<Operator::Equal>, {"other"}, 1},
    {"eq", compare<Operator::Equal>, {"other"}, 1},
    {"==", compare<Operator::Equal>, {"other"}, 1},
    {"ne", compare<Operator::NotEqual>, {"other"}, 1},
    {"!=", compare<Operator::NotEqual>, {"other"}, 1},
    {"lt", compare<Operator::Less>, {"other"}, 1},
    {"le", compare<Operator::LessEqual>, {"other"}, 1},
    {"gt", compare<Operator::Greater>, {"other"}, 1},
    {"ge", compare<Operator::GreaterEqual>, {"other"}, 1},
};

}  // namespace

const Builtin& test_named(std::string_view name) {
  const Builtin* test = find_builtin(kTests, name);
  if (!test) unsupported("the test '", name, "'");
  return *test;
}

}  // namespace shoal::text::jinja
