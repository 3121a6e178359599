#pragma once

// Asio's older timers need Boost.DateTime, which is slow to compile and, in Boost 1.74, too old for clang.
#define BOOST_ASIO_DISABLE_BOOST_DATE_TIME
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include <array>
#include <list>

#include "shoal/frontends/serve/request_parser.h"

namespace shoal::serve {

class Connection;

// The connections of one server and their shared state. Only the thread that runs `context` uses it.
struct ConnectionPool {
  // Serves a new client. At the connection limit it closes an idle connection, or failing that the new one.
  void admit(boost::asio::ip::tcp::socket socket);

  // Closes every connection as soon as its pending reply has been sent.
  void drain();

  // Evicts connections until their buffers together fit the memory limit.
  void enforce_memory_limit();

  const HttpOptions options;
  const size_t max_connections;
  HttpHandler* handler = nullptr;
  boost::asio::io_context context{1};
  // Least recently active first.
  std::list<std::shared_ptr<Connection>> connections;
  size_t held_bytes = 0;                      // The sum over the connections.
  std::array<char, kMaxHeaderBytes> block{};  // A shared read buffer, so idle connections need none.
};

}  // namespace shoal::serve
