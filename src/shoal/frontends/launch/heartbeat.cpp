#include "shoal/frontends/launch/heartbeat.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shoal/core/error.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::launch {
namespace {

constexpr std::chrono::milliseconds kBeatInterval(500);

// This never blocks. If ssh has stopped reading, it will exit by itself.
bool send_bytes(const Descriptor& socket, std::string_view bytes) {
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(bytes);
}

}  // namespace

HeartbeatSender::HeartbeatSender(const std::string& encoded_job) {
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    fail("cannot start ssh: ", errno_text());
  }
  own_end_ = Descriptor(ends[0]);
  child_end_ = Descriptor(ends[1]);
  require(send_bytes(own_end_, encoded_job + '\n'),
          "the arguments and variables are too long to send to other hosts");
}

void HeartbeatSender::beat() {
  if (Clock::now() < next_beat_) return;
  send_signal(0);
  next_beat_ = Clock::now() + kBeatInterval;
}

void HeartbeatSender::send_signal(int signal) const {
  send_bytes(own_end_, std::string(1, static_cast<char>(signal)));
}

HeartbeatReceiver::HeartbeatReceiver() : input_(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)) {
  ::dup2(File("/dev/null", File::Mode::Read).descriptor(), STDIN_FILENO);
  for (char letter = 0; ::read(input_.get(), &letter, 1) == 1 && letter != '\n';) encoded_job_ += letter;
  last_heard_ = Clock::now();
}

bool HeartbeatReceiver::is_alive(std::chrono::seconds longest_silence) {
  for (pollfd input{.fd = input_.get(), .events = POLLIN}; ::poll(&input, 1, 0) == 1;) {
    char signal = 0;
    if (::read(input_.get(), &signal, 1) != 1) return false;
    if (signal != 0) record_stop(signal);
    last_heard_ = Clock::now();
  }
  return Clock::now() - last_heard_ < longest_silence;
}

}  // namespace shoal::launch
