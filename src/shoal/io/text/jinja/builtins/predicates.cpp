// What Jinja calls tests: `value is name`.

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/operators.h"
#include "shoal/io/text/jinja/print.h"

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

// Jinja asks only for a length and indexing, so mappings and undefined values pass.
Value is_sequence(Call& call) {
  return call.subject.sequence() ? call.subject.is_indexable() : call.subject.is_iterable();
}

// An undefined value passes, because it has a method that fails when it is called.
Value is_callable(Call& call) {
  const Value& value = call.subject;
  return value.is<Value::Macro>() || value.is<Value::Method>() || value.is<const Builtin*>() ||
         value.is<Loop*>() || value.is<Value::Undefined>();
}

// In Python, whether equal numbers or strings are one object is unspecified. Here they always are.
Value is_same(Call& call) {
  const Value& value = call.subject;
  if (value.identity() || value.is<Value::Undefined>())
    return value.identity() && value.identity() == call[0].identity();
  return value.is<bool>() == call[0].is<bool>() && value.is<double>() == call[0].is<double>() &&
         equal(value, call[0], call.budget);
}

template <bool Upper>
Value has_case(Call& call) {
  return invoke_string_method(Upper ? "isupper" : "islower", stringify(call.subject, call.budget), {},
                              call.runtime);
}

template <const Builtin* Find(std::string_view)>
Value exists(Call& call) {
  return call.subject.string() && Find(*call.subject.string());
}

constexpr Builtin kTests[] = {
    {"defined", [](Call& call) { return Value(!call.subject.is<Value::Undefined>()); }},
    {"undefined", is_kind<Value::Undefined>},
    {"none", is_kind<Value::None>},
    {"boolean", is_kind<bool>},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"integer",
     [](Call& call) { return Value(call.subject.is<int64_t>() || call.subject.is<Value::LongInteger>()); }},
    {"float", is_kind<double>},
    {"number", [](Call& call) { return Value(call.subject.is_any_number()); }},
    {"string", [](Call& call) { return Value(call.subject.string() != nullptr); }},
    {"mapping", [](Call& call) { return Value(call.subject.mapping() != nullptr); }},
    {"iterable", [](Call& call) { return Value(call.subject.is_iterable() || call.subject.is<Loop*>()); }},
    {"sequence", is_sequence},
    {"callable", is_callable},
    {"escaped", [](Call& call) { return Value(call.subject.is_markup()); }},
    {"lower", has_case<false>},
    {"upper", has_case<true>},
    {"filter", exists<find_filter>},
    {"test", exists<find_test>},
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
    {"<", compare<Operator::Less>, {"other"}, 1},
    {"lessthan", compare<Operator::Less>, {"other"}, 1},
    {"le", compare<Operator::LessEqual>, {"other"}, 1},
    {"<=", compare<Operator::LessEqual>, {"other"}, 1},
    {"gt", compare<Operator::Greater>, {"other"}, 1},
    {">", compare<Operator::Greater>, {"other"}, 1},
    {"greaterthan", compare<Operator::Greater>, {"other"}, 1},
    {"ge", compare<Operator::GreaterEqual>, {"other"}, 1},
    {">=", compare<Operator::GreaterEqual>, {"other"}, 1},
};

}  // namespace

Table predicates() { return kTests; }

}  // namespace shoal::text::jinja
