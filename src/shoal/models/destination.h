#pragma once

#include <functional>
#include <map>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/json.h"
#include "shoal/io/hub/safetensors.h"
#include "shoal/models/folder.h"

namespace shoal::models {

// An InputError if any input, or a file of a folder among them, is one of `doomed` or lies inside one. Links
// are followed.
void protect_inputs(const std::vector<fs::path>& inputs, const std::vector<fs::path>& doomed);

// A folder that is to become a model or an adapter. What it holds now stays until the new files are whole,
// and only files that Shoal wrote are removed then.
class Destination {
 public:
  // What becomes of a user's tokenizer file that changes nothing about the new model.
  enum class UnreadFiles { Keep, Refuse };

  // `config` is the model's config.json, and its weights come from the folders `sources`. An InputError if a
  // file that Shoal did not write is in the way.
  Destination(fs::path folder, const Json& config, AuxiliaryFiles auxiliary_files,
              const std::vector<fs::path>& sources, UnreadFiles unread);

  // As they will be written.
  const AuxiliaryFiles& auxiliary_files() const { return auxiliary_files_; }

  // What publishing will remove or replace.
  std::vector<fs::path> doomed_files() const;

  // On the disk, for the config and the companions.
  double space_for_descriptions() const;

  struct Writers {
    std::function<void(const fs::path&)> config;
    std::function<void(const fs::path&, const hub::Metadata&)> weights;  // Collective.
  };

  // Collective. Only rank 0 has the `destination`, and the others give null.
  static void publish(const Destination* destination, const fs::path& folder, const Writers& write,
                      comm::Communicator& world);

 private:
  bool stays(const fs::path& file) const;
  bool is_own(const fs::path& file) const;
  std::vector<fs::path> clear_the_way(const fs::path& staged) const;

  fs::path folder_;
  AuxiliaryFiles auxiliary_files_;
  UnreadFiles unread_;
  std::map<fs::path, fs::file_time_type> own_;  // Shoal's files, with when they were last written.
};

}  // namespace shoal::models
