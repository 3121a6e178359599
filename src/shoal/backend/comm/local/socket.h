#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shoal/core/file.h"

// Unix sockets that preserve message boundaries and can pass a descriptor. Their names are in the abstract
// namespace, so they leave no file. They talk only to processes of the same user.
namespace shoal::comm {

using Deadline = std::chrono::steady_clock::time_point;

struct Message {
  std::string text;
  Descriptor attachment;
};

// Returns an empty descriptor if the name is in use.
Descriptor listen_at(std::string_view name);

// Returns an empty descriptor if the client is another user.
Descriptor accept_client(const Descriptor& listener);

// Returns an empty descriptor if nobody is listening yet.
Descriptor connect_to(std::string_view name);

// The text must not be empty. A message to a peer that has closed its socket is dropped.
void send_message(const Descriptor& socket, const Message& message);

// Returns nothing if the peer has closed its socket.
std::optional<Message> receive_message(const Descriptor& socket);

// Returns the index of a socket that is readable or closed, or nothing at the deadline.
std::optional<size_t> wait_for_any(std::span<const Descriptor> sockets, Deadline deadline);

}  // namespace shoal::comm
