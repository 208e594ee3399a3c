"""From a request to its result, short of calling a provider. Shared by worker and gateway."""
