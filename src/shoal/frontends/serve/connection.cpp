#include "shoal/frontends/serve/connection.h"

#include <atomic>

#include "shoal/frontends/serve/api_error.h"

namespace shoal::serve {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr size_t kMaxUnsentBytes = 32 << 20;

// This limits all unfinished requests and unread responses together. A large --max-body-bytes raises it.
constexpr size_t kMaxHeldBytes = 128 << 20;

// Closing a socket with unread input resets it, and the client might never see why it was refused.
constexpr auto kLingerTime = 2s;

}  // namespace

// One client's connection. A read is always pending, so it learns at once when the client disconnects. Only
// the server's thread uses it, except for is_abandoned().
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(ConnectionPool& pool, tcp::socket socket)
      : pool_(pool), socket_(std::move(socket)), timer_(pool.context) {}

  void start() {
    place_ = pool_.connections.insert(pool_.connections.end(), shared_from_this());
    error_code ignored;
    ignored = socket_.set_option(tcp::no_delay(true), ignored);
    ignored = socket_.non_blocking(true, ignored);
    await_request();
    read();
  }

  bool is_abandoned() const { return abandoned_; }
  bool is_answering() const { return state_ == State::Answering; }

  size_t held_bytes() const { return held_bytes_; }

  // Frees the buffers by failing the current request.
  void evict() {
    if (state_ != State::Receiving) return close();
    refuse(error_response({429, "too many requests are still arriving; try again soon"}));
  }

  void drain() {
    keep_alive_ = false;
    if (state_ == State::Receiving) close();
  }

  void close() {
    if (std::exchange(state_, State::Closed) == State::Closed) return;
    abandoned_ = true;
    error_code ignored;
    ignored = socket_.close(ignored);
    timer_.cancel();
    // The buffers are freed now, because a job may keep this object alive for a while.
    parser_->discard();
    for (std::string* buffer : {&input_, &sending_, &queued_}) std::string().swap(*buffer);
    count_memory();
    pool_.connections.erase(place_);  // The pending read, or the caller, still holds this.
  }

  void respond(const HttpResponse& response) {
    std::string fields = concat("Content-Length: ", response.body.size(), "\r\n");
    if (!response.header.empty()) fields += concat(response.header, "\r\n");
    is_complete_ = true;
    send(head(response.status, response.content_type, fields) + (wants_body_ ? response.body : ""));
  }

  // HTTP/1.0 has no chunks, so there the end of the connection is the end of the stream.
  void begin_events() {
    keep_alive_ = keep_alive_ && takes_chunks_;
    send(head(200, "text/event-stream",
              concat("Cache-Control: no-cache\r\n", takes_chunks_ ? "Transfer-Encoding: chunked\r\n" : "")));
  }

  void send_chunk(const std::string& bytes) {
    send(takes_chunks_ ? concat(std::hex, bytes.size(), "\r\n", bytes, "\r\n") : bytes);
  }

  void end_events() {
    is_complete_ = true;
    send_chunk("");
  }

 private:
  enum class State { Receiving, Answering, Lingering, Closed };

  void count_memory() {
    const size_t now = parser_->held_bytes() + input_.capacity() + sending_.capacity() + queued_.capacity();
    pool_.held_bytes -= held_bytes_;
    held_bytes_ = state_ == State::Closed ? 0 : now;
    pool_.held_bytes += held_bytes_;
  }

  void mark_recently_active() {
    pool_.connections.splice(pool_.connections.end(), pool_.connections, place_);
  }

  void close_at(Clock::time_point deadline) {
    timer_.expires_at(deadline);
    timer_.async_wait([self = shared_from_this()](const error_code& error) {
      if (!error && self->timer_.expiry() <= Clock::now()) self->close();
    });
  }

  Clock::time_point client_deadline() const {
    return Clock::now() + std::chrono::seconds(pool_.options.client_timeout);
  }

  void await_request() {
    state_ = State::Receiving;
    is_complete_ = false;
    wants_body_ = true;
    headers_.clear();
    parser_.emplace(pool_.options.max_body_bytes);
    mark_recently_active();
    close_at(client_deadline());
  }

  void read() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](error_code error) {
      const size_t count = error ? 0 : self->socket_.read_some(asio::buffer(self->pool_.block), error);
      if (error == asio::error::would_block) return self->read();
      error ? self->end_input() : self->take_input(count);
    });
  }

  // A client that has only shut down its sending side still gets a reply that is ready.
  void end_input() {
    abandoned_ = true;
    keep_alive_ = false;
    if (state_ != State::Answering) close();
  }

  void take_input(size_t count) {
    const bool starts_request = state_ == State::Receiving && input_.empty() && !parser_->has_begun();
    if (starts_request) {
      mark_recently_active();
      close_at(client_deadline());
    }
    // A client that pipelines too far ahead must resend those requests on a new connection.
    if (state_ == State::Answering && input_.size() > kMaxHeaderBytes) keep_alive_ = false;
    if (state_ == State::Receiving || keep_alive_) input_.append(pool_.block.data(), count);
    parse();
    pool_.enforce_memory_limit();
    if (state_ != State::Closed) read();
  }

  void parse() {
    while (state_ == State::Receiving && !input_.empty()) {
      const bool had_head = parser_->has_head();
      error_code error;
      input_.erase(0, parser_->put(input_, error));
      if (error == http::error::need_more && input_.size() <= 2 * kMaxHeaderBytes) break;
      if (error) return refuse(response_to(error));
      if (!had_head && parser_->has_head()) on_headers();
      if (state_ == State::Receiving && parser_->is_done()) on_body();
    }
    if (input_.empty()) input_.shrink_to_fit();
    count_memory();
  }

  HttpResponse response_to(const error_code& error) const {
    if (error == http::error::body_limit) {
      return error_response({413, concat("the body is larger than the ", pool_.options.max_body_bytes,
                                         " bytes that this server takes")});
    }
    if (error == http::error::header_limit || error == http::error::need_more) {
      return error_response({431, concat("the headers are larger than ", kMaxHeaderBytes, " bytes")});
    }
    return error_response({400, concat("the request is not valid HTTP: ", error.message())});
  }

  void on_headers() {
    const HttpRequest& request = parser_->head();
    wants_body_ = parser_->wants_body();
    takes_chunks_ = parser_->takes_chunks();
    keep_alive_ = parser_->keeps_alive();
    headers_ = pool_.handler->headers_for(request);
    if (const std::optional<HttpResponse> refusal = pool_.handler->precheck(request)) return refuse(*refusal);
    if (parser_->declares_too_much()) return refuse(response_to(http::error::body_limit));
    if (takes_chunks_ && boost::beast::iequals(request.expect.value_or(""), "100-continue")) {
      send("HTTP/1.1 100 Continue\r\n\r\n");
    }
  }

  void on_body();

  void refuse(const HttpResponse& response) {
    state_ = State::Answering;
    keep_alive_ = keep_alive_ && parser_->is_done();
    parser_->discard();
    if (!parser_->is_done()) std::string().swap(input_);
    respond(response);
  }

  std::string head(int status, std::string_view content_type, std::string_view fields) const {
    pool_.handler->record_response(status);
    return concat("HTTP/1.1 ", status, " ", http::obsolete_reason(http::int_to_status(status)),
                  "\r\nContent-Type: ", content_type, "\r\n", headers_, fields,
                  keep_alive_ ? "" : "Connection: close\r\n", "\r\n");
  }

  void send(const std::string& bytes) {
    if (queued_.size() > kMaxUnsentBytes) close();
    if (state_ == State::Closed) return;
    queued_ += bytes;
    if (sending_.empty()) write(0);
    count_memory();
  }

  void write(size_t sent) {
    if (sent == sending_.size()) {
      sent = 0;
      std::string().swap(sending_);
      sending_.swap(queued_);
      if (!sending_.empty()) mark_recently_active();
      count_memory();
    }
    if (is_answering()) close_at(sending_.empty() ? Clock::time_point::max() : client_deadline());
    if (sending_.empty()) {
      if (is_complete_) end_reply();
      return;
    }
    socket_.async_write_some(asio::buffer(sending_) + sent,
                             [self = shared_from_this(), sent](const error_code& error, size_t count) {
                               const bool is_over = error || self->state_ == State::Closed;
                               is_over ? self->close() : self->write(sent + count);
                             });
  }

  void end_reply() {
    if (keep_alive_) {
      await_request();
      return parse();
    }
    if (abandoned_ || (parser_->is_done() && input_.empty())) return close();
    state_ = State::Lingering;
    error_code ignored;
    ignored = socket_.shutdown(tcp::socket::shutdown_send, ignored);
    close_at(Clock::now() + kLingerTime);
  }

  ConnectionPool& pool_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  std::list<std::shared_ptr<Connection>>::iterator place_;
  State state_ = State::Receiving;
  std::atomic<bool> abandoned_ = false;

  size_t held_bytes_ = 0;  // Its contribution to the pool's held_bytes.

  std::string input_;  // Bytes that the parser has not yet consumed.
  std::optional<RequestParser> parser_;
  std::string headers_;  // The handler's header lines for the current response.
  bool keep_alive_ = false;
  bool takes_chunks_ = false;
  bool wants_body_ = true;

  std::string sending_;  // Not empty while a write is pending.
  std::string queued_;
  bool is_complete_ = false;  // Whether all of the reply has been given to send().
};

