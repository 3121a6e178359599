#include "shoal/training/trainer/tensorboard_events.h"

#include <unistd.h>

#include <bit>
#include <chrono>

#include "shoal/core/error.h"

namespace shoal::trainer {
namespace {

// Field numbers of TensorFlow's Event, Summary and Summary.Value messages.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;

enum class WireType { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };

template <typename Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (size_t i = 0; i < sizeof(value); ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, std::string_view payload) {
  const std::string length = type == WireType::Bytes ? varint(payload.size()) : "";
  return concat(varint(number << 3 | static_cast<int>(type)), length, payload);
}

// CRC-32C, rotated and offset as the TFRecord format asks.
std::string checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78U : 0);
  }
  return little_endian<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

double seconds_since_epoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// One TFRecord, holding an Event with the present time and `fields`.
std::string event_record(const std::string& fields) {
  const std::string time = little_endian(std::bit_cast<uint64_t>(seconds_since_epoch()));
  const std::string event = field(kEventWallTime, WireType::Fixed64, time) + fields;
  const std::string length = little_endian<uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

// TensorBoard reads files in the order of their names.
std::string file_name() {
  return concat("events.out.tfevents.", std::fixed, seconds_since_epoch(), ".", ::getpid());
}

}  // namespace

LogFile new_event_file(const fs::path& folder) {
  return LogFile(folder / file_name(),
                 event_record(field(kEventFileVersion, WireType::Bytes, "brain.Event:2")));
}

std::string scalar_event(std::string_view tag, double value, int64_t samples) {
  const std::string number = little_endian(std::bit_cast<uint32_t>(static_cast<float>(value)));
  const std::string point =
      field(kValueTag, WireType::Bytes, tag) + field(kValueSimpleValue, WireType::Fixed32, number);
  const std::string summary = field(kSummaryValue, WireType::Bytes, point);
  return event_record(field(kEventStep, WireType::Varint, varint(samples)) +
                      field(kEventSummary, WireType::Bytes, summary));
}

}  // namespace shoal::trainer
