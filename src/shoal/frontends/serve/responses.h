#pragma once

#include <string>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/frontends/serve/http.h"

namespace shoal::serve {

// What a client is told instead of a reply. Any other InputError is a plain 400.
class ApiError : public InputError {
 public:
  ApiError(int status, const std::string& message, const char* parameter = nullptr,
           const char* code = nullptr)
      : InputError(message), status_(status), parameter_(parameter), code_(code) {}

  int status() const { return status_; }

  // In OpenAI's form.
  Json json() const;

 private:
  int status_;
  const char* parameter_;  // Constants, or null.
  const char* code_;
};

// One line of valid UTF-8, whatever the strings hold.
std::string line_of(const Json& value);

HttpResponse json_response(const Json& value);
HttpResponse error_response(const ApiError& error, std::string_view header = {});

}  // namespace shoal::serve
