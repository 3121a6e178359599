#include "shoal/frontends/launch/launcher.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <ctime>
#include <iomanip>
#include <memory>
#include <string>
#include <vector>

#include "shoal/backend/comm/timeouts.h"
#include "shoal/core/file.h"
#include "shoal/core/log.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/local.h"
#include "shoal/frontends/launch/routes.h"
#include "shoal/frontends/launch/supervisor.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

// Reserves a free TCP port by binding it without listening, so that the system assigns it to nobody else. A
// server can still bind it by number with SO_REUSEADDR, as torch.distributed does.
class ReservedPort {
 public:
  ReservedPort();

  int number() const { return number_; }

 private:
  Descriptor socket_;
  int number_ = 0;
};

bool is_own_address(const std::string& name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* link = first; link != nullptr; link = link->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (link->ifa_addr == nullptr) continue;
    const socklen_t size = link->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (::getnameinfo(link->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    if (name == text.data()) return true;
  }
  return false;
}

ReservedPort::ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof(address);
  const int yes = 1;
  // SO_REUSEADDR is set after binding, or the port might be one that another job has reserved.
  if (!socket_ || ::bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      ::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0) {
    fail("cannot find a free port: ", errno_text(), "; give --master_port");
  }
  number_ = ntohs(address.sin_port);
}

// Compares `name` with this host's own names and addresses, without asking a name server.
bool is_this_host(const std::string& name) {
  const std::string wanted = to_lower(name);
  const std::string own = to_lower(host_name());
  return wanted == "localhost" || wanted == own || own.starts_with(wanted + ".") || is_own_address(wanted);
}

// Returns the address that ssh would connect to, without connecting. `host` may be an alias or name a user.
std::string resolve_ssh_host(const std::string& host, const std::vector<std::string>& ssh_flags) {
  const std::string line = concat("ssh -G ", shell_line(ssh_flags), " ", shell_line({host}), " 2>/dev/null");
  // NOLINTNEXTLINE(bugprone-command-processor): every word is quoted.
  const std::unique_ptr<FILE, int (*)(FILE*)> output(::popen(line.c_str(), "re"), ::pclose);
  std::string settings;
  for (int letter = 0; output && (letter = std::fgetc(output.get())) != EOF;) {
    settings += static_cast<char>(letter);
  }
  constexpr std::string_view kKey = "hostname ";
  for (const std::string_view setting : split(settings, '\n')) {
    if (setting.starts_with(kKey)) return std::string(setting.substr(kKey.size()));
  }
  return host;
}

constexpr const char* kDefaultHostfile = "/job/hostfile";
constexpr int kAgreedPort = 29500;  // Hosts that are started separately need a port known in advance.
constexpr std::chrono::seconds kRemoteLauncherGrace(3);

// Keeps a file named PID.deepspeed in the temporary folder for the object's lifetime.
class PidFile {
 public:
  explicit PidFile(pid_t process) : path_(fs::temp_directory_path() / concat(process, ".deepspeed")) {
    write_file_atomically(path_, concat(process));
  }
  PidFile(const PidFile&) = delete;
  PidFile& operator=(const PidFile&) = delete;
  ~PidFile() { ::unlink(path_.c_str()); }

 private:
  fs::path path_;
};

fs::path require_program(const std::string& name, const Variables& own, std::string_view advice) {
  const std::optional<fs::path> path = find_program(name, own);
  require(path.has_value(), "cannot find the program \"", name, "\"; ", advice);
  return *path;
}

std::vector<std::string> python_program(const LaunchOptions& options, const Variables& own) {
  const std::string& name = options.command.front();
  require(options.module || fs::exists(name), "cannot find the script \"", name,
          "\"; for a module give --module, and for a program --no_python");
  // The script that activates an environment decides which Python that is.
  std::string python = "python3";
  if (options.venv_script.empty()) {
    python = require_program(value_of(own, "SHOAL_PYTHON").value_or(python), own,
                             "SHOAL_PYTHON names the interpreter");
  }
  if (options.module) return {python, "-u", "-m", name};
  return {python, "-u", name};
}

void describe_program(Job& job, const LaunchOptions& options, const Variables& own) {
  const std::string& name = options.command.front();
  const std::optional<fs::path> found = find_program(name, own);
  job.is_native = !options.module && (name == "shoal" || (found && fs::equivalent(*found, own_program())));
  if (job.is_native) {
    job.program = {own_program()};
  } else if (!options.no_python) {
    job.program = python_program(options, own);
  } else if (options.venv_script.empty()) {
    job.program = {require_program(name, own, "give the path of an executable file")};
  } else {
    job.program = {name};
  }
  job.arguments.assign(options.command.begin() + 1, options.command.end());
  job.pass_local_rank = !options.no_local_rank && !job.is_native;
  if (!options.venv_script.empty()) job.venv_script = fs::absolute(options.venv_script);
}

int count_gpus() {
  int count = 0;
  for (const fs::directory_entry& device : fs::directory_iterator("/dev")) {
    const std::string name = device.path().filename();
    if (name.starts_with("nvidia") && whole_number(name.substr(std::size("nvidia") - 1))) ++count;
  }
  return count;
}

