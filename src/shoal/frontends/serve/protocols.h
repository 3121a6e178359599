#pragma once

#include "shoal/frontends/serve/body.h"
#include "shoal/frontends/serve/job.h"
#include "shoal/frontends/serve/served_model.h"

// Each function parses one route's body, which can be slow for a large one, or throws an InputError.
namespace shoal::serve {

ParsedRequest read_completion(const Body& body, const ServedModel& model);
ParsedRequest read_chat(const Body& body, const ServedModel& model);
ParsedRequest read_mii(const Body& body, const ServedModel& model);

}  // namespace shoal::serve
