#include "shoal/frontends/launch/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <fstream>

#include "shoal/core/error.h"
#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/report.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

void arrange_signals(Role role, pid_t parent) {
  // mpirun and srun get SIGTERM, because they have remote ranks to stop and files to remove.
  ::prctl(PR_SET_PDEATHSIG, role == Role::MpiLauncher ? SIGTERM : SIGKILL);
  if (::getppid() != parent) ::_exit(1);  // The parent died before that took effect.
  // A new session shields it from Ctrl-C, which would end ssh and mpirun before their ranks had saved.
  if (role != Role::Rank) ::setsid();
  for (const int signal : stop_signals()) std::signal(signal, SIG_DFL);
  // Ranks get the default action, but ssh and mpirun must survive the reader of their output.
  const bool is_remote_launcher = role == Role::Ssh || role == Role::MpiLauncher;
  for (const int signal : kWriteSignals) std::signal(signal, is_remote_launcher ? SIG_IGN : SIG_DFL);
  // Slurm sends it to every process of the job.
  if (role == Role::AgentRank) std::signal(kRelayedStop, SIG_IGN);
}

[[noreturn]] void exec_command(const Command& command, int input) {
  if (input >= 0) ::dup2(input, STDIN_FILENO);
  if (!command.log.empty()) {
    const File log(command.log, File::Mode::Append);
    for (const int output : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(log.descriptor(), output);
  }
  if (command.placement) bind_to(*command.placement);
  std::vector<char*> argv(command.arguments.size() + 1, nullptr);
  for (size_t i = 0; i < command.arguments.size(); ++i) {
    argv[i] = const_cast<char*>(command.arguments[i].c_str());
  }
  ::execvp(argv[0], argv.data());
  reject(command.name, " cannot run \"", argv[0], "\": ", errno_text());
}

}  // namespace

pid_t start_process(const Command& command, int report, int input) {
  const pid_t parent = ::getpid();
  // Signals are blocked until the child has reset this process's handlers, which would swallow them.
  sigset_t all;
  sigset_t usual;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &usual);
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      arrange_signals(command.role, parent);
      ::pthread_sigmask(SIG_SETMASK, &usual, nullptr);
      ::fcntl(report, F_SETFD, 0);
      set_own_variables(command.variables);
      exec_command(command, input);
    } catch (const std::exception& error) {
      ::_exit(report_failure(error));
    }
  }
  ::pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  if (child < 0) fail("cannot start ", command.name, ": ", errno_text());
  return child;
}

std::optional<fs::path> find_program(const std::string& name, const Variables& variables) {
  const std::string folders =
      name.find('/') == std::string::npos ? value_of(variables, "PATH").value_or("") : "";
  for (const std::string_view folder : split(folders, ':')) {
    fs::path path = fs::current_path() / folder / name;
    if (::access(path.c_str(), X_OK) == 0 && fs::is_regular_file(path)) return path;
  }
  return std::nullopt;
}

fs::path own_program() { return fs::read_symlink("/proc/self/exe"); }

std::optional<pid_t> parent_of(pid_t process) {
  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
  std::string status;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  char state = 0;
  if (pid_t parent = 0; fields >> state >> parent) return parent;
  return std::nullopt;
}

}  // namespace shoal::launch