// Without a hostfile, there is one slot for each GPU, or else for each NUMA node.
int local_slots(const Selection& selection, const Job& job, const Variables& own) {
  if (selection.num_gpus || selection.include.find(':') != std::string::npos) return kMaxSlots;
  if (const std::optional<std::string> name = visibility_variable(job, own)) {
    const std::optional<std::string> granted = value_of(own, *name);
    if (granted && !selection.names_slots()) return std::ssize(split(*granted, ','));
    if (const int gpus = count_gpus(); gpus > 0) return gpus;
  }
  return count_nodes(read_machine());
}

std::vector<Host> offered_hosts(const LaunchOptions& options, const Job& job, const Variables& own) {
  if (!options.hostfile.empty()) return read_hostfile(options.hostfile);
  if (::access(kDefaultHostfile, F_OK) == 0) return read_hostfile(kDefaultHostfile);
  return {host_with_slots("localhost", local_slots(options.selection, job, own))};
}

std::string time_stamp() {
  const std::time_t now = std::time(nullptr);
  return concat(std::put_time(std::localtime(&now), "%Y%m%d%H%M%S"));
}

Job describe_job(const LaunchOptions& options, const Variables& own) {
  Job job{.name = new_job_name(),
          .slots_are_devices = options.selection.names_slots(),
          .folder = fs::current_path()};
  describe_program(job, options, own);
  job.accelerator = to_lower(value_of(own, "SHOAL_ACCELERATOR")
                                 .value_or(value_of(own, "DS_ACCELERATOR").value_or(options.visible_gpus)));
  job.hosts = select_hosts(offered_hosts(options, job, own), options.selection);
  job.bind = options.bind_cores_to_rank || options.bind_core_list || (job.is_native && binds_own_ranks());
  if (options.bind_core_list) job.core_list = parse_core_list(*options.bind_core_list);
  if (!options.rank_logs.empty()) job.log_prefix = fs::absolute(options.rank_logs) / time_stamp();
  job.link_timeout = comm::timeouts_from_environment().link.count();
  return job;
}

std::string master_address(const LaunchOptions& options, const Job& job, Route route) {
  if (!options.master_addr.empty()) return options.master_addr;
  if (job.hosts.size() == 1) return "127.0.0.1";
  std::string address = job.hosts.front().name;
  if (route == Route::Ssh) address = resolve_ssh_host(address, ssh_flags(options, job.link_timeout));
  if (route == Route::OpenMpi) address = resolve_ssh_host(address, {});
  return address == "localhost" || address == "127.0.0.1" ? host_name() : address;
}

// Also sets the variables in this process, so that the launcher's own decisions follow them.
Variables load_environment_files(Verbosity verbosity) {
  const Variables own = own_variables();
  const std::vector<fs::path> files = environment_files(own, fs::current_path());
  Variables variables = read_environment_files(files, own);
  set_own_variables(variables);
  if (!files.empty() && verbosity != Verbosity::Quiet) log_info("variables from ", join(files, " and "));
  return variables;
}

void announce(const LaunchOptions& options, const Job& job, Route route,
              const std::vector<Command>& commands) {
  if (options.verbosity == Verbosity::Quiet) return;
  if (route == Route::ThisHost &&
      (!options.launcher.empty() || !options.launcher_args.empty() || options.ssh_port)) {
    log_warning("all ranks are on this host, so they start without --launcher; --force_multi uses it anyway");
  }
  std::vector<std::string> hosts(job.hosts.size());
  std::transform(job.hosts.begin(), job.hosts.end(), hosts.begin(),
                 [](const Host& host) { return concat(host.slots.size(), " on ", host.name); });
  log_info("ranks: ", join(hosts),
           route == Route::ThisHost ? "" : ", through " + commands.front().arguments.front());
  if (options.verbosity != Verbosity::Debug) return;
  for (const Command& command : commands) {
    log_info(command.name, command.placement ? " on CPUs " + join(command.placement->cpus, ",") : "", ": ",
             shell_line(command.arguments));
  }
}

}  // namespace

int run_launcher(const LaunchOptions& options) {
  const Variables from_files = load_environment_files(options.verbosity);
  const Variables own = own_variables();
  Job job = describe_job(options, own);
  const Route route = choose_route(options, job, is_this_host(job.hosts.front().name));
  const ReservedPort free_port;
  job.master_address = master_address(options, job, route);
  job.master_port =
      options.master_port.value_or(options.no_ssh && job.hosts.size() > 1 ? kAgreedPort : free_port.number());

  std::vector<Command> commands;
  if (route == Route::ThisHost) {
    commands = prepare_ranks(job, options.node_rank.value_or(0));
  } else {
    job.variables = forwarded_variables(own, job.folder);
    job.variables.insert(from_files.begin(), from_files.end());
    commands = remote_commands(route, job, options, own_program(), own);
    require_program(commands.front().arguments.front(), own, "install it, or choose another --launcher");
  }
  announce(options, job, route, commands);
  return run_in_supervisor(route == Route::ThisHost ? grace_for_ranks(job) : kRemoteLauncherGrace, [&] {
    std::optional<PidFile> pid_file;
    if (options.save_pid) pid_file.emplace(launcher_id());
    return run_and_watch(commands);
  });
}

}  // namespace shoal::launch
