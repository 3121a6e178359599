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

// What the connections of one server share. Only the thread that runs `context` uses it.
struct ConnectionPool {
  // Serves a new client. If there are too many, one that is idle gives way, or else the new one.
  void admit(boost::asio::ip::tcp::socket socket);

  // Closes every connection as soon as it is owed no reply.
  void drain();

  // Makes connections give way until together they hold no more than the limit.
  void enforce_memory_limit();

  const HttpOptions options;
  const size_t max_connections;
  HttpHandler* handler = nullptr;
  boost::asio::io_context context{1};
  // In the parsed in which they began to wait for their client to send or to read.
  std::list<std::shared_ptr<Connection>> connections;
  size_t held_bytes = 0;                      // The sum over the connections.
  std::array<char, kMaxHeaderBytes> block{};  // Each read lands here, so an idle connection needs no buffer.
};

}  // namespace shoal::serve
