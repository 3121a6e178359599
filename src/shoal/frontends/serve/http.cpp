#include "shoal/frontends/serve/http.h"

#include <sys/resource.h>

#include <future>

#include "shoal/core/error.h"
#include "shoal/frontends/serve/connection.h"

namespace shoal::serve {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

constexpr size_t kMaxConnections = 4096;

// Raises the limit on open files as far as is needed, and leaves some for the rest of the program.
size_t affordable_connections() {
  constexpr rlim_t kReserved = 128;
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::max(files.rlim_cur, std::min(files.rlim_max, kMaxConnections + kReserved));
  ::setrlimit(RLIMIT_NOFILE, &files);
  return std::min(kMaxConnections, files.rlim_cur - std::min(kReserved, files.rlim_cur / 2));
}

}  // namespace

class HttpServer::Listener {
 public:
  explicit Listener(const HttpOptions& options)
      : pool_{.options = options, .max_connections = affordable_connections()},
        acceptor_(pool_.context),
        retry_(pool_.context) {
    try {
      const tcp::endpoint wanted =
          *tcp::resolver(pool_.context).resolve(options.host, std::to_string(options.port)).begin();
      acceptor_ = tcp::acceptor(pool_.context, wanted);
    } catch (const boost::system::system_error& error) {
      reject("cannot listen on \"", options.host, "\", port ", options.port, ": ", error.code().message(),
             "; choose another --host or --port");
    }
    url = concat("http://", acceptor_.local_endpoint());
    port = acceptor_.local_endpoint().port();
    is_loopback = acceptor_.local_endpoint().address().is_loopback();
  }

  void start(HttpHandler& handler) {
    pool_.handler = &handler;
    accept();
    running_ = std::async(std::launch::async, [this] { pool_.context.run(); });
  }

  void drain() {
    if (!running_.valid() || std::exchange(is_draining_, true)) return;
    std::promise<void> done;
    asio::post(pool_.context, [&] {
      acceptor_.close();
      pool_.drain();
      done.set_value();
    });
    done.get_future().wait();
  }

  // An open connection always has a timer pending, so the thread exits when the last one closes.
  void stop(std::chrono::milliseconds grace) {
    if (!running_.valid()) return;
    drain();
    running_.wait_for(grace);
    pool_.context.stop();
    std::exchange(running_, {}).wait();
  }

  std::string url;
  int port;
  bool is_loopback;

 private:
  void accept() {
    acceptor_.async_accept([this](const error_code& error, tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) return accept_later();
      pool_.admit(std::move(socket));
      accept();
    });
  }

  // accept() usually fails for lack of descriptors or memory, which an immediate retry would not cure.
  void accept_later() {
    retry_.expires_after(50ms);
    retry_.async_wait([this](const error_code&) { accept(); });
  }

  ConnectionPool pool_;
  tcp::acceptor acceptor_;
  asio::steady_timer retry_;
  std::future<void> running_;
  bool is_draining_ = false;
};

HttpServer::HttpServer(const HttpOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;

const std::string& HttpServer::url() const { return listener_->url; }
int HttpServer::port() const { return listener_->port; }
bool HttpServer::is_loopback() const { return listener_->is_loopback; }
void HttpServer::start(HttpHandler& handler) { listener_->start(handler); }
void HttpServer::drain() { listener_->drain(); }
void HttpServer::stop(std::chrono::milliseconds grace) { listener_->stop(grace); }

}  // namespace shoal::serve
