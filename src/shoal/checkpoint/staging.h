#pragma once

#include "shoal/base/file.h"
#include "shoal/comm/communicator.h"

namespace shoal::checkpoint {

// A hidden folder inside `parent`, where the ranks write files that nobody should see until all are whole. It
// goes with its owner. One that a killed job left is cleared by the next.
class Staging {
 public:
  // Collective.
  Staging(const fs::path& parent, comm::Communicator& world);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  const fs::path& path() const { return path_; }

  // Collective. The folder becomes parent/name in one step, and only then is an older one removed.
  void publish_as(const std::string& name);

  // Collective. The files move into the parent, `last` after the others, so that its presence marks them
  // whole.
  void publish_files(const std::string& last);

  // Removes the folder so that no part of it is ever visible under its name.
  static void discard(const fs::path& folder);

  // Removes what a killed job left in `parent`.
  static void clear_leftovers(const fs::path& parent);

 private:
  fs::path path_;
  comm::Communicator& world_;
  bool clears_ = true;  // Whether this rank removes the folder when it leaves.
};

}  // namespace shoal::checkpoint