namespace {

// Posts calls from any thread to the connection's thread.
class PostedWriter final : public ResponseWriter {
 public:
  PostedWriter(ConnectionPool& pool, std::shared_ptr<Connection> connection)
      : pool_(pool), connection_(std::move(connection)) {}

  ~PostedWriter() override {
    if (!is_complete_) post([](Connection& connection) { connection.close(); });
  }

  void respond(HttpResponse response) override {
    is_complete_ = true;
    post([response = std::move(response)](Connection& connection) { connection.respond(response); });
  }

  void begin_events() override {
    post([](Connection& connection) { connection.begin_events(); });
  }

  void send_event(const ServerEvent& event) override {
    const std::string name = event.name.empty() ? "" : concat("event: ", event.name, '\n');
    post([text = concat(name, "data: ", event.data, "\n\n")](Connection& connection) {
      connection.send_chunk(text);
    });
  }

  void end_events() override {
    is_complete_ = true;
    post([](Connection& connection) { connection.end_events(); });
  }

  bool is_abandoned() const override { return connection_->is_abandoned(); }

 private:
  void post(std::function<void(Connection&)> call) {
    asio::post(pool_.context, [&pool = pool_, connection = connection_, call = std::move(call)] {
      call(*connection);
      pool.enforce_memory_limit();
    });
  }

