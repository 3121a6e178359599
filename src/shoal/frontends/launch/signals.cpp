#include "shoal/frontends/launch/signals.h"

#include <sys/mman.h>

#include <cstring>

#include "shoal/core/error.h"

namespace shoal::launch {
namespace {

// Tools such as `timeout` signal a process and then its group, so a repeat this soon is the same request.
constexpr std::chrono::milliseconds kEchoTime(50);

StopState private_state;
std::atomic<StopState*> state = &private_state;
std::atomic<OnRepeat> repeat_action = OnRepeat::Record;

void on_stop_signal(int signal, siginfo_t* details, void*) {
  StopState& current = *state;
  const Clock::time_point now = Clock::now();
  if (Clock::time_point earlier; current.first_time.compare_exchange_strong(earlier, now)) {
    current.from_terminal = details->si_code == SI_KERNEL;
    record_stop(signal);
  } else if (now - earlier > kEchoTime) {
    current.repeated = true;
    if (repeat_action == OnRepeat::Die) {
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    }
  }
}

// Closing a terminal sends SIGHUP several times, from the shell and the kernel, and should not abort a save.
void on_hangup(int signal, siginfo_t*, void*) { record_stop(signal); }

bool is_ignored(int signal) {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void catch_signal(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  ::sigaction(signal, &action, nullptr);
}

}  // namespace

std::span<const int> stop_signals() {
  static constexpr int kAll[] = {SIGINT, SIGTERM, SIGHUP};
  static const size_t count = std::size(kAll) - (is_ignored(SIGHUP) ? 1 : 0);
  return {kAll, count};
}

void ignore_write_signals() {
  for (const int signal : kWriteSignals) std::signal(signal, SIG_IGN);
}

std::string signal_name(int signal) { return concat("signal ", signal, " (", ::strsignal(signal), ")"); }

void record_stop_signals(OnRepeat on_repeat) {
  repeat_action = on_repeat;
  for (const int signal : stop_signals()) catch_signal(signal, signal == SIGHUP ? on_hangup : on_stop_signal);
}

void record_relayed_stops() {
  catch_signal(kRelayedStop, [](int, siginfo_t*, void*) {
    state.load()->relayed = true;
    record_stop(SIGTERM);
  });
}

void share_stop_signals() {
  void* page = ::mmap(nullptr, sizeof(StopState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("cannot map shared memory: ", errno_text());
  state = new (page) StopState;
}

void record_stop(int signal) {
  int none = 0;
  state.load()->first_signal.compare_exchange_strong(none, signal);
}

const StopState& stop_state() { return *state; }

// Under the launcher, one Ctrl-C can arrive twice: from the terminal, and forwarded.
void catch_stop_signals() { record_stop_signals(has_launcher() ? OnRepeat::Record : OnRepeat::Die); }

}  // namespace shoal::launch
