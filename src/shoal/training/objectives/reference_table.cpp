#include "shoal/training/objectives/reference_table.h"

#include <cstring>
#include <unordered_set>

namespace shoal::objectives {
namespace {

// The file holds these as one string of bytes, in the order of their keys.
struct ReferenceRecord {
  int64_t key;
  PerCompletion log_probs;
};

}  // namespace

ReferenceTable::ReferenceTable(const RowScorer& scorer)
    : rows_(scorer.data().size()),
      identity_(concat(rows_, " rows, ", std::hex, scorer.data().fingerprint(), ", ",
                       name_of(scorer.engine().state().dtype))) {
  if (const auto quantization = scorer.decoder().parameters().base_quantization()) {
    identity_ += concat(" over ", name_of(*quantization));
  }
  // A mismatched pair may be cut even if no row is, so the fingerprint does not show that.
  if (scorer.data().objective() == data::ObjectiveKind::Kto)
    identity_ += concat(", cut to ", scorer.seq_len());
}

std::vector<Pairings> ReferenceTable::missing(std::vector<Pairings> lists) const {
  std::unordered_set<int64_t> seen;
  for (Pairings& list : lists) {
    std::erase_if(list,
                  [&](Pairing pairing) { return has(pairing) || !seen.insert(key_of(pairing)).second; });
  }
  return lists;
}

void ReferenceTable::add(const Pairings& pairings, std::span<const PerCompletion> log_probs) {
  for (size_t i = 0; i < pairings.size(); ++i) values_.emplace(key_of(pairings[i]), log_probs[i]);
}

void ReferenceTable::save(const fs::path& file) const {
  std::vector<ReferenceRecord> records;
  records.reserve(values_.size());
  for (const auto& [key, log_probs] : values_) records.push_back({key, log_probs});
  std::ranges::sort(records, {}, &ReferenceRecord::key);
  const auto* bytes = reinterpret_cast<const uint8_t*>(records.data());
  const Json saved = {{"data", identity_},
                      {"records", Json::binary({bytes, bytes + std::span(records).size_bytes()})}};
  std::string text;
  Json::to_cbor(saved, text);
  write_file_atomically(file, text);
}

void ReferenceTable::load(const fs::path& file) {
  if (!fs::exists(file)) return;
  const Json saved = Json::from_cbor(read_file(file));
  if (saved.at("data") != identity_) return;
  const Json::binary_t& bytes = saved.at("records").get_binary();
  for (size_t offset = 0; offset + sizeof(ReferenceRecord) <= bytes.size();
       offset += sizeof(ReferenceRecord)) {
    ReferenceRecord record{};
    std::memcpy(&record, &bytes[offset], sizeof(record));
    values_.emplace(record.key, record.log_probs);
  }
}

}  // namespace shoal::objectives
