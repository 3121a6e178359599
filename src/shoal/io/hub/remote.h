#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/io/hub/http.h"

namespace shoal::hub {

// Everything that these two hold has been checked, and is safe to use in a path.
struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;  // Names the contents, and so the blob.
  int64_t size;
};

// The hub does not let this user have the model, or says that there is none.
class AccessDenied : public InputError {
 public:
  using InputError::InputError;
};

// One model's repository on the hub. A refusal is an InputError with the remedy. Other failures are tried
// again, and end as Unreachable.
class Remote {
 public:
  Remote(const Settings& settings, std::string repository);

  Listing list(const std::string& revision);
  Listing list_without_retries(const std::string& revision);
  RemoteFile describe(const std::string& commit, const std::string& name);

  // Continues from whatever `partial` holds, until it is the whole file.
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
