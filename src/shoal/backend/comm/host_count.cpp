#include "shoal/backend/comm/host_count.h"

#include <netdb.h>
#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "shoal/backend/accelerator/detection.h"
#include "shoal/backend/comm/local/socket.h"
#include "shoal/backend/comm/timeouts.h"
#include "shoal/core/error.h"
#include "shoal/core/file.h"
#include "shoal/core/random.h"

// Each rank sends its host's identity to rank 0 over TCP, and gets its local rank and size in reply.
namespace shoal::comm {
namespace {

// TCP connections to MASTER_ADDR, for the few bytes that ranks exchange before they have a transport.
struct Master {
  std::string host;
  std::string port;

  // This does not resolve names, because a host's own name may resolve to loopback only on that host.
  bool is_loopback() const;

  // Returns false for a name that cannot be resolved yet.
  bool is_another_host() const;

  // Listens on all interfaces, unless the host is loopback.
  Descriptor listen() const;

  // Returns an empty descriptor if nobody answers within a second.
  Descriptor connect() const;
};

// Returns a socket for the first of the host's addresses for which `use` succeeds, if there is one.
Descriptor first_socket(const std::string& host, const std::string& port,
                        const std::function<bool(const Descriptor&, const addrinfo&)>& use) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), port.c_str(), &wanted, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, ::freeaddrinfo);
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Descriptor socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (socket && use(socket, *address)) return socket;
  }
  return {};
}

