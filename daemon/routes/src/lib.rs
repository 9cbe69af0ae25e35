//! Shortest paths with room, and their backups, for gateways and the planner.
