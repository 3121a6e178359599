#include "shoal/io/hub/safetensors.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>
#include <utility>

#include "shoal/core/json.h"
#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"

namespace shoal::hub {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is used as it is stored");

// A file is the header's length in 8 bytes, the header as JSON, then the data.
constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

// A tensor as the header lists it. Offsets count from the start of the data.
struct Entry {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t begin;
  int64_t end;
};

template <typename... Parts>
[[noreturn]] void reject_damaged(const File& file, const Parts&... reason) {
  reject(file.path(), " is not a valid safetensors file: ", reason..., "; download or save it again");
}

[[noreturn]] void reject_truncated(const File& file, uint64_t needed) {
  reject(file.path(), " is truncated: it has ", file.size(), " bytes and needs at least ", needed,
         "; download or copy it again");
}

std::string read_bytes(const File& file, int64_t offset, int64_t count) {
  std::string bytes(count, '\0');
  file.read_at(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string read_header(const File& file) {
  const std::string start = read_bytes(file, 0, std::min<int64_t>(file.size(), 64));
  require(!start.starts_with("version https://git-lfs"), file.path(),
          " is a Git LFS pointer, not the weights; run `git lfs pull` in its folder");
  if (std::ssize(start) < kLengthBytes) reject_truncated(file, kLengthBytes);
  uint64_t length = 0;
  start.copy(reinterpret_cast<char*>(&length), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes) {
    reject_damaged(file, "it does not start with a header's length");
  }
  if (std::cmp_greater(kLengthBytes + length, file.size())) reject_truncated(file, kLengthBytes + length);
  return read_bytes(file, kLengthBytes, length);
}

// The list under `key`, or nothing unless all its items are non-negative 64-bit integers.
std::optional<std::vector<int64_t>> counts_at(const LargeJson& object, const char* key) {
  const auto list = object.find(key);
  if (list == object.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const LargeJson& item : *list) {
    if (!item.is_number_unsigned() || !std::in_range<int64_t>(item.get<uint64_t>())) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

Entry parse_entry(const File& file, const std::string& name, const LargeJson& value) {
  const auto dtype = value.find("dtype");
  const auto shape = counts_at(value, "shape");
  const auto offsets = counts_at(value, "data_offsets");
  if (dtype == value.end() || !dtype->is_string() || *dtype == "") {
    reject_damaged(file, name, " has no dtype");
  }
  if (!shape) reject_damaged(file, name, " has no valid shape");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    reject_damaged(file, name, " has no valid data_offsets");
  }
  return {name, dtype->get<std::string>(), *shape, offsets->front(), offsets->back()};
}

// In the order of their data.
std::vector<Entry> parse_entries(const File& file, const LargeJson& header) {
  if (!header.is_object()) reject_damaged(file, "its header is not a JSON object");
  std::vector<Entry> entries;
  for (const auto& [name, value] : header.items()) {
    if (name != kMetadataKey) entries.push_back(parse_entry(file, name, value));
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end, entry.name); });
  return entries;
}

// The format requires the tensors to cover the data exactly.
void check_coverage(const File& file, const std::vector<Entry>& entries, int64_t data_start) {
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin < covered) reject_damaged(file, entry.name, " overlaps another tensor");
    if (entry.begin > covered) reject_damaged(file, "there is a gap before ", entry.name);
    covered = entry.end;
  }
  const int64_t present = file.size() - data_start;
  if (covered > present) reject_truncated(file, static_cast<uint64_t>(covered) + data_start);
  if (covered < present) reject_damaged(file, present - covered, " bytes follow the last tensor");
}

void check_size(const File& file, const StoredTensor& tensor, int64_t stored_bytes) {
  // Zero dimensions count as 1, so that no partial product of an accepted shape can overflow.
  int64_t bound = std::max<int64_t>(tensor.element_bytes(), 1);
  const bool overflows = std::any_of(tensor.shape.begin(), tensor.shape.end(), [&](int64_t extent) {
    return __builtin_mul_overflow(bound, std::max<int64_t>(extent, 1), &bound);
  });
  if (overflows || (tensor.element_bytes() > 0 && tensor.bytes() != stored_bytes)) {
    reject_damaged(file, tensor.name, " has ", stored_bytes, " bytes, which does not fit shape [",
                   join(tensor.shape), "] in ", tensor.dtype_name());
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const fs::path& file) : file_(file, File::Mode::Read) {
  const std::string text = read_header(file_);
  const int64_t data_start = kLengthBytes + std::ssize(text);
  const auto header = parse_json<LargeJson>(text, concat("the header of ", file));
  const std::vector<Entry> entries = parse_entries(file_, header);
  check_coverage(file_, entries, data_start);
  const LargeJson notes = header.value(kMetadataKey, LargeJson::object());
  for (const auto& [key, value] : notes.items()) {
    if (value.is_string()) metadata_[key] = value;
  }
  for (const Entry& entry : entries) {
    places_[entry.name] = {data_start + entry.begin, tensors_.size()};
    tensors_.push_back(StoredTensor::of(entry.name, entry.shape, entry.dtype));
    check_size(file_, tensors_.back(), entry.end - entry.begin);
  }
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  names.reserve(places_.size());
  for (const auto& [name, place] : places_) names.push_back(name);
  return names;
}

const StoredTensor* SafetensorsReader::find(const std::string& name) const {
  const auto place = places_.find(name);
  if (place == places_.end()) return nullptr;
  const StoredTensor& tensor = tensors_[place->second.index];
  tensor.require_floats(file_.path());
  return &tensor;
}

void SafetensorsReader::read(const std::string& name, int64_t first_element,
                             std::span<std::byte> into) const {
  const auto place = places_.find(name);
  if (place == places_.end()) reject(file_.path(), " has no tensor named ", name);
  const StoredTensor& tensor = tensors_[place->second.index];
  if (tensor.element_bytes() == 0) tensor.require_floats(file_.path());
  tensor.check_range(first_element, into.size());
  file_.read_at(place->second.offset + first_element * tensor.element_bytes(), into);
}

std::string safetensors_header(std::span<const StoredTensor> tensors, const Metadata& metadata) {
  LargeJson header = LargeJson::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    ensure(!header.contains(tensor.name), "two tensors in one file are named ", tensor.name);
    header[tensor.name] = {{"dtype", tensor.dtype_name()},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  // Spaces align the data for readers that map the file.
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace shoal::hub