bool bind_to(const Descriptor& socket, const addrinfo& address) {
  return ::bind(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
}

// SO_REUSEADDR is needed because the launcher may have reserved the port, and torch's store may take it next.
bool listen_on(const Descriptor& socket, const addrinfo& address) {
  const int yes = 1, no = 0;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
  return bind_to(socket, address) && ::listen(socket.get(), SOMAXCONN) == 0;
}

// Sets the timeout of each later connect, send and receive.
void set_socket_timeout(const Descriptor& socket, std::chrono::seconds timeout) {
  const timeval limit{.tv_sec = timeout.count()};
  for (const int direction : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    ::setsockopt(socket.get(), SOL_SOCKET, direction, &limit, sizeof(limit));
  }
}

bool Master::is_loopback() const {
  return host == "localhost" || host == "::1" || host == "0.0.0.0" || host.starts_with("127.");
}

// Only this host's own addresses can be bound.
bool Master::is_another_host() const {
  return first_socket(host, "0", [](auto&&...) { return true; }) && !first_socket(host, "0", bind_to);
}

Descriptor Master::listen() const {
  Descriptor socket = first_socket(is_loopback() ? host : "::", port, listen_on);
  if (!socket && !is_loopback()) socket = first_socket("0.0.0.0", port, listen_on);
  if (!socket) reject("rank 0 cannot listen on port ", port, ": ", errno_text(), "; set a free MASTER_PORT");
  return socket;
}

Descriptor Master::connect() const {
  return first_socket(host, port, [](const Descriptor& socket, const addrinfo& address) {
    set_socket_timeout(socket, std::chrono::seconds(1));
    return ::connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
  });
}

// A rank that is bound to fail still tries this long to reach rank 0, which would otherwise keep waiting.
constexpr std::chrono::seconds kTimeToTellMaster(3);

constexpr uint64_t kHandshakeMagic = 0x74736f686c616f68;  // Tells ranks from other clients.

struct Handshake {
  uint64_t magic;
  uint64_t host;
  int32_t rank;
  int32_t world_size;
};

struct LocalRank {
  int32_t rank;
  int32_t size;
};

void send_value(const Descriptor& socket, const auto& value) {
  ::send(socket.get(), &value, sizeof(value), MSG_NOSIGNAL);
}

bool receive_value(const Descriptor& socket, auto& value) {
  return ::recv(socket.get(), &value, sizeof(value), MSG_WAITALL) == sizeof(value);
}

LocalRank count_as_master(const Master& master, const RankInfo& info, std::chrono::seconds timeout) {
  std::vector<Descriptor> sockets(info.world_size);
  std::vector<uint64_t> hosts(info.world_size, host_identity());
  const Deadline deadline = std::chrono::steady_clock::now() + timeout;
  sockets[0] = master.listen();
  for (int present = 1; present < info.world_size;) {
    ensure(wait_for_any({sockets.data(), 1}, deadline).has_value(), "only ", present, " of ", info.world_size,
           " ranks came to ", master.host, ":", master.port, " within ", timeout.count(),
           " s; SHOAL_JOIN_TIMEOUT sets a longer wait");
    Descriptor client(::accept4(sockets[0].get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!client && errno != ECONNABORTED && errno != EINTR)
      fail("rank 0 cannot accept a rank: ", errno_text());
    set_socket_timeout(client, kTimeToTellMaster);
    Handshake handshake{};
    if (!receive_value(client, handshake) || handshake.magic != kHandshakeMagic) continue;
    require(handshake.world_size == info.world_size && handshake.rank > 0 &&
                handshake.rank < info.world_size && !sockets[handshake.rank],
            "an unexpected rank ", handshake.rank, " of ", handshake.world_size, " came to the job of ",
            describe_rank_variables(), "; give each job its own MASTER_PORT, and each rank its own number");
    hosts[handshake.rank] = handshake.host;
    sockets[handshake.rank] = std::move(client);
    ++present;
  }
  // The port is freed first, because a rank that has its reply may at once connect to torch's store there.
  sockets[0] = Descriptor();
  std::map<uint64_t, int32_t> sizes, next_local_rank = {{hosts[0], 1}};
  for (const uint64_t host : hosts) ++sizes[host];
  for (int rank = 1; rank < info.world_size; ++rank) {
    send_value(sockets[rank], LocalRank{next_local_rank[hosts[rank]]++, sizes[hosts[rank]]});
  }
  return {0, sizes[hosts[0]]};
}

LocalRank ask_master(const Master& master, const RankInfo& info, std::chrono::seconds timeout) {
  const bool can_cross_hosts = has_mpi_launcher() || accelerator::choose_kind().kind != "cpu";
  const auto start = std::chrono::steady_clock::now();
  Descriptor socket;
  while (!(socket = master.connect())) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (!can_cross_hosts && waited > std::min(timeout, kTimeToTellMaster) && master.is_another_host()) {
      refuse_several_hosts();
    }
    ensure(waited < timeout, "rank 0 did not answer at ", master.host, ":", master.port, " within ",
           timeout.count(), " s; check MASTER_ADDR and MASTER_PORT, or set a longer SHOAL_JOIN_TIMEOUT");
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  set_socket_timeout(socket, 2 * timeout);  // Rank 0 should time out first, as its error says more.
  send_value(socket, Handshake{kHandshakeMagic, host_identity(), info.rank, info.world_size});
  LocalRank place{};
  if (!receive_value(socket, place) || place.rank < 0 || place.rank >= place.size ||
      place.size > info.world_size) {
    throw PeerLost(concat("rank 0 at ", master.host, ":", master.port, " left while the job was starting"));
  }
  return place;
}

}  // namespace

uint64_t host_identity() {
  return RandomKey(0)
      .with(read_file("/proc/sys/kernel/random/boot_id"))
      .with(fs::read_symlink("/proc/self/ns/net").string())
      .with(environment(kHostGroup).value_or(""))
      .bits(0);
}

bool has_mpi_launcher() { return environment("PMIX_RANK") || environment("PMI_RANK"); }

void refuse_several_hosts() {
  const RankInfo info = rank_from_environment().value_or(RankInfo());
  reject("the job of ", describe_rank_variables(), " spans several hosts",
         info.knows_host ? concat(" (this one has ", info.local_size, " of its ranks)") : "",
         ", and ranks on CPUs cross hosts through MPI; start it with shoal launch, Open MPI's mpirun or srun "
         "--mpi=pmix");
}

void count_ranks_on_host(const RankInfo& info) {
  const Master master{environment("MASTER_ADDR").value_or(""), environment("MASTER_PORT").value_or("")};
  const bool has_master = !master.host.empty() && !master.port.empty();
  if (!has_master && info.local_rank != info.rank) refuse_several_hosts();
  // Without an address, or with one that other hosts cannot reach, the ranks can only rendezvous on one host.
  if (!has_master || (master.is_loopback() && !environment(kHostGroup))) {
    return set_place_on_host(info.rank, info.world_size);
  }
  require(parse_variable("MASTER_PORT", master.port, 1) <= UINT16_MAX, "MASTER_PORT is ", master.port,
          ", but the last port is ", UINT16_MAX);
  const std::chrono::seconds timeout = timeouts_from_environment().join;
  const LocalRank place =
      info.rank == 0 ? count_as_master(master, info, timeout) : ask_master(master, info, timeout);
  set_place_on_host(place.rank, place.size);
}

}  // namespace shoal::comm
