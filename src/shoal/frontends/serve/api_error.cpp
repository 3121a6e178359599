#include "shoal/frontends/serve/api_error.h"

namespace shoal::serve {
namespace {

const char* type_of(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status >= 500 ? "server_error" : "invalid_request_error";
}

}  // namespace

Json ApiError::json() const {
  const auto or_null = [](const char* text) { return text == nullptr ? Json() : Json(text); };
  const Json details = {{"message", what()},
                        {"type", type_of(status_)},
                        {"param", or_null(parameter_)},
                        {"code", or_null(code_)}};
  return {{"error", details}};
}

// The output is ASCII, because many readers also split lines at characters such as U+2028.
std::string line_of(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

HttpResponse json_response(const Json& value) {
  return {.content_type = "application/json", .body = line_of(value)};
}

HttpResponse error_response(const ApiError& error, std::string_view header) {
  HttpResponse response = json_response(error.json());
  response.status = error.status();
  response.header = error.status() == 429 ? "Retry-After: 1" : header;
  return response;
}

}  // namespace shoal::serve
