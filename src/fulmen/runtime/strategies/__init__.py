"""Strategies: where a module lives, and how its replicas or shards work together."""
