#include "shoal/training/trainer/monitor.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <optional>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/log.h"
#include "shoal/io/config/sourced.h"

namespace shoal::trainer {
namespace {

fs::path create_folder(const config::MonitorSettings& monitor, std::string_view section,
                       const fs::path& output_folder) {
  fs::path folder = (monitor.output_path.empty() ? output_folder : monitor.output_path) / monitor.job_name;
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create ", folder, ": ", error.message(), "; change ", section, ".output_path");
  return folder;
}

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

// TensorBoard joins a folder's files into one run, and reads them in the order of their names.
LogFile new_event_file(const fs::path& folder) {
  return LogFile(folder / concat("events.out.tfevents.", std::fixed, seconds_since_epoch(), ".", ::getpid()),
                 event_record(field(kEventFileVersion, WireType::Bytes, "brain.Event:2")));
}

// Returns the record of one point of a curve.
std::string scalar_event(std::string_view tag, double value, int64_t samples) {
  const std::string number = little_endian(std::bit_cast<uint32_t>(static_cast<float>(value)));
  const std::string point =
      field(kValueTag, WireType::Bytes, tag) + field(kValueSimpleValue, WireType::Fixed32, number);
  const std::string summary = field(kSummaryValue, WireType::Bytes, point);
  return event_record(field(kEventStep, WireType::Varint, varint(samples)) +
                      field(kEventSummary, WireType::Bytes, summary));
}

}  // namespace

void LogFile::flush(Until until) {
  if (pending_.empty() && until == Until::Written) return;
  std::optional<int64_t> size_before;
  try {
    File file(path_, File::Mode::Append);
    size_before = file.size();
    if (size_before == 0) file.write(header_);
    file.write(pending_);
    pending_.clear();
    size_before.reset();
    if (until == Until::OnDisk && fs::is_regular_file(path_)) file.sync();
  } catch (const std::runtime_error& error) {
    std::error_code ignored;
    if (size_before) fs::resize_file(path_, *size_before, ignored);
    if (!std::exchange(has_warned_, true))
      log_warning(error.what(), "; training goes on, and will try again");
  }
}

Monitors::Monitors(const config::TrainSettings& settings, const fs::path& output_folder) {
  if (settings.tensorboard.enabled) {
    tensorboard_ = new_event_file(create_folder(settings.tensorboard, "tensorboard", output_folder));
  }
  if (settings.csv_monitor.enabled)
    csv_folder_ = create_folder(settings.csv_monitor, "csv_monitor", output_folder);
}

void Monitors::record(std::string_view tag, double value, int64_t samples) {
  if (tensorboard_) tensorboard_->add(scalar_event(tag, value, samples));
  if (!csv_folder_) return;
  // As in DeepSpeed, "Train/Samples/lr" is appended to Train_Samples_lr.csv, with the columns "step" and "lr"
  // and the line ends of Python's csv module.
  std::string name(tag);
  std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == ' '; }, '_');
  const std::string header = concat("step,", tag.substr(tag.rfind('/') + 1), "\r\n");
  LogFile& file =
      csv_files_.try_emplace(std::string(tag), *csv_folder_ / (name + ".csv"), header).first->second;
  file.add(concat(samples, ",", config::number_text(value), "\r\n"));
}

void Monitors::flush() {
  if (tensorboard_) tensorboard_->flush();
  for (auto& [tag, file] : csv_files_) file.flush();
}

}  // namespace shoal::trainer
