"""Programs that run in the peers' environment. Each writes its result to a JSON file."""
