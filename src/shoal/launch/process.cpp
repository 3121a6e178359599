#include "shoal/launch/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "shoal/base/error.h"
#include "shoal/base/memory.h"
#include "shoal/launch/signals.h"

namespace shoal::launch {
namespace {

// As shells report a program that they could not run.
constexpr int kCannotRun = 127;

std::vector<std::string> environment_with(const std::vector<std::string>& variables) {
  std::vector<std::string> entries = variables;
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string_view entry = *inherited;
    const std::string_view key = entry.substr(0, entry.find('=') + 1);
    const auto replaces = [&](const std::string& variable) { return variable.starts_with(key); };
    if (std::none_of(variables.begin(), variables.end(), replaces)) entries.emplace_back(entry);
  }
  return entries;
}

std::vector<char*> null_terminated(const std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1, nullptr);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = const_cast<char*>(texts[i].c_str());
  return pointers;
}

pid_t start(const Command& command) {
  const std::vector<std::string> variables = environment_with(command.variables);
  const std::vector<char*> argv = null_terminated(command.arguments);
  const std::vector<char*> envp = null_terminated(variables);
  const pid_t parent = ::getpid();
  // If SIGCHLD was inherited as ignored, the kernel would discard the child's status.
  std::signal(SIGCHLD, SIG_DFL);

  // Held back until the child has dropped this process's handlers, which would swallow them.
  sigset_t all;
  sigset_t usual;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &usual);
  const pid_t child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(kCannotRun);  // The parent died before that took effect.
    for (const int signal : kStopSignals) std::signal(signal, SIG_DFL);
    ::pthread_sigmask(SIG_SETMASK, &usual, nullptr);
    ::fcntl(command.inherited_descriptor, F_SETFD, 0);
    ::execve(command.program.c_str(), argv.data(), envp.data());
    ::_exit(kCannotRun);
  }
  ::pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  if (child < 0) fail("cannot start ", command.program, ": ", errno_text());
  return child;
}

}  // namespace

Process::Process(const Command& command) : id_(start(command)) {}

Process::~Process() {
  signal(SIGKILL);
  while (!status_ && ::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void Process::poll() {
  if (status_) return;
  if (int status = 0; ::waitpid(id_, &status, WNOHANG) == id_) {
    status_ = status;
  } else if (const int64_t bytes = resident_bytes(id_); bytes > 0) {
    resident_bytes_ = bytes;
  }
}

void Process::signal(int number) const {
  if (!status_) ::kill(id_, number);
}

}  // namespace shoal::launch
