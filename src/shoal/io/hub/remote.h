#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/io/hub/http.h"

namespace shoal::hub {

// The strings in a Listing and a RemoteFile have been validated, and are safe to use in a path.
struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;  // Identifies the contents, and is the blob's file name.
  int64_t size;
};

// The hub denies this user access to the model, or says that it does not exist.
class AccessDenied : public InputError {
 public:
  using InputError::InputError;
};

// A client for one model repository on the Hugging Face Hub. Denied or missing files are an InputError. Other
// failures are retried, and finally throw Unreachable.
class Remote {
 public:
  Remote(const Settings& settings, std::string repository);

  // Asks only once unless `retries` is set.
  Listing list(const std::string& revision, bool retries = true);
  RemoteFile describe(const std::string& commit, const std::string& name);

  // Appends to `partial` until it holds the whole file.
  void download(const RemoteFile& file, const fs::path& partial);

 private:
  HttpResponse ask(HttpRequest request);
  HttpResponse follow(HttpRequest request);
  std::string token_remedy() const;
  void check(const HttpResponse& reply, const std::string& subject) const;
  void download_rest(const RemoteFile& file, const fs::path& partial,
                     const std::function<void(int64_t)>& report);

  Settings settings_;
  std::string repository_;
  Http http_;
  bool token_is_refused_ = false;
};

}  // namespace shoal::hub
