#include "shoal/backend/comm/local/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/random.h"

namespace shoal::comm {
namespace {

constexpr size_t kLongestMessage = 4096;

// Calls bind or connect. The name is hashed, since an address holds only about a hundred bytes.
template <typename Action>
bool at_address(std::string_view name, const Descriptor& socket, Action action) {
  const std::string path =
      concat('\0', "shoal-", ::geteuid(), "-", std::hex, RandomKey(0).with(name).bits(0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  const socklen_t length = offsetof(sockaddr_un, sun_path) + path.size();
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) == 0;
}

// The socket is non-blocking, so that every wait can have a deadline.
Descriptor open_socket() {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail("cannot open a socket: ", errno_text());
  return socket;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == ::geteuid();
}

// The header of sendmsg and recvmsg, with room for one descriptor.
struct Envelope {
  Envelope(const char* text, size_t length) : contents{const_cast<char*>(text), length} {}
  Envelope(const Envelope&) = delete;

  iovec contents;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{
      .msg_iov = &contents, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control)};
};

}  // namespace

Descriptor listen_at(std::string_view name) {
  Descriptor socket = open_socket();
  if (at_address(name, socket, ::bind) && ::listen(socket.get(), SOMAXCONN) == 0) return socket;
  if (errno != EADDRINUSE) fail("cannot listen for other ranks: ", errno_text());
  return {};
}

Descriptor accept_client(const Descriptor& listener) {
  Descriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) fail("cannot accept another rank: ", errno_text());
  if (!is_same_user(socket)) return {};
  return socket;
}

Descriptor connect_to(std::string_view name) {
  Descriptor socket = open_socket();
  if (!at_address(name, socket, ::connect)) {
    if (errno != ECONNREFUSED && errno != EAGAIN) fail("cannot reach rank 0: ", errno_text());
    return {};
  }
  require(is_same_user(socket), "another user holds the job name \"", name, "\"; choose another SHOAL_JOB");
  return socket;
}

void send_message(const Descriptor& socket, const Message& message) {
  Envelope envelope(message.text.data(), std::min(message.text.size(), kLongestMessage));
  if (const int number = message.attachment.get(); number >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(sizeof(number));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0 && errno != EPIPE && errno != ECONNRESET) {
    fail("cannot write to another rank: ", errno_text());
  }
}

std::optional<Message> receive_message(const Descriptor& socket) {
  Message message{.text = std::string(kLongestMessage, '\0')};
  Envelope envelope(message.text.data(), message.text.size());
  const ssize_t length = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (length < 0 && errno != ECONNRESET) fail("cannot read from another rank: ", errno_text());
  if (length <= 0) return std::nullopt;
  ensure((envelope.header.msg_flags & MSG_CTRUNC) == 0, "cannot receive shared memory: too many open files");
  message.text.resize(length);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    message.attachment = Descriptor(number);
  }
  return message;
}

std::optional<size_t> wait_for_any(std::span<const Descriptor> sockets, Deadline deadline) {
  std::vector<pollfd> watched;
  for (const Descriptor& socket : sockets) watched.push_back({.fd = socket.get(), .events = POLLIN});
  constexpr int kTickMilliseconds = 100;
  while (std::chrono::steady_clock::now() < deadline) {
    if (::poll(watched.data(), watched.size(), kTickMilliseconds) < 0 && errno != EINTR) {
      fail("cannot wait for other ranks: ", errno_text());
    }
    for (size_t index = 0; index < watched.size(); ++index) {
      if (watched[index].revents != 0) return index;
    }
  }
  return std::nullopt;
}

}  // namespace shoal::comm