  ConnectionPool& pool_;
  std::shared_ptr<Connection> connection_;
  bool is_complete_ = false;
};

}  // namespace

void Connection::on_body() {
  state_ = State::Answering;
  close_at(Clock::time_point::max());
  pool_.handler->handle(parser_->take(), std::make_shared<PostedWriter>(pool_, shared_from_this()));
}

// The connection that has been idle longest is closed, so that idle clients cannot lock others out.
void ConnectionPool::admit(tcp::socket socket) {
  if (connections.size() >= max_connections) {
    const auto idle = std::ranges::find_if_not(connections, &Connection::is_answering);
    if (idle == connections.end()) return;
    std::shared_ptr(*idle)->close();
  }
  std::make_shared<Connection>(*this, std::move(socket))->start();
}

void ConnectionPool::drain() {
  for (const auto& connection : std::list(connections)) connection->drain();
}

// Among the connections that hold more than an equal share, the least recently active is evicted. A small
// request is therefore never dropped, and a large one outlives those that stall. The last such connection
// stays, because a single response may exceed the limit.
void ConnectionPool::enforce_memory_limit() {
  const auto largest_body = static_cast<size_t>(std::min(options.max_body_bytes, INT64_MAX / 4));
  const size_t limit = std::max(kMaxHeldBytes, 4 * largest_body);
  const auto is_large = [&](const auto& connection) {
    return connection->held_bytes() > limit / connections.size();
  };
  while (held_bytes > limit && std::ranges::count_if(connections, is_large) > 1) {
    std::shared_ptr(*std::ranges::find_if(connections, is_large))->evict();
  }
}

}  // namespace shoal::serve
