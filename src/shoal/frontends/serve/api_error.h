#pragma once

#include <string>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/frontends/serve/http.h"

namespace shoal::serve {

// An error response with its HTTP status. Any other InputError becomes a plain 400.
class ApiError : public InputError {
 public:
  ApiError(int status, const std::string& message, const char* parameter = nullptr,
           const char* code = nullptr)
      : InputError(message), status_(status), parameter_(parameter), code_(code) {}

  int status() const { return status_; }

  // Returns the error object in OpenAI's format.
  Json json() const;

 private:
  int status_;
  const char* parameter_;  // Both are string constants or null.
  const char* code_;
};

// Serializes JSON as one line, replacing any invalid UTF-8 in its strings.
std::string line_of(const Json& value);

HttpResponse json_response(const Json& value);
HttpResponse error_response(const ApiError& error, std::string_view header = {});

}  // namespace shoal::serve
