#pragma once

#include <map>
#include <memory>
#include <string>

#include "shoal/core/file.h"

// Reads the zip archives of torch.save, whose members are uncompressed and so can be read in place.
namespace shoal::hub {

struct ZipMember {
  fs::path archive;
  int64_t offset;  // Of its data.
  int64_t bytes;
  uint32_t crc;  // Zero if torch was told not to compute it.

  // Reads the whole member, through a small buffer. Damage is an InputError.
  void verify() const;

  std::string read() const;
};

// Keyed by name, without the top folder that all members share.
using ZipMembers = std::map<std::string, std::shared_ptr<const ZipMember>>;

bool is_zip(const File& file);

// Also checks that every member lies inside the file.
ZipMembers list_zip(const fs::path& archive);

}  // namespace shoal::hub
