#pragma once

#include <map>
#include <memory>
#include <string>

#include "shoal/core/file.h"

// The zip archives of torch.save, whose members are stored as they are and so can be read in place.
namespace shoal::deepspeed {

struct ZipMember {
  fs::path archive;
  int64_t offset;  // Of its data.
  int64_t bytes;
  uint32_t crc;  // Zero if torch was told not to compute it.

  // Reads the whole member, through a small buffer. Damage is an InputError.
  void verify() const;

  std::string read() const;
};

// By name, without the one folder that holds them all.
using ZipMembers = std::map<std::string, std::shared_ptr<const ZipMember>>;

// Every member lies inside the file.
ZipMembers list_zip(const fs::path& archive);

}  // namespace shoal::deepspeed
