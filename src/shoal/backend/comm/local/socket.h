#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shoal/core/file.h"

// Unix sockets that carry whole messages. Their names are abstract, so they leave no file, and they talk only
// to processes of the same user.
namespace shoal::comm {

using Deadline = std::chrono::steady_clock::time_point;

struct Message {
  std::string text;
  Descriptor attachment;
};

// No descriptor if the name is in use.
Descriptor listen_at(std::string_view name);

// No descriptor if the client was another user.
Descriptor accept_client(const Descriptor& listener);

// No descriptor if nobody listens yet.
Descriptor connect_to(std::string_view name);

// The text is not empty. A message to a peer that has gone is dropped.
void send_message(const Descriptor& socket, const Message& message);

// Nothing if the peer has gone.
std::optional<Message> receive_message(const Descriptor& socket);

// The index of a socket that has a message, a client or a closed end; nothing at the deadline.
std::optional<size_t> wait_for_any(std::span<const Descriptor> sockets, Deadline deadline);

}  // namespace shoal::comm
