#include "shoal/frontends/serve/body.h"

#include "shoal/frontends/serve/api_error.h"
#include "shoal/io/data/fields.h"

namespace shoal::serve {

void refuse_value(const char* name, const Json& value, std::string_view why) {
  throw ApiError(400, concat('"', name, "\" is ", excerpt(value), ", but ", why), name);
}

void refuse_absence(const char* name) {
  throw ApiError(400, concat("the body has no \"", name, "\"; add it"), name);
}

Body::Body(std::string_view text) : object_(parse_json(text, "the body", kBodyLimits)) {
  require(object_.is_object(), "the body must be a JSON object");
}

const Json* Body::find(const char* name) const { return data::find_field(object_, name); }

const Json& Body::get(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) refuse_absence(name);
  return *value;
}

bool Body::flag(const char* name, bool fallback) const {
  const Json* value = find(name);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(name, "it must be true or false");
  return value->get<bool>();
}

std::optional<int64_t> Body::integer(const char* name, int64_t least, int64_t most) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  const bool fits =
      value->is_number_unsigned() ? value->get<uint64_t>() <= INT64_MAX : value->is_number_integer();
  if (!fits || value->get<int64_t>() < least || value->get<int64_t>() > most) {
    refuse(name, concat("it must be a whole number from ", least, " to ", most));
  }
  return value->get<int64_t>();
}

std::optional<std::string> Body::text(const char* name, size_t most_bytes) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string() || value->get_ref<const std::string&>().size() > most_bytes) {
    refuse(name, concat("it must be a string of at most ", most_bytes, " bytes"));
  }
  return value->get<std::string>();
}

std::optional<double> Body::number(const char* name, double least, double most) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most) {
    refuse(name, concat("it must be a number from ", least, " to ", most));
  }
  return value->get<double>();
}

std::vector<std::string> Body::strings(const char* name) const {
  const Json list = get(name).is_array() ? get(name) : Json::array({get(name)});
  if (!std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_string))) {
    refuse(name, "it must be a string or a list of strings");
  }
  return list;
}

void Body::refuse(const char* name, std::string_view why) const { refuse_value(name, get(name), why); }

}  // namespace shoal::serve
