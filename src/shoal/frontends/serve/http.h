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
  int port = 8000;  // 0 takes any that is free.
  int64_t max_body_bytes = 4 << 20;
  // Seconds for a request to begin, for all of it to arrive, and for a client to take more of a reply.
  int client_timeout = 60;
};

struct HttpRequest {
  std::string method;  // HEAD is given as GET.
  std::string path;    // Percent-decoded, without the query.
  // The headers that matter here. One that came several times has its values joined with commas.
  std::optional<std::string> authorization, expect, host, origin, referer, fetch_site, user_agent;
  std::string body;
};

// The views are of constants, which keeps a client's text out of the headers.
struct HttpResponse {
  int status = 200;
  std::string_view content_type;
  std::string body;
  std::string_view header;  // Any more, such as "Allow: GET", without the last line's end.
};

// The way back to the client of one request. Any thread may use it, one at a time, and nothing here waits.
// Dropping it before the reply is complete closes the connection.
class ResponseWriter {
 public:
  virtual ~ResponseWriter() = default;

  // Either this,
  virtual void respond(HttpResponse response) = 0;

  // or a stream of server-sent events, each of one line.
  virtual void begin_events() = 0;
  virtual void send_event(std::string_view data) = 0;
  virtual void end_events() = 0;

  // Whether the client has hung up, or was dropped for not reading.
  virtual bool is_abandoned() const = 0;
};

// Called on the thread that serves every connection, so each call must be quick.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // The header lines for any response to this request, each with its end.
  virtual std::string headers_for(const HttpRequest& head) = 0;

  // May answer a request before its body is read.
  virtual std::optional<HttpResponse> precheck(const HttpRequest& head) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<ResponseWriter> writer) = 0;
  virtual void record_response(int status) = 0;
};

// HTTP/1.1 on one thread of its own. It must outlive its exchanges.
class HttpServer {
 public:
  // Takes the port at once. Failing to is an InputError.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();

  const std::string& url() const;
  int port() const;
  bool is_loopback() const;

  // `handler` must live until stop() returns.
  void start(HttpHandler& handler);

  // Closes the port, and every connection as soon as it is owed no reply. No request is handled after it
  // returns.
  void drain();

  // Drains, and gives clients this long to take what has been sent to them.
  void stop(std::chrono::milliseconds grace);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace shoal::serve
