#include "shoal/frontends/launch/hosts.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

// Names are restricted because they become arguments of ssh and items of comma-separated lists.
bool is_host_name(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("._-:@%").find(letter) != std::string_view::npos;
  };
  return !name.starts_with('-') && std::all_of(name.begin(), name.end(), is_allowed);
}

Host parse_host(const fs::path& file, const Line& line) {
  std::istringstream words(join(split(line.text.substr(0, line.text.find('#')), '='), " = "));
  std::string name;
  words >> name;
  std::optional<int> slots;
  bool is_valid = is_host_name(name);
  for (std::string key; words >> key;) {
    std::string sign;
    std::string value;
    words >> sign >> value;
    // max_slots is accepted and unused, so that one hostfile can also serve Open MPI.
    const bool is_known = (key == "slots" && !slots) || key == "max_slots" || key == "max-slots";
    is_valid = is_valid && is_known && sign == "=" && whole_number(value);
    if (key == "slots") slots = whole_number(value);
  }
  require(is_valid && slots, file, " line ", line.number, " is \"", line.text,
          "\"; write a host and its number of ranks, as in \"worker-1 slots=4\"");
  require(*slots >= 1 && *slots <= kMaxSlots, file, " line ", line.number, " has slots=", *slots,
          "; choose from 1 to ", kMaxSlots);
  return host_with_slots(name, *slots);
}

// Returns the slots that a filter such as "a@b:0,2" names on each host.
std::map<std::string, std::set<int>> parse_filter(std::string_view flag, std::string_view filter,
                                                  const std::vector<Host>& hosts) {
  std::vector<std::string> names(hosts.size());
  std::transform(hosts.begin(), hosts.end(), names.begin(), [](const Host& host) { return host.name; });
  std::map<std::string, std::set<int>> named;
  for (const std::string_view item : split(filter, '@')) {
    const size_t colon = item.find(':');
    const std::string name(item.substr(0, colon));
    const size_t index = std::find(names.begin(), names.end(), name) - names.begin();
    require(index < names.size(), flag, " names the host \"", name, "\", but the hosts are ", join(names),
            "; join several with @");
    const std::vector<int>& slots = hosts[index].slots;
    if (colon == std::string_view::npos) {
      named[name].insert(slots.begin(), slots.end());
      continue;
    }
    for (const std::string_view text : split(item.substr(colon + 1), ',')) {
      const std::optional<int> slot = whole_number(text);
      require(slot && *slot < std::ssize(slots), flag, " names the slot \"", text, "\" of ", name,
              "; list numbers from 0 to ", slots.size() - 1, ", as in ", name, ":0,1");
      named[name].insert(*slot);
    }
  }
  return named;
}

void apply_filter(std::vector<Host>& hosts, const Selection& selection) {
  const bool includes = !selection.include.empty();
  const std::string_view flag = includes ? "--include" : "--exclude";
  require(!includes || selection.exclude.empty(), "--include and --exclude cannot be combined; give one");
  require(!selection.num_nodes && !selection.num_gpus, flag, " cannot be combined with ",
          selection.num_nodes ? "--num_nodes" : "--num_gpus", "; give one");
  auto named = parse_filter(flag, includes ? selection.include : selection.exclude, hosts);
  for (Host& host : hosts) {
    std::erase_if(host.slots, [&](int slot) { return named[host.name].contains(slot) != includes; });
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots.empty(); });
  require(!hosts.empty(), "--exclude leaves no slot to run in");
}

}  // namespace

Host host_with_slots(std::string name, int count) {
  require(count >= 1 && count <= kMaxSlots, "cannot start ", count, " ranks; choose from 1 to ", kMaxSlots);
  Host host{std::move(name), std::vector<int>(count)};
  std::iota(host.slots.begin(), host.slots.end(), 0);
  return host;
}

std::vector<Host> read_hostfile(const fs::path& file) {
  std::vector<Host> hosts;
  std::set<std::string> names;
  for (const Line& line : read_lines(file)) {
    const Host& host = hosts.emplace_back(parse_host(file, line));
    require(names.insert(to_lower(host.name)).second, file, " line ", line.number, " names ", host.name,
            " again; give each host one line");
  }
  require(!hosts.empty(), file, " names no host; write lines such as \"worker-1 slots=4\"");
  return hosts;
}

std::vector<Host> select_hosts(std::vector<Host> hosts, const Selection& selection) {
  if (!selection.include.empty() || !selection.exclude.empty()) apply_filter(hosts, selection);
  if (selection.num_nodes) {
    require(*selection.num_nodes <= std::ssize(hosts), "--num_nodes is ", *selection.num_nodes,
            ", but the number of hosts is ", hosts.size(), "; list more in a --hostfile");
    hosts.resize(*selection.num_nodes);
  }
  if (selection.num_gpus) {
    for (Host& host : hosts) host = host_with_slots(host.name, *selection.num_gpus);
  }
  return hosts;
}

int count_ranks(const std::vector<Host>& hosts, size_t count) {
  int ranks = 0;
  for (size_t host = 0; host < std::min(count, hosts.size()); ++host) ranks += std::ssize(hosts[host].slots);
  return ranks;
}

}  // namespace shoal::launch
