#include "shoal/backend/comm/remote/links.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shoal/backend/comm/transport.h"
#include "shoal/core/parallel.h"

namespace shoal::comm {
namespace {

constexpr int64_t kLabelBytes = round_up(sizeof(Label), alignof(std::max_align_t));

}  // namespace

Links::Links(Network& network, std::span<const Address> addresses, int own_tag, int64_t round_bytes)
    : network_(network), own_tag_(own_tag), link_of_(addresses.back().peer + 1) {
  const int64_t outgoing_bytes = round_bytes + std::ssize(addresses) * kLabelBytes;
  const int64_t buffer = kLabelBytes + round_bytes;
  // The memory is left uninitialized, so that only the pages that a message touches become resident.
  memory_ = std::make_unique_for_overwrite<std::byte[]>(outgoing_bytes + std::ssize(addresses) * buffer);
  links_.reserve(addresses.size());
  for (const Address& address : addresses) {
    const int index = link_of_[address.peer] = static_cast<int>(links_.size());
    links_.push_back({address, std::span(memory_.get() + outgoing_bytes + index * buffer, buffer)});
  }
}

Links::~Links() {
  for (const Link& link : links_) {
    if (!link.has_left) network_.send_disconnect(link.address.rank, link.address.tag);
  }
  if (std::any_of(links_.begin(), links_.end(), [](const Link& link) { return link.receive || link.send; })) {
    network_.keep_alive(std::move(memory_));
  }
}

std::span<std::byte> Links::pack(const std::byte* bytes, int64_t length) {
  const std::span message(memory_.get() + packed_bytes_, kLabelBytes + length);
  copy_bytes(message.data() + kLabelBytes, bytes, length);
  packed_bytes_ += std::ssize(message);
  return message;
}

void Links::send_to_all(const std::byte* bytes, int64_t length) {
  const std::span<std::byte> message = pack(bytes, length);
  for (Link& link : links_) link.outgoing = message;
}

void Links::send_to(int peer, const std::byte* bytes, int64_t length) {
  links_[link_of_[peer]].outgoing = pack(bytes, length);
}

void Links::post(const Label& label) {
  for (Link& link : links_) {
    if (link.outgoing.empty()) link.outgoing = pack(nullptr, 0);
    std::memcpy(link.outgoing.data(), &label, sizeof(label));
    link.receive = network_.receive(link.address.rank, own_tag_, link.incoming);
  }
  for (Link& link : links_) {
    link.send = network_.send(link.address.rank, link.address.tag, std::exchange(link.outgoing, {}));
  }
  packed_bytes_ = 0;
}

bool Links::poll() {
  bool all_have_arrived = true;
  for (Link& link : links_) {
    if (const std::optional<int64_t> length = link.receive ? network_.poll(*link.receive) : std::nullopt) {
      link.receive.reset();
      link.has_left = *length == 0;
    }
    if (link.send && network_.poll(*link.send)) link.send.reset();
    all_have_arrived &= has_arrived(link.address.peer);
  }
  return all_have_arrived;
}

bool Links::has_arrived(int peer) const {
  const Link& link = links_[link_of_[peer]];
  return !link.receive && !link.send && !link.has_left;
}

bool Links::is_lost(int peer) const {
  const Link& link = links_[link_of_[peer]];
  return link.has_left || (!has_arrived(peer) && network_.has_ended(link.address.rank));
}

const Label& Links::label(int peer) const {
  return *reinterpret_cast<const Label*>(links_[link_of_[peer]].incoming.data());
}

const std::byte* Links::inbox(int peer) const { return links_[link_of_[peer]].incoming.data() + kLabelBytes; }

}  // namespace shoal::comm
