#include "shoal/frontends/serve/chat_page.h"

#include "shoal_serve_files.h"

namespace shoal::serve {
namespace {

// The page may reach only this server, cannot be framed by another, and cannot turn a string into markup.
constexpr std::string_view kPageHeaders =
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Cache-Control: no-cache";

HttpResponse page_file(std::string_view content_type, std::string_view body) {
  return {.content_type = content_type, .body = std::string(body), .header = kPageHeaders};
}

}  // namespace

std::map<std::string, HttpResponse> chat_page_files(bool needs_key) {
  constexpr std::string_view kSlot = "{{needs_key}}", kScript = "text/javascript; charset=utf-8";
  std::string page(embedded::kChatHtml);
  page.replace(page.find(kSlot), kSlot.size(), needs_key ? "true" : "false");
  return {{"/", page_file("text/html; charset=utf-8", page)},
          {"/chat.css", page_file("text/css; charset=utf-8", embedded::kChatCss)},
          {"/chat.js", page_file(kScript, embedded::kChatJs)},
          {"/client.js", page_file(kScript, embedded::kClientJs)}};
}

}  // namespace shoal::serve
