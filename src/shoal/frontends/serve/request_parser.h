#pragma once

#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/http/parser.hpp>

#include <array>
#include <charconv>
#include <deque>

#include "shoal/frontends/serve/http.h"

// This needs Boost, so only http.cpp and connection.cpp, which a build without Boost omits, may include it.
namespace shoal::serve {

inline constexpr size_t kMaxHeaderBytes = 16 << 10;

// Turns one request's bytes into an HttpRequest. Its memory never much exceeds the bytes that have arrived.
class RequestParser {
 public:
  // The body limit applies only after the headers, so that an access error takes precedence over a size
  // error.
  explicit RequestParser(uint64_t max_body_bytes) : max_body_bytes_(max_body_bytes) {
    parser_.header_limit(kMaxHeaderBytes);
    parser_.body_limit(UINT64_MAX);
  }

  // Returns how many bytes it consumed. It pauses at the end of the headers.
  size_t put(std::string_view bytes, boost::system::error_code& error) {
    const bool had_head = has_head();
    const size_t taken = parser_.put(boost::asio::buffer(bytes.data(), bytes.size()), error);
    if (!had_head) {
      head_bytes_ += taken;
      if (head_bytes_ > kMaxHeaderBytes) error = boost::beast::http::error::header_limit;
      take_headers();
      if (has_head()) take_start_line();
    }
    // Beast spends about 80 bytes on each header, and a client can send one in 4.
    parser_.get().clear();
    return taken;
  }

  bool has_begun() const { return parser_.got_some(); }
  bool has_head() const { return parser_.is_header_done(); }
  bool is_done() const { return parser_.is_done(); }
  size_t held_bytes() const { return head_bytes_ + parser_.get().body().size(); }

  // These require has_head().
  const HttpRequest& head() const { return request_; }
  bool wants_body() const { return parser_.get().method() != boost::beast::http::verb::head; }
  bool takes_chunks() const { return parser_.get().version() > 10; }
  bool keeps_alive() const { return takes_chunks() && parser_.keep_alive(); }
  bool declares_too_much() const { return parser_.content_length().value_or(0) > max_body_bytes_; }

  // take() and discard() both free what has arrived.
  HttpRequest take() {
    HttpRequest request = std::move(request_);
    request.body.assign(parser_.get().body().begin(), parser_.get().body().end());
    discard();
    return request;
  }

  void discard() {
    std::exchange(request_, {});
    std::deque<char>().swap(parser_.get().body());
    head_bytes_ = 0;
  }

 private:
  // Beast's string body reserves all that a client declares, before any of it has come.
  struct GrowingBody {
    using value_type = std::deque<char>;

    struct reader {  // NOLINT(readability-identifier-naming): Beast looks for this name.
      template <typename Head>
      reader(Head& /*head*/, value_type& body) : bytes(body) {}

      static void init(const boost::optional<uint64_t>& /*length*/, boost::system::error_code& error) {
        error = {};
      }
      static void finish(boost::system::error_code& error) { error = {}; }

      template <typename Buffers>
      size_t put(const Buffers& buffers, boost::system::error_code& error) {
        error = {};
        for (const auto buffer : boost::beast::buffers_range_ref(buffers)) {
          const auto* begin = static_cast<const char*>(buffer.data());
          bytes.insert(bytes.end(), begin, begin + buffer.size());
        }
        return boost::asio::buffer_size(buffers);
      }

      value_type& bytes;
    };
  };

  static std::string path_of(std::string_view target) {
    target = target.substr(0, target.find('?'));
    std::string path;
    for (size_t at = 0; at < target.size(); ++at) {
      uint8_t byte = 0;
      const char* digits = target.data() + at + 1;
      const bool is_escape = target[at] == '%' && at + 2 < target.size() &&
                             std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
      path += is_escape ? static_cast<char>(byte) : target[at];
      if (is_escape) at += 2;
    }
    return path;
  }

  void take_headers() {
    using Member = std::optional<std::string> HttpRequest::*;
    constexpr std::array<std::pair<const char*, Member>, 7> kKept = {{
        {"Authorization", &HttpRequest::authorization},
        {"Expect", &HttpRequest::expect},
        {"Host", &HttpRequest::host},
        {"Origin", &HttpRequest::origin},
        {"Referer", &HttpRequest::referer},
        {"Sec-Fetch-Site", &HttpRequest::fetch_site},
        {"User-Agent", &HttpRequest::user_agent},
    }};
    for (const auto& field : parser_.get()) {
      for (const auto& [name, member] : kKept) {
        if (!boost::beast::iequals(field.name_string(), name)) continue;
        std::optional<std::string>& kept = request_.*member;
        (kept ? kept->append(", ") : kept.emplace()).append(field.value().data(), field.value().size());
      }
    }
  }

  void take_start_line() {
    request_.method = wants_body() ? std::string(parser_.get().method_string()) : "GET";
    request_.path = path_of(std::string(parser_.get().target()));
    parser_.body_limit(max_body_bytes_);
  }

  uint64_t max_body_bytes_;
  boost::beast::http::request_parser<GrowingBody> parser_;
  HttpRequest request_;
  size_t head_bytes_ = 0;
};

}  // namespace shoal::serve
