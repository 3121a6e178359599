#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace shoal::serve {

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 picks a free port.
  int64_t max_body_bytes = 4 << 20;
  // The seconds allowed for a request to start, for it to arrive in full, and for a client to read more.
  int client_timeout = 60;
};

struct HttpRequest {
  std::string method;  // HEAD is given as GET.
  std::string path;    // Percent-decoded, without the query.
  // Only these headers are kept. The values of a repeated header are joined with commas.
  std::optional<std::string> authorization, expect, host, origin, referer, fetch_site, user_agent;
  std::string body;
};

// The views must point to constants, which keeps a client's text out of the headers.
struct HttpResponse {
  int status = 200;
  std::string_view content_type;
  std::string body;
  std::string_view header;  // Extra headers such as "Allow: GET", without a final CRLF.
};

// A server-sent event. Its data is one line, and its name is a constant or empty.
struct ServerEvent {
  std::string_view name;
  std::string data;
};

// Sends the response to one request without blocking. Any thread may use it, one at a time. Destroying it
// before the response is complete closes the connection.
class ResponseWriter {
 public:
  virtual ~ResponseWriter() = default;

  // Sends a complete response.
  virtual void respond(HttpResponse response) = 0;

  // Alternatively, these send a stream of server-sent events.
  virtual void begin_events() = 0;
  virtual void send_event(const ServerEvent& event) = 0;
  virtual void end_events() = 0;

  // Returns whether the client has disconnected, or was dropped for not reading.
  virtual bool is_abandoned() const = 0;
};

// These methods run on the one thread that serves all connections, so they must be quick.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Returns header lines, each ending in CRLF, to add to any response to this request.
  virtual std::string headers_for(const HttpRequest& head) = 0;

  // May answer a request before its body is read.
  virtual std::optional<HttpResponse> precheck(const HttpRequest& head) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<ResponseWriter> writer) = 0;
  virtual void record_response(int status) = 0;
};

// An HTTP/1.1 server on a thread of its own. It must outlive its ResponseWriters.
class HttpServer {
 public:
  // Binds the port immediately, or throws an InputError.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();

  const std::string& url() const;
  int port() const;
  bool is_loopback() const;

  // `handler` must live until stop() returns.
  void start(HttpHandler& handler);

  // Stops listening, and closes each connection once its reply is sent. No request is handled afterwards.
  void drain();

  // Drains, and gives clients this long to read what has been sent to them.
  void stop(std::chrono::milliseconds grace);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace shoal::serve
